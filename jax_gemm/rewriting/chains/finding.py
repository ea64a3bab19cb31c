"""Puts a shortcut in the place of each chain of small products."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core

from jax_gemm import _compat
from jax_gemm.model.chain import Chain
from jax_gemm.ops.chain_primitive import chained
from jax_gemm.ops.product_primitive import product_p
from jax_gemm.ops.shortcut import Shortcut, Withdrawn
from jax_gemm.rewriting.calls import Carry, body_of
from jax_gemm.rewriting.chains import members as choosing
from jax_gemm.rewriting.chains.batches import Batches, first_batch, size_along
from jax_gemm.rewriting.chains.stages import Stages
from jax_gemm.rewriting.fusion import fuse
from jax_gemm.rewriting.graph import Eqn, Graph, can_be_inlined, free_variables
from jax_gemm.rewriting.translation import TooDeepError, is_translatable
from jax_gemm.routing.request import Request

_LONGEST_OPENED = 32  # equations


@dataclasses.dataclass(frozen=True, eq=False)
class _Chained(Shortcut):
    operands: core.Jaxpr  # gives the chain's, from the inputs
    chain: Chain
    results: tuple[Any, ...]  # their types
    request: Request
    has_rules = False

    def __call__(self, *inputs: Any) -> Sequence[jax.Array]:
        arrays = jax.core.eval_jaxpr(self.operands, (), *inputs)
        return chained(self.chain, self.request, arrays, self.results)

    @property
    def likeness(self) -> object:
        """What chains have in common if they get the same route."""
        return self.chain, self.request

    def on_a_mesh(self) -> Shortcut:
        return Withdrawn()

    def inside(self, outer: Request) -> Shortcut:
        request = self.request.filled_by(outer)
        return dataclasses.replace(self, request=request) if request.regroups else Withdrawn()


def with_chains_found(given: Graph, request: Request, carry: Carry) -> Graph:
    """`carry` says what the jaxpr carries, if it is the body of a loop."""
    if not any(map(first_batch, given.place)):
        return given
    graph = Graph(given.like, given.ordered(), given.outvars)
    while calls := list(filter(_hides_steps, graph.ordered())):
        for call in calls:
            graph.inline(call, body_of(call))
        graph = Graph(graph.like, graph.ordered(), graph.outvars)
    batches, is_changed = Batches(graph.ordered()), False
    for var in [x for x in batches.of if (eqn := graph.producer(x)) and eqn.primitive is product_p]:
        if first := graph.producer(var):  # or else an earlier chain has taken it
            is_changed |= _replace_the_longest(graph, batches, first, request, carry)
    return graph if is_changed else given


def _hides_steps(eqn: Eqn) -> bool:
    """Whether it is a short `jit` of steps and sums, as `jnp.trace` and most derivatives are."""
    if eqn.primitive.name != "jit" or not _compat.is_bare_call(eqn):
        return False
    body = body_of(eqn)
    return (
        len(body.eqns) <= _LONGEST_OPENED
        and can_be_inlined(body)
        and all(
            x.primitive in (lax.iota_p, lax.reduce_sum_p, lax.transpose_p)
            or is_translatable(x, on_words=True)
            or _hides_steps(x)
            for x in body.eqns
        )
    )


def _replace_the_longest(
    graph: Graph, batches: Batches, first: Eqn, request: Request, carry: Carry
) -> bool:
    offered = choosing.gathered(graph, batches, first)
    while choosing.is_a_chain(offered):
        members = choosing.as_one_launch(graph, batches, offered)
        if not choosing.is_a_chain(members):
            break
        if _replace(graph, batches, members, request, carry):
            return True
        # It is cut just before a product, so that the steps after the one before stay with that.
        starts = [at for at, x in enumerate(members) if x.primitive is product_p]
        is_long = len(starts) > 2
        offered = members[
            : starts[max(2, 2 * len(starts) // 3)] if is_long else 2 * len(members) // 3
        ]
    return False


def _replace(
    graph: Graph, batches: Batches, members: list[Eqn], request: Request, carry: Carry
) -> bool:
    inside, (var,) = set(members), members[0].outvars
    later = choosing.dependants(graph, members) - inside
    before = choosing.steps_before(graph, members, size_along(var, batches.of[var].axes))
    results = [x.outvars[0] for x in members if graph.is_wanted_beyond(x.outvars[0], inside)]
    try:
        stages = Stages(batches, members, graph.ordered(before), results)
    except TooDeepError:
        return False
    if not (stages.arrays and stages.chain.is_within_budget):
        return False
    if any(map(_compat.has_side_effects, later)):
        return False

    pairs = [(id(y), id(x)) for x, y in carry.pairs(graph.like.invars, graph.outvars)]
    carried = tuple(
        (at, number)
        for at, result in enumerate(results)
        for number in [n for n, x in enumerate(stages.arrays) if (id(result), id(x)) in pairs][:1]
    )
    plain = graph.ordered(inside | before)
    inputs, last = free_variables(plain), graph.place[members[-1]]
    fast = _Chained(
        graph.piece(inputs, [], stages.arrays),
        dataclasses.replace(stages.chain, carried=carried),
        tuple(x.aval for x in results),
        batches.of[var].request,
    )
    apart = Graph(graph.like, plain, results)
    fuse(apart, request)
    piece = graph.piece(inputs, apart.ordered(), apart.outvars)
    outvars = [core.Var(x.aval) for x in results]
    graph.add(graph.shortcut(members[0], piece, fast, outvars), last)
    graph.postpone(later, last)
    for old, new in zip(results, outvars, strict=True):
        graph.redirect(old, new, lambda x: x not in inside)
    graph.prune(x for eqn in plain for x in eqn.outvars)
    return True
