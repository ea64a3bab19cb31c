"""The products of a chain, as the problems that they are when each runs alone."""

import math
from collections.abc import Sequence

from jax_gemm.model.chain import Chain, Stage
from jax_gemm.model.problem import Axis, Problem, or_unit


def of_one_member(chain: Chain, product: Stage) -> Problem:
    """With its rows, columns and sum as the kernel has them."""
    (m, n, k), (left, right) = chain.sizes(product), product.factors
    a_m, a_k = (k, 1) if left.k_major else (1, m)
    b_n, b_k = (k, 1) if right.k_major else (1, n)
    axes = Axis(m, a_m, 0, n), Axis(n, 0, b_n, 1), Axis(k, a_k, b_k, 0)
    dtype, (out_dtype,) = chain.slots[left.slot].dtype, product.formula.result_dtypes
    return Problem.from_axes([*map(or_unit, axes)], dtype, out_dtype, product.highest)


def unfused(chain: Chain, product: Stage) -> Problem:
    """Over the whole batch, and without its formula."""
    one, (left, right) = of_one_member(chain, product), (x.slot for x in product.factors)
    # An axis that neither factor has is left to the first, since a problem must have it somewhere.
    has_a = [x or not y for x, y in zip(chain.varies[left], chain.varies[right], strict=True)]
    a = _batch_strides(chain, left, has_a)
    b, c = (_batch_strides(chain, x, chain.varies[x]) for x in (right, product.target))
    out_dtype = next(x.dtype for x in product.formula.steps if x.operation == "product")
    axes = [*map(Axis, chain.batch, a, b, c), *one.axes]
    return Problem.from_axes(axes, one.dtype, out_dtype, product.highest)


def _batch_strides(chain: Chain, slot: int, has_axes: Sequence[bool]) -> list[int]:
    sizes = [size if has else 1 for size, has in zip(chain.batch, has_axes, strict=True)]
    elements = chain.slots[slot].elements
    return [has * elements * math.prod(sizes[axis + 1 :]) for axis, has in enumerate(has_axes)]


def fused(chain: Chain, product: Stage) -> Problem:
    """Over the whole batch, with its formula as an epilogue if that does anything."""
    problem, formula = unfused(chain, product), product.formula
    if not formula.work:
        return problem
    operands = []
    for operand, slot in zip(formula.operands, product.sources, strict=True):
        elements = chain.slots[slot].elements
        batch = zip(chain.batch, _batch_strides(chain, slot, chain.varies[slot]), strict=True)
        is_whole = all(chain.varies[slot]) and elements == chain.slots[product.target].elements
        walk = ((problem.outputs, 1),) if is_whole else (*batch, *operand.walk)
        operands.append(operand._replace(walk=walk))
    return problem.with_epilogue(formula._replace(operands=tuple(operands)))
