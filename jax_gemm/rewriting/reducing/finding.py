"""Cuts out the piece of a program that lies between a product and its reductions."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core

from jax_gemm import _compat
from jax_gemm.lowering.loop_fusion import is_ours
from jax_gemm.lowering.neighbours import holds_ours
from jax_gemm.ops.product_primitive import product_p
from jax_gemm.ops.shortcut import Shortcut, Withdrawn
from jax_gemm.rewriting.fusion import fuse
from jax_gemm.rewriting.grams import AsGram
from jax_gemm.rewriting.graph import Eqn, Graph, free_variables, variables
from jax_gemm.rewriting.patterns import aval_of
from jax_gemm.rewriting.ragged import reroute_ragged
from jax_gemm.rewriting.reducing.passes import Passes
from jax_gemm.rewriting.reducing.rows import IrreducibleError
from jax_gemm.rewriting.reducing.spelling import spelled
from jax_gemm.rewriting.reducing.takers import (
    MOST_EQUATIONS,
    is_a_loop,
    is_large,
    is_worth_a_search,
    reached,
    takers_of,
)
from jax_gemm.rewriting.translation import TooDeepError
from jax_gemm.routing.request import Request


@dataclasses.dataclass(frozen=True, eq=False)
class _Reduced(Shortcut):
    passes: Passes
    request: Request
    has_rules = False

    def __call__(self, *inputs: Any) -> Sequence[jax.Array]:
        return self.passes(self.request, *inputs)

    def on_a_mesh(self) -> Shortcut:
        return Withdrawn()

    def inside(self, outer: Request) -> Shortcut:
        request = self.request.filled_by(outer)
        return dataclasses.replace(self, request=request) if request.regroups else Withdrawn()


def recognise_reductions(graph: Graph, request: Request) -> None:
    for var, own in [(x.outvars[0], y) for x in graph.ordered() if (y := _request_of(x))]:
        if eqn := graph.producer(var):  # or else it has become a second product
            try:
                _recognise(graph, eqn, own, request)
            except (IrreducibleError, TooDeepError):
                continue


def _request_of(eqn: Eqn) -> Request | None:
    """The request of a product that may be reduced, even one that was taken for a Gram product."""
    product = fast.eqn if isinstance(fast := eqn.params.get("fast"), AsGram) else eqn
    request = product.params["request"] if product.primitive is product_p else None
    if not (request and is_worth_a_search(eqn.outvars[0], request)):
        return None
    avals = [aval_of(x) for x in (*eqn.invars, *eqn.outvars)]
    return request if _compat.is_plain(avals) and all(x.size for x in avals) else None


def _recognise(graph: Graph, product: Eqn, own: Request, request: Request) -> None:
    size = aval_of(product.outvars[0]).size
    takers = takers_of(graph, product, size)
    last = max(map(graph.place.__getitem__, takers))
    later = reached([product], lambda x: (y for y in _users(graph, x) if graph.place[y] <= last))
    between = reached(takers, lambda x: (y for y in map(graph.producer, x.invars) if y in later))
    plain = graph.ordered({*between, *_makers(graph, takers - {product}, size, between)})
    if len(plain) > MOST_EQUATIONS or any(map(_compat.has_side_effects, later)):
        raise IrreducibleError

    def is_wanted(var: Any) -> bool:
        return graph.is_wanted_beyond(var, between)

    inputs = free_variables(plain)
    results = [var for eqn in plain if eqn in between for var in eqn.outvars if is_wanted(var)]
    avals = [x.aval for eqn in plain for x in (*eqn.invars, *eqn.outvars)]
    if not _compat.is_plain(avals) or _compat.has_split(avals):
        raise IrreducibleError
    row_picks = {x for x in takers if _picks_from_each_row(graph, x)}
    with _compat.context_of(product.replace(invars=inputs)):  # any may vary in a shard_map
        passes = Passes(spelled(graph.piece(inputs, plain, results), size, row_picks))

    unreduced = Graph(graph.like, plain, results)
    fuse(unreduced, request)
    reroute_ragged(unreduced, request)
    piece = graph.piece(inputs, unreduced.ordered(), unreduced.outvars)
    outvars = [core.Var(x.aval) for x in results]
    graph.add(graph.shortcut(product, piece, _Reduced(passes, own), outvars), last)
    graph.postpone(later - between, last)
    for old, new in zip(results, outvars, strict=True):
        graph.redirect(old, new, lambda x: x not in between)
    graph.prune(var for eqn in plain for var in eqn.outvars)


def _users(graph: Graph, eqn: Eqn) -> list[Eqn]:
    return [user for var in eqn.outvars for user in graph.users(var)]


def _makers(graph: Graph, takers: set[Eqn], size: int, between: set[Eqn]) -> set[Eqn]:
    """The loops that make the takers' other large operands, such as masks."""

    def makers_of(eqn: Eqn) -> list[Eqn]:
        found = (graph.producer(x) for x in variables(eqn.invars) if is_large(x, size))
        makers = [x for x in found if x is not None and x not in between]
        if any(is_ours(x) or any(map(holds_ours, core.jaxprs_in_params(x.params))) for x in makers):
            raise IrreducibleError  # that product would be stored, where a gate would take it
        return [x for x in makers if is_a_loop(x) and not _compat.has_side_effects(x)]

    return reached(takers, makers_of)


def _picks_from_each_row(graph: Graph, eqn: Eqn) -> bool:
    """Whether it is `matrix[jnp.arange(len(matrix)), columns]`."""
    if eqn.primitive is not lax.gather_p or tuple(eqn.params["slice_sizes"]) != (1, 1):
        return False
    joined, shape = graph.producer(eqn.invars[1]), aval_of(eqn.invars[0]).shape
    is_pairs = joined and joined.primitive is lax.concatenate_p and joined.params["dimension"] == 1
    in_order = tuple(eqn.params["dimension_numbers"].start_index_map) == (0, 1)
    if not (joined and is_pairs and in_order and aval_of(joined.invars[0]).shape == (shape[0], 1)):
        return False
    return _counts_up(graph, joined.invars[0], shape[0])


def _counts_up(graph: Graph, atom: Any, count: int) -> bool:
    eqn, aval = graph.producer(atom), aval_of(atom)
    if eqn is None or aval.size != count or aval.dtype.name not in ("int32", "int64"):
        return False
    if eqn.primitive is lax.iota_p:
        return bool(aval.shape[eqn.params["dimension"]] == count)
    if eqn.primitive is lax.select_n_p:  # it wraps the negative indices, of which there are none
        test, kept = graph.producer(eqn.invars[0]), eqn.invars[1]
        is_sign = test and test.primitive is lax.lt_p and test.invars[0] is kept
        is_sign = is_sign and test and getattr(test.invars[1], "val", None) == 0
        return bool(is_sign) and _counts_up(graph, kept, count)
    keeps = eqn.primitive in (lax.broadcast_in_dim_p, lax.convert_element_type_p)
    return keeps and _counts_up(graph, eqn.invars[0], count)
