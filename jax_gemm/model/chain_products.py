"""The products of a chain, as the problems that they are when each runs alone."""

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
    one, (m, n, _) = of_one_member(chain, product), chain.sizes(product)
    a, b = (
        chain.slots[x.slot].elements * (x.slot not in chain.shared_slots) for x in product.factors
    )
    out_dtype = next(x.dtype for x in product.formula.steps if x.operation == "product")
    axes = [Axis(chain.members, a or (not b) * m * one.k_size, b, m * n), *one.axes]
    return Problem.from_axes([*map(or_unit, axes)], one.dtype, out_dtype, product.highest)


def fused(chain: Chain, product: Stage) -> Problem:
    """Over the whole batch, with its formula as an epilogue if that does anything."""
    problem, formula = unfused(chain, product), product.formula
    if not formula.work:
        return problem
    operands = []
    for operand, slot in zip(formula.operands, product.sources, strict=True):
        if slot in chain.shared_slots:
            walk = ((chain.members, 0), *operand.walk)
        elif chain.slots[slot].elements == chain.slots[product.target].elements:
            walk = ((problem.outputs, 1),)
        else:
            walk = ((chain.members, chain.slots[slot].elements), *operand.walk)
        operands.append(operand._replace(walk=walk))
    return problem.with_epilogue(formula._replace(operands=tuple(operands)))
