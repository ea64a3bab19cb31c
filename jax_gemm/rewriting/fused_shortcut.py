"""The shortcut that runs a product and its epilogue as one kernel."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core

from jax_gemm import _compat
from jax_gemm.lowering.fused import Factors
from jax_gemm.model.elements import FLOATS
from jax_gemm.model.epilogue import Epilogue, bare_epilogue
from jax_gemm.ops.fused_primitive import fused_product
from jax_gemm.ops.group_sizes import group_starts
from jax_gemm.ops.product_primitive import product_p
from jax_gemm.ops.ragged_primitive import ragged_p
from jax_gemm.ops.shortcut import Shortcut, Withdrawn
from jax_gemm.rewriting.graph import Eqn, Graph
from jax_gemm.routing.request import Request


def factors_of(eqn: Eqn, request: Request) -> Factors | None:
    """The product's `Factors`, or None unless it is a product that can take an epilogue."""
    if eqn.primitive not in (product_p, ragged_p) and not _compat.is_ragged_dot(eqn):
        return None
    avals: list[Any] = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    params, out = eqn.params, avals[-1]
    if not _compat.is_plain(avals) or any(aval.size == 0 for aval in avals):
        return None
    if eqn.primitive is product_p:
        axes = (params["dimension_numbers"], params["result_axes"])
        factors = Factors(params["request"], params["precision"], out.shape, out.dtype, *axes)
    elif eqn.primitive is ragged_p:
        product = params["product"]
        factors = Factors(product.request, product.precision, out.shape, out.dtype)
    elif [aval.ndim for aval in avals] == [2, 3, 1, 2] and stack_axes(eqn):
        factors = Factors(request, params["precision"], out.shape, out.dtype)
    else:
        return None
    if _compat.has_split(avals):
        factors = factors._replace(sharding=out.sharding)
    return factors if factors.request.regroups else None


def stack_axes(eqn: Eqn) -> tuple[int, ...] | None:
    """The group, summed and kept axis of the matrices in one of JAX's ragged products of rows."""
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    (lhs_summed, rhs_summed), _ = numbers.dot_dimension_numbers
    if tuple(lhs_summed) != (1,) or tuple(numbers.lhs_ragged_dimensions) != (0,):
        return None
    taken = (*numbers.rhs_group_dimensions, *rhs_summed)
    return (*taken, 3 - sum(taken))


@dataclasses.dataclass(frozen=True, eq=False)
class Fused(Shortcut):
    """A product with its epilogue. It takes the prologue's inputs, then any values to wait for."""

    prologue: core.Jaxpr  # gives the product's operands, any second b, and the epilogue's operands
    product: Eqn
    factors: Factors
    epilogue: Epilogue
    shapes: tuple[tuple[int, ...], ...]
    constraint: Eqn | None  # a sharding constraint among the steps, which now follows them
    waits: bool = True
    has_rules = False
    takes_split_types = True

    def __call__(self, *inputs: Any) -> Sequence[jax.Array]:
        return self.results(inputs)

    def results(self, inputs: Sequence[Any], *places: jax.Array) -> Sequence[jax.Array]:
        """`places` may be one permutation, which says where each ragged row is stored."""
        count = len(self.prologue.invars)
        arrays = list(jax.core.eval_jaxpr(self.prologue, (), *inputs[:count]))
        if self.waits and (awaited := inputs[count:]):
            arrays[-1], _ = lax.optimization_barrier((arrays[-1], awaited))
        if _compat.is_ragged_dot(self.product):
            for stack in (1, 3)[: 1 + (self.epilogue.is_gated and not self.factors.pairing)]:
                arrays[stack] = lax.transpose(arrays[stack], stack_axes(self.product) or ())
            arrays[2] = group_starts(arrays[2], None, len(arrays[1]), len(arrays[0]))
        factors = self.factors._replace(permutes=bool(places))
        results = fused_product(factors, self.epilogue, [*arrays, *places])
        if eqn := self.constraint:
            results = [eqn.primitive.bind(x, **eqn.params) for x in results]
        return [x.reshape(shape) for x, shape in zip(results, self.shapes, strict=True)]

    @property
    def likeness(self) -> object:
        """What fused products have in common if they get the same route."""
        return self.factors, self.epilogue, tuple(x.primitive for x in self.prologue.eqns)

    def on_a_mesh(self) -> Shortcut:
        """It would wait for a gradient's collective too, which XLA could otherwise overlap."""
        return dataclasses.replace(self, waits=False)

    def inside(self, outer: Request) -> Shortcut:
        request = self.factors.request.filled_by(outer)
        factors = self.factors._replace(request=request)
        return dataclasses.replace(self, factors=factors) if request.regroups else Withdrawn()


def as_fused(graph: Graph, eqn: Eqn, request: Request) -> Fused | None:
    """A ragged product with one result that is an array of its own, and with any epilogue."""
    if isinstance(fused := eqn.params.get("fast"), Fused):
        is_plain = fused.shapes == (fused.factors.shape,) and not fused.constraint
        return (
            fused
            if is_plain and groups_rows(fused.factors) and not fused.epilogue.in_place
            else None
        )
    factors = factors_of(eqn, request)
    if factors is None or not groups_rows(factors) or factors.dtype.name not in FLOATS:
        return None
    inputs = [core.Var(x.aval) for x in eqn.invars]
    nothing = bare_epilogue(factors.dtype.name)
    return Fused(graph.piece(inputs, [], inputs), eqn, factors, nothing, (factors.shape,), None)


def groups_rows(factors: Factors) -> bool:
    """Whether it is a product of groups of rows, and not a sum over them."""
    return not factors.dimension_numbers and len(factors.shape) == 2
