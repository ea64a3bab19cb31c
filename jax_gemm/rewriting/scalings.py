"""Reads the products that `einsum` makes of a scale as multiplications."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import lax

from jax_gemm.ops.product_primitive import product_p
from jax_gemm.rewriting.graph import Eqn
from jax_gemm.rewriting.parts import Part
from jax_gemm.rewriting.patterns import aval_of, roles_of


class Scaling(NamedTuple):
    """`array * factor`, summed over some of the array's axes, with the others in `order`."""

    array: Any
    factor: Part
    summed: tuple[int, ...]
    order: tuple[int, ...]


def as_scaling(eqn: Eqn, compact: Callable[[Any], Part]) -> Scaling | None:
    """A product in which one operand has only some of the other's axes."""
    if eqn.primitive not in (product_p, lax.dot_general_p):
        return None
    if not isinstance(eqn.params["precision"], tuple | None):  # an algorithm may round at will
        return None
    for side in (0, 1):
        own, other = roles_of(eqn, side), roles_of(eqn, 1 - side)
        if own.kept and not other.kept:
            places = dict(zip(other.batch + other.summed, own.batch + own.summed, strict=True))
            array, axes = eqn.invars[side], own.batch + own.kept
            factor = compact(eqn.invars[1 - side])
            factor = factor.placed([places[x] for x in sorted(places)], aval_of(array).ndim)
            order = tuple(axes[x] for x in eqn.params.get("result_axes", range(len(axes))))
            return Scaling(array, factor, own.summed, order)
    return None
