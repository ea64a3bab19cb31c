"""Chooses the equations that make up one chain."""

import heapq
from collections.abc import Collection, Iterable, Iterator

from jax import lax

from jax_gemm.lowering.loop_fusion import bytes_of, is_ours, passed_back
from jax_gemm.model.chain import MAX_PRODUCTS
from jax_gemm.model.region import Fate
from jax_gemm.ops.product_primitive import product_p
from jax_gemm.rewriting.chains.batches import Batches, is_a_step, is_a_view
from jax_gemm.rewriting.graph import Eqn, Graph, variables
from jax_gemm.rewriting.patterns import aval_of
from jax_gemm.rewriting.reducing.takers import reached
from jax_gemm.rewriting.translation import is_translatable

_MOST_EQUATIONS = 256
_MOST_BEFORE = 64  # equations that make the operands
# The steps before a product that are so cheap that a chain may repeat them.
_CHEAP = {"add", "add_any", "sub", "mul", "div", "neg", "square", "select_n"}
_CHEAP |= {"convert_element_type", "complex", "real", "imag", "max", "min", "abs"}
_CHEAP |= {"eq", "ne", "lt", "le", "gt", "ge"}


def _users(graph: Graph, eqn: Eqn) -> list[Eqn]:
    return [user for var in eqn.outvars for user in graph.users(var)]


def _makers(graph: Graph, eqn: Eqn) -> list[Eqn]:
    return [maker for atom in eqn.invars if (maker := graph.producer(atom))]


def _linked(graph: Graph, batches: Batches, eqn: Eqn) -> Iterator[Eqn]:
    """The equations that hand it their batch, and those that it hands its own to."""
    yield from filter(batches.has, _makers(graph, eqn) if batches.continues(eqn) else ())
    yield from filter(batches.continues, _users(graph, eqn))


def gathered(graph: Graph, batches: Batches, first: Eqn) -> list[Eqn]:
    """The earliest equations that are linked to a product and follow it, in their order."""
    waiting, seen = [(graph.place[first], id(first), first)], {first}
    found: list[Eqn] = []
    products = 0
    while waiting and len(found) < _MOST_EQUATIONS:
        *_, eqn = heapq.heappop(waiting)
        products += eqn.primitive is product_p
        if eqn.primitive is product_p and products > MAX_PRODUCTS:
            continue
        found.append(eqn)
        for other in _linked(graph, batches, eqn):
            if other not in seen and graph.place[other] > graph.place[first]:
                seen.add(other)
                heapq.heappush(waiting, (graph.place[other], id(other), other))
    return graph.ordered(found)


def dependants(graph: Graph, eqns: Collection[Eqn]) -> set[Eqn]:
    """The equations themselves, and all that need one of them and come before the last."""
    last = max(map(graph.place.__getitem__, eqns))
    return reached(eqns, lambda x: (y for y in _users(graph, x) if graph.place[y] <= last))


def as_one_launch(graph: Graph, batches: Batches, offered: list[Eqn]) -> list[Eqn]:
    """Those that can run at once with the first, and are worth it."""
    taken: set[Eqn] = set()
    late: set[Eqn] = set()  # they need a result of the launch
    allowed = set(offered)
    for eqn in graph.ordered(dependants(graph, offered)):
        makers = _makers(graph, eqn)
        needs_the_chain = not taken.isdisjoint(makers)
        if not late.isdisjoint(makers):
            late.add(eqn)
        elif eqn in allowed and (batches.continues(eqn) or not needs_the_chain):
            taken.add(eqn)
        elif needs_the_chain:
            late.add(eqn)
    taken = reached(offered[:1], lambda x: taken.intersection(_linked(graph, batches, x)))
    for eqn in reversed(graph.ordered(taken)):
        if _is_better_left(graph, eqn, taken):
            taken.remove(eqn)
    return graph.ordered(taken)


def _is_better_left(graph: Graph, eqn: Eqn, members: set[Eqn]) -> bool:
    """Whether it ends the chain, and its users can take it in with no more to read."""
    (var,), users = eqn.outvars, _users(graph, eqn)
    if graph.is_returned(var) or not members.isdisjoint(users):
        return False
    if not users:
        return True
    if not is_a_step(eqn):
        return False
    if is_a_view(eqn):
        return all(_is_a_loop(x) or x.primitive is product_p for x in users)
    inputs = {x for x in variables(eqn.invars) if graph.producer(x) in members}
    added = sum(bytes_of(x.aval) for x in inputs if not graph.is_wanted_beyond(x, members))
    return all(map(_is_a_loop, users)) and added <= bytes_of(var.aval)


def _is_a_loop(eqn: Eqn) -> bool:
    return is_translatable(eqn) or passed_back(eqn, Fate.MAPPED) <= Fate.MAPPED


def steps_before(graph: Graph, members: Iterable[Eqn], batch_size: int) -> set[Eqn]:
    """The views and the cheap steps that make the chain's operands, which it repeats itself."""
    piece = set(members)
    found: set[Eqn] = set()
    waiting = [(-graph.place[x], id(x), x) for eqn in piece for x in _makers(graph, eqn)]
    heapq.heapify(waiting)
    while waiting and len(found) < _MOST_BEFORE:
        *_, eqn = heapq.heappop(waiting)
        if eqn in piece or not _can_be_repeated(eqn):
            continue
        is_batched = aval_of(eqn.outvars[0]).size >= batch_size
        if is_a_view(eqn) or (is_batched and _spares_a_pass(graph, eqn, piece)):
            piece.add(eqn)
            found.add(eqn)
            for maker in _makers(graph, eqn):
                heapq.heappush(waiting, (-graph.place[maker], id(maker), maker))
    return found


def _can_be_repeated(eqn: Eqn) -> bool:
    return is_a_step(eqn) and (is_a_view(eqn) or eqn.primitive.name in _CHEAP)


def _spares_a_pass(graph: Graph, eqn: Eqn, piece: set[Eqn]) -> bool:
    """Not if the chain would read more for it, or XLA would have to store more."""
    (var,) = eqn.outvars
    large = [x for x in variables(eqn.invars) if aval_of(x).size == aval_of(var).size]
    makers = [x for x in map(graph.producer, large) if x]
    is_at_hand = all(is_ours(x) or _can_be_repeated(x) or not _is_a_loop(x) for x in makers)
    return len(large) < 2 or (is_at_hand and not graph.is_wanted_beyond(var, piece))


def is_a_chain(members: Iterable[Eqn]) -> bool:
    """A single product is one if a sum, such as a trace, follows it."""
    kinds = [x.primitive for x in members if x.primitive in (product_p, lax.reduce_sum_p)]
    return product_p in kinds and len(kinds) > 1
