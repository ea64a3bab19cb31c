"""Joins each product with the elementwise equations after it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend import core

from jax_gemm.lowering.loop_fusion import WIDENED, is_ours
from jax_gemm.model.elements import FP8_RESULTS
from jax_gemm.ops.product_primitive import product_p
from jax_gemm.ops.ragged_primitive import ragged_p
from jax_gemm.rewriting.fused_shortcut import Fused, factors_of, groups_rows, stack_axes
from jax_gemm.rewriting.graph import Eqn, Graph, free_variables, variables
from jax_gemm.rewriting.pairing import Pair, SharedStack, cut_before_steps, pair_in, stack_shared_by
from jax_gemm.rewriting.ragged import reroute_ragged
from jax_gemm.rewriting.tail import Tail
from jax_gemm.rewriting.translation import TooDeepError, Translation
from jax_gemm.routing.request import Request

_TAIL_LENGTHS = (48, 16, 4)  # in equations: shorter ones are tried if an epilogue grows too large


class _Head(NamedTuple):
    """What an epilogue follows: a product, two of one a, or two that are cut out of one."""

    products: Sequence[Eqn]
    pair: Pair | None = None

    @property
    def eqns(self) -> list[Eqn]:
        return [*self.products, *(self.pair.cuts if self.pair else ())]

    @property
    def sources(self) -> list[Any]:
        return self.pair.halves if self.pair else [eqn.outvars[0] for eqn in self.products]


def fuse(graph: Graph, request: Request, gates: bool = True, stores_fp8: bool = True) -> None:
    for var in [eqn.outvars[0] for eqn in graph.ordered() if factors_of(eqn, request)]:
        eqn = graph.producer(var)
        if eqn is None:  # it has become the gate of an earlier one
            continue
        siblings, factors = _siblings(graph, eqn) if gates else [], factors_of(eqn, request)
        for gate in siblings:
            if _is_widened(graph, gate.invars[1]):  # which takes too many steps for a prologue
                graph.hoist(gate.invars[1], eqn)
        heads = [*(_Head([eqn, gate]) for gate in siblings), _Head([eqn])]
        if gates and factors and groups_rows(factors):
            cut_before_steps(graph, eqn)
            heads = [_Head([eqn], pair), *heads] if (pair := pair_in(graph, var)) else heads
        any(
            _try(graph, request, head, Tail(graph, eqn, head.sources, most, stores_fp8))
            for head in heads
            for most in _TAIL_LENGTHS
        )


def _is_widened(graph: Graph, atom: Any) -> bool:
    while (eqn := graph.producer(atom)) and len(eqn.invars) == 1:
        atom = eqn.invars[0]
    return eqn is not None and eqn.primitive.name == WIDENED


def _siblings(graph: Graph, eqn: Eqn) -> list[Eqn]:
    """The next products that differ only in their second operand."""

    def is_alike(other: Eqn) -> bool:
        if other.primitive is not eqn.primitive or graph.place[other] <= graph.place[eqn]:
            return False
        pairs = list(zip(eqn.invars, other.invars, strict=True))
        own, theirs = pairs.pop(1)
        return (
            other.params == eqn.params and own.aval == theirs.aval and all(x is y for x, y in pairs)
        )

    users = [user for var in variables(eqn.invars[:1]) for user in graph.users(var)]
    return graph.ordered(filter(is_alike, users))[:2]


def _try(graph: Graph, request: Request, head: _Head, tail: Tail) -> bool:
    (product, *gates), sources = head.products, head.sources
    factors = factors_of(product, request)
    assert factors is not None
    if head.pair:
        factors = factors._replace(shape=sources[0].aval.shape, pairing=head.pair.pairing)
    if not tail.is_storable or not (tail.saves_a_pass or factors.request.name):
        return False
    translated = tail.translated()
    try:
        translation = Translation(sources, translated, tail.results)
    except TooDeepError:
        return False
    epilogue = translation.epilogue
    arrays = [*product.invars, *(eqn.invars[1] for eqn in gates), *translation.arrays]
    is_useful = epilogue.work and epilogue.joins_products == (len(sources) > 1)
    if not (is_useful and epilogue.is_within_budget):
        return False

    taken = [*head.eqns, *translated]
    made = {var for eqn in taken for var in eqn.outvars}
    wanted = [x for eqn in taken for x in variables(eqn.invars) if x not in made]
    early = tail.made_early([*wanted, *arrays])
    if early is None:
        return False
    plain = graph.ordered({*taken, *early})
    inputs = free_variables(plain)
    prologue = Graph(graph.like, [x for x in plain if x not in head.eqns], arrays)
    prologue.prune(var for eqn in prologue.ordered() for var in eqn.outvars)
    fast = Fused(
        graph.piece(inputs, prologue.ordered(), arrays),
        *(product, factors, epilogue, tuple(x.aval.shape for x in tail.results)),
        tail.constraint,
    )

    unfused = Graph(graph.like, plain, tail.results)
    if any(dtype in FP8_RESULTS for dtype in epilogue.result_dtypes):
        fuse(unfused, request, stores_fp8=False)  # a kernel may yet take the steps before that
    elif epilogue.is_gated:  # if no kernel takes both, one may take each
        fuse(unfused, request, gates=False, stores_fp8=False)
    reroute_ragged(unfused, request)
    outvars = [core.Var(x.aval) for x in tail.results]
    piece = graph.piece(inputs, unfused.ordered(), unfused.outvars)
    shortcut = graph.shortcut(product, piece, fast, outvars)
    if gates and (shared := _shared_stack(graph, fast, arrays)):
        shortcut = _reading_one_stack(graph, shortcut, fast, shared)
    graph.add(shortcut, graph.place[product])
    for old, new in zip(tail.results, outvars, strict=True):
        graph.redirect(old, new, tail.takes_whole if old in tail.whole else lambda _: True)
    graph.prune(var for eqn in plain for var in eqn.outvars)
    if len(outvars) == 1 and epilogue.addend is not None:
        addend = translation.arrays[epilogue.addend]
        is_read_once = sum(x is addend for x in arrays) == 1
        if is_read_once and _dies_in(graph, shortcut, addend) and not prologue.users(addend):
            fast = dataclasses.replace(fast, epilogue=epilogue._replace(in_place=True))
            awaited = [x for x in _last_uses_beside(graph, shortcut, addend) if x not in inputs]
            piece = graph.piece([*inputs, *awaited], unfused.ordered(), unfused.outvars)
            graph.substitute(shortcut, graph.shortcut(product, piece, fast, outvars))
    return True


def _shared_stack(graph: Graph, fast: Fused, arrays: Sequence[Any]) -> SharedStack | None:
    """The array that a gated pair of ragged products has both its stacks cut from."""
    if not groups_rows(fast.factors) or fast.epilogue.addend is not None:
        return None
    keeps_last = fast.product.primitive is ragged_p or stack_axes(fast.product) == (0, 1, 2)
    return stack_shared_by(graph, arrays[1], arrays[3]) if keeps_last else None


def _reading_one_stack(graph: Graph, gated: Eqn, fast: Fused, shared: SharedStack) -> Eqn:
    """A shortcut that spares XLA's copies of the two, and otherwise leaves `gated` to run."""
    inputs = list(dict.fromkeys([*gated.invars, shared.whole]))
    a, _, starts, _, *operands = fast.prologue.outvars
    steps = tuple(
        x._replace(number=1 - x.number) if x.operation == "product" and shared.is_reversed else x
        for x in fast.epilogue.steps
    )
    paired = dataclasses.replace(
        fast,
        prologue=graph.piece(inputs, fast.prologue.eqns, [a, shared.whole, starts, *operands]),
        factors=fast.factors._replace(pairing=shared.pairing),
        epilogue=fast.epilogue._replace(steps=steps),
    )
    return graph.shortcut(gated, graph.piece(inputs, [gated], gated.outvars), paired, gated.outvars)


def _dies_in(graph: Graph, eqn: Eqn, atom: Any) -> bool:
    """Whether a value was made in this jaxpr for `eqn` alone, and so may be overwritten."""
    producer = graph.producer(atom)
    is_fresh = producer is not None and is_ours(producer)
    return is_fresh and graph.only_user(atom) is eqn


def _last_uses_beside(graph: Graph, eqn: Eqn, addend: Any) -> list[Any]:
    """The results of small, earlier products that are the last to use what `addend` came with.

    The fused product waits for them. In a training step that is the weight gradient which reads
    the activation: XLA would put it off, and keep the activation in memory meanwhile.
    """
    producer = graph.producer(addend)
    stored = [x for x in (producer.outvars if producer else ()) if not graph.is_returned(x)]
    last = [x for var in stored for x in graph.ordered(graph.users(var))[-1:]]
    earlier = [x for x in last if x.primitive is product_p and graph.place[x] < graph.place[eqn]]
    results: list[Any] = [x.outvars[0] for x in earlier]
    return [x for x in dict.fromkeys(results) if x.aval.size < addend.aval.size]
