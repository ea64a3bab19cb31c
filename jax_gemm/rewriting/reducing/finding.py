"""Cuts out the piece of a program that lies between a product and its reductions."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core

from jax_gemm import _compat
from jax_gemm.lowering.loop_fusion import is_ours
from jax_gemm.lowering.neighbours import holds_ours
from jax_gemm.model.epilogue import MAX_WEIGHTED_SUMS
from jax_gemm.ops.product_primitive import product_p
from jax_gemm.ops.shortcut import Shortcut, Withdrawn
from jax_gemm.rewriting.fusion import fuse
from jax_gemm.rewriting.grams import AsGram
from jax_gemm.rewriting.graph import Eqn, Graph, free_variables, variables
from jax_gemm.rewriting.patterns import aval_of, roles_of
from jax_gemm.rewriting.ragged import reroute_ragged
from jax_gemm.rewriting.reducing.passes import REDUCTIONS, Passes
from jax_gemm.rewriting.reducing.rows import IrreducibleError
from jax_gemm.rewriting.reducing.spelling import spelled
from jax_gemm.rewriting.translation import TooDeepError, body_of_call, is_translatable
from jax_gemm.routing.request import Request

_MOST_EQUATIONS = 128
_LEAST_PRODUCT = 2**18  # elements. Storing fewer takes XLA less time than a launch


@dataclasses.dataclass(frozen=True, eq=False)
class _Reduced(Shortcut):
    passes: Passes
    request: Request
    has_rules = False

    def __call__(self, *inputs: Any) -> Sequence[jax.Array]:
        return self.passes(*inputs)

    def on_a_mesh(self) -> Shortcut:
        return Withdrawn()

    def inside(self, outer: Request) -> Shortcut:
        return self if self.request.filled_by(outer).regroups else Withdrawn()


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
    if not (request and request.regroups):
        return None
    avals = [aval_of(x) for x in (*eqn.invars, *eqn.outvars)]
    if not (_compat.is_plain(avals) and all(x.size for x in avals)):
        return None
    return request if request.name or avals[-1].size >= _LEAST_PRODUCT else None


def _recognise(graph: Graph, product: Eqn, own: Request, request: Request) -> None:
    size = aval_of(product.outvars[0]).size
    takers = _takers(graph, product, size)
    last = max(map(graph.place.__getitem__, takers))
    later = _reached([product], lambda x: (y for y in _users(graph, x) if graph.place[y] <= last))
    between = _reached(takers, lambda x: (y for y in map(graph.producer, x.invars) if y in later))
    plain = graph.ordered({*between, *_makers(graph, takers - {product}, size, between)})
    if len(plain) > _MOST_EQUATIONS or any(map(_compat.has_side_effects, later)):
        raise IrreducibleError

    def is_wanted(var: Any) -> bool:
        return graph.is_returned(var) or not between.issuperset(graph.users(var))

    inputs = free_variables(plain)
    results = [var for eqn in plain if eqn in between for var in eqn.outvars if is_wanted(var)]
    avals = [x.aval for eqn in plain for x in (*eqn.invars, *eqn.outvars)]
    if not _compat.is_plain(avals) or _compat.has_split(avals):
        raise IrreducibleError
    row_picks = {x for x in takers if _picks_from_each_row(graph, x)}
    with _compat.context_of(product):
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


def _reached(starts: Iterable[Eqn], steps: Callable[[Eqn], Iterable[Any]]) -> set[Eqn]:
    reached, waiting = set(starts), list(starts)
    while waiting:
        new = set(steps(waiting.pop())) - reached
        reached |= new
        waiting += new
    return reached


def _is_large(atom: Any, size: int) -> bool:
    return _compat.is_plain([atom.aval]) and atom.aval.size >= size


def _is_a_loop(eqn: Eqn) -> bool:
    is_call = body_of_call(eqn) is not None
    return (
        is_call
        or eqn.primitive in (lax.transpose_p, lax.iota_p)
        or is_translatable(eqn, on_words=True)
    )


def _has_few_columns(eqn: Eqn) -> bool:
    """Whether it is a product, with an operand that is narrow enough to be the weights of sums."""
    if eqn.primitive is not product_p:
        return False
    kept = (roles_of(eqn, side).sizes(aval_of(x))[1] for side, x in enumerate(eqn.invars))
    return (
        _compat.is_plain([*map(aval_of, eqn.invars)])
        and min(map(math.prod, kept)) <= MAX_WEIGHTED_SUMS
    )


def _takers(graph: Graph, product: Eqn, size: int) -> set[Eqn]:
    """The product, and the equations that take it or a value as large that comes from it."""

    def users_of_large(eqn: Eqn) -> list[Eqn]:
        large = [x for x in eqn.outvars if _is_large(x, size)]
        shrinks = (
            eqn.primitive.name in REDUCTIONS
            or eqn.primitive is lax.gather_p
            or _has_few_columns(eqn)
        )
        may_take = eqn is product or _is_a_loop(eqn) or (shrinks and not large)
        if not may_take or any(map(graph.is_returned, large)):
            raise IrreducibleError
        return [user for var in large for user in graph.users(var)]

    return _reached([product], users_of_large)


def _makers(graph: Graph, takers: set[Eqn], size: int, between: set[Eqn]) -> set[Eqn]:
    """The loops that make the takers' other large operands, such as masks."""

    def makers_of(eqn: Eqn) -> list[Eqn]:
        found = (graph.producer(x) for x in variables(eqn.invars) if _is_large(x, size))
        makers = [x for x in found if x is not None and x not in between]
        if any(is_ours(x) or any(map(holds_ours, core.jaxprs_in_params(x.params))) for x in makers):
            raise IrreducibleError  # that product would be stored, where a gate would take it
        return [x for x in makers if _is_a_loop(x) and not _compat.has_side_effects(x)]

    return _reached(takers, makers_of)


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
