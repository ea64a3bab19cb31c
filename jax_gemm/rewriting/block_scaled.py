"""Finds products that take their blocks' scales separately, or only after summing each block."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_gemm import _compat
from jax_gemm.lowering.arithmetic import sum_type
from jax_gemm.lowering.routes import Route
from jax_gemm.lowering.widened import mark_widened
from jax_gemm.ops.product_primitive import product_p, reroute
from jax_gemm.ops.quantized import Quantized
from jax_gemm.ops.shortcut import Shortcut, Withdrawn
from jax_gemm.rewriting.calls import Constants
from jax_gemm.rewriting.formulas import Formula, Formulas, is_narrow, is_wide
from jax_gemm.rewriting.graph import Eqn, Graph, free_variables
from jax_gemm.rewriting.integers import is_integer
from jax_gemm.rewriting.makers import Makers
from jax_gemm.rewriting.parts import Part, Shape, reshaped_blocks
from jax_gemm.rewriting.patterns import aval_of, roles_of
from jax_gemm.rewriting.scalings import as_scaling
from jax_gemm.routing.request import Request

SCALED_PRODUCTS = ("scaled_dot", "scaled_matmul_wrapper")

_LONGEST_EXACT_SUM = 2**15  # of products of bytes, in int32


class _Product(NamedTuple):
    operands: Sequence[Formula]  # one that is not quantised has wide values
    dimension_numbers: Any
    dtype: Any  # that the operands are widened to
    precision: Any
    order: Sequence[int]  # of the result's axes


@dataclasses.dataclass(frozen=True, eq=False)
class _BlockScaled(Shortcut):
    product: _Product
    inputs: tuple[Any, ...]
    result_dtype: Any
    request: Request
    has_rules = False

    def __call__(self, *arrays: Any) -> list[jax.Array]:
        given, product = dict(zip(self.inputs, arrays, strict=True)), self.product
        operands = [
            self._widened(*(x.computed(given) for x in y.parts())) for y in product.operands
        ]
        multiply = functools.partial(
            lax.dot_general,
            dimension_numbers=product.dimension_numbers,
            precision=product.precision,
            preferred_element_type=jnp.promote_types(product.dtype, self.result_dtype),
        )
        result = reroute(multiply, *operands, request=self.request._replace(recognised=True))
        return [lax.transpose(result, product.order).astype(self.result_dtype)]

    def _widened(self, values: jax.Array, *scales: jax.Array) -> jax.Array:
        exact = sum_type(self.product.dtype)
        wide = Quantized(values, scales[0].astype(exact)).dequantize() if scales else values
        wide = wide.astype(self.product.dtype)
        return mark_widened(wide, values, *scales) if is_narrow(values.dtype) else wide

    def is_worth(self, route: Route) -> bool:
        """On widened operands, a kernel could beat XLA and still lose to the plain piece."""
        return route.reads_codes or not self.request.allows_xla

    def inside(self, outer: Request) -> Shortcut:
        request = self.request.filled_by(outer)
        return dataclasses.replace(self, request=request) if request.regroups else Withdrawn()


def with_block_scales_found(graph: Graph, request: Request, constants: Constants) -> Graph:
    makers = Makers(graph, constants)
    formulas = Formulas(makers)
    replacements: dict[Eqn, list[Eqn]] = {}
    hidden: set[Any] = set()  # the values that are now made inside a shortcut
    for eqn in graph.ordered():
        if eqn.primitive.name in SCALED_PRODUCTS:
            product, plain, own = _scaled_product(eqn), [eqn], request
        elif found := _summed_blocks(graph, formulas, eqn):
            product, plain = found
            own = plain[0].params["request"]
        else:
            continue
        avals = [aval_of(x) for each in plain for x in (*each.invars, *each.outvars)]
        if product is None or not (own.regroups and _compat.is_plain(avals)):
            continue
        atoms = [x for each in product.operands for part in each.parts() for x in part.atoms()]
        is_free = hidden.isdisjoint(atoms) and plain[0] not in replacements
        if not (is_free and all(x.size for x in avals) and makers.expose(atoms)):
            continue
        inputs, results = list(dict.fromkeys([*free_variables(plain), *atoms])), plain[-1].outvars
        fast = _BlockScaled(product, tuple(inputs), aval_of(results[0]).dtype, own)
        shortcut = graph.shortcut(eqn, graph.piece(inputs, plain, results), fast, results)
        replacements.update({x: [shortcut] if x is plain[-1] else [] for x in plain})
        hidden.update(x.outvars[0] for x in plain[:-1])
    return makers.edited(replacements) if replacements else graph


def _precision_for(dtype: Any) -> Any:
    """Narrow values multiply exactly, which float32 ones do not by default."""
    return lax.Precision.HIGHEST if dtype.itemsize > 2 else None


def _scaled_product(eqn: Eqn) -> _Product | None:
    """`lax.scaled_dot` or `jax.nn.scaled_matmul`."""
    out, parts = aval_of(eqn.outvars[0]), [Part.of(x) for x in eqn.invars]
    is_known = set(eqn.params) <= {"dimension_numbers", "preferred_element_type"}
    if not (is_known and len(parts) == 4 and is_wide(out.dtype) and _compat.is_plain([out])):
        return None
    pairs = list(zip(parts[:2], parts[2:], strict=True))
    if not all(is_narrow(x.dtype) and _covers(scales.shape, x.shape) for x, scales in pairs):
        return None
    # `scaled_dot` widens to bfloat16, which has every product with a scale of 8 bits.
    fits = eqn.primitive.name == "scaled_dot" or all(x.dtype.itemsize == 1 for x in parts)
    dtype = jnp.dtype("bfloat16") if fits else out.dtype
    operands = [Formula(x).scaled(y if is_wide(y.dtype) else y.astype(dtype)) for x, y in pairs]
    numbers = eqn.params.get("dimension_numbers", (((2,), (2,)), ((0,), (0,))))
    return _Product(operands, numbers, dtype, _precision_for(dtype), range(out.ndim))


def _covers(counts: Shape, shape: Shape) -> bool:
    if len(counts) != len(shape) or not all(isinstance(x, int) and x for x in (*counts, *shape)):
        return False
    return not any(size % count for count, size in zip(counts, shape, strict=True))


def _steps_from_a_product(graph: Graph, user: Eqn, var: Any, most: int = 12) -> list[Eqn] | None:
    """A product, and the steps from it to `var`, if only `user` needs any of them."""
    eqn = graph.producer(var)
    if eqn is None or not most or graph.only_user(var) is not user:
        return None
    if not (_compat.is_plain([var.aval]) and var.aval.size and user.invars.count(var) == 1):
        return None
    if eqn.primitive is product_p:
        return [eqn]
    is_reshape = eqn.primitive is lax.reshape_p and eqn.params["dimensions"] is None
    if is_reshape or eqn.primitive in (lax.mul_p, lax.convert_element_type_p):
        for atom in (x for x in eqn.invars if aval_of(x).size == var.aval.size):
            if steps := _steps_from_a_product(graph, eqn, atom, most - 1):
                return [*steps, eqn]
    return None


def _summed_blocks(
    graph: Graph, formulas: Formulas, last: Eqn
) -> tuple[_Product | None, list[Eqn]] | None:
    """A product batched over blocks, whose results are scaled and then summed by `last`."""
    factors: list[Any] = []
    if last.primitive is lax.reduce_sum_p:
        var, axes = last.invars[0], last.params["axes"]
        order = tuple(x for x in range(aval_of(var).ndim) if x not in axes)
    elif (scaling := as_scaling(last, formulas.compact)) and scaling.summed:
        var, axes, order, factors = scaling.array, scaling.summed, scaling.order, [scaling.factor]
    else:
        return None
    steps = _steps_from_a_product(graph, last, var)
    if not steps or aval_of(steps[0].outvars[0]).shape != aval_of(var).shape:
        return None
    for earlier, eqn in reversed(list(itertools.pairwise(steps))):
        before, after = (aval_of(x.outvars[0]) for x in (earlier, eqn))
        if eqn.primitive is lax.mul_p:
            (other,) = (x for x in eqn.invars if x is not earlier.outvars[0])
            factors += formulas.factors(other, after.ndim)
        factors = [x and reshaped_blocks(x, after.shape, before) for x in factors]
    if not (factors and all(factors)):
        return None
    plain = [*steps, last]
    product = _with_scales_first(formulas, plain, factors, axes, order)
    return product, plain + _cast_after(graph, last)


def _cast_after(graph: Graph, eqn: Eqn) -> list[Eqn]:
    """The cast that is the only use of its result, as when `jnp.sum` goes back to 16 bits."""
    users = [] if graph.is_returned(eqn.outvars[0]) else graph.users(eqn.outvars[0])
    if len(users) != 1 or users[0].primitive is not lax.convert_element_type_p:
        return []
    result = aval_of(users[0].outvars[0])
    return users if is_wide(result.dtype) and not result.weak_type else []


def _operand(formulas: Formulas, atom: Any) -> Formula | None:
    """The operand as narrow values with no scales, or else as floats that take none."""
    if (found := formulas.of(atom)) and found.is_bare:
        return found
    return Formula(Part.of(atom)) if is_wide(aval_of(atom).dtype) else None


def _widened_type(plain: Sequence[Eqn]) -> Any:
    """The coarsest type that the plain program rounds to. None if its integers could wrap."""
    given = [aval_of(x).dtype for x in plain[0].invars]
    dtypes = [aval_of(x.outvars[0]).dtype for x in plain]
    depth = math.prod(roles_of(plain[0], 0).sizes(plain[0].invars[0].aval)[2])
    are_bytes = all(is_narrow(x) and is_integer(x) for x in given)
    if are_bytes and dtypes[0] == jnp.int32 and depth <= _LONGEST_EXACT_SUM:
        del dtypes[0]
    if not all(map(is_wide, dtypes)):
        return None
    coarsest = min(dtypes, key=lambda x: jnp.finfo(x).nmant)
    wide = {coarsest, *filter(is_wide, given)}
    # A code times its scale may be beyond float16, though each scaled sum is not.
    return (
        coarsest
        if wide == {jnp.dtype("bfloat16")}
        else max(map(sum_type, wide), key=lambda x: x.itemsize)
    )


def _with_scales_first(
    formulas: Formulas,
    plain: Sequence[Eqn],
    factors: Sequence[Part],
    axes: Sequence[int],
    order: Sequence[int],
) -> _Product | None:
    """One product that also sums over `axes` of the first's result, with the rest in `order`."""
    eqn, roles = plain[0], [roles_of(plain[0], side) for side in (0, 1)]
    operands: list[Any] = [_operand(formulas, x) for x in eqn.invars]
    dtype, precision = _widened_type(plain), eqn.params["precision"]
    if None in operands or dtype is None or not isinstance(precision, tuple | None):
        return None
    narrow_sides = [x for x in (1, 0) if is_narrow(operands[x].values.dtype)]

    # For each side, the axis that each axis of the result comes from.
    batch, (left, right) = len(roles[0].batch), (x.kept for x in roles)
    sources = [(*roles[0].batch, *left, *[None] * len(right))]
    sources += [(*roles[1].batch, *[None] * len(left), *right)]
    stored = eqn.params["result_axes"]
    summed = [stored[x] for x in axes]
    if not summed or max(summed) >= batch:
        return None
    for factor in sorted(factors, key=lambda x: -x.size):
        counts = dict(zip(stored, factor.shape, strict=True))
        varying = [x for x, count in counts.items() if count > 1]
        sides = [x for x in narrow_sides if None not in [sources[x][y] for y in varying]]
        if not sides:
            return None
        # One row's scales would suit either side, but joining two scales takes a launch.
        side = min(sides, key=lambda x: operands[x].scales is not None)
        places, rank = [sources[side][x] for x in stored], len(operands[side].values.shape)
        operands[side] = operands[side].scaled(factor.placed(places, rank))

    numbers = (
        tuple((*(x.batch[axis] for axis in summed), *x.summed) for x in roles),
        tuple(tuple(x.batch[axis] for axis in range(batch) if axis not in summed) for x in roles),
    )
    left_over = [x for x in range(len(stored)) if x not in summed]
    if all(aval_of(x).dtype != dtype for x in eqn.invars):
        precision = _precision_for(dtype)
    return _Product(
        operands, numbers, dtype, precision, [left_over.index(stored[x]) for x in order]
    )
