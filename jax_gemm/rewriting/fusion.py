"""Joins each product with the elementwise equations after it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import core

from jax_gemm import _compat
from jax_gemm.lowering.fused import Factors
from jax_gemm.lowering.loop_fusion import WIDENED, is_ours
from jax_gemm.model.elements import FLOATS, FP8_RESULTS
from jax_gemm.model.epilogue import Epilogue, Step
from jax_gemm.ops.fused_primitive import fused_product
from jax_gemm.ops.group_sizes import group_starts
from jax_gemm.ops.product_primitive import product_p
from jax_gemm.ops.ragged_primitive import ragged_p
from jax_gemm.ops.shortcut import Shortcut, Withdrawn
from jax_gemm.rewriting.graph import Eqn, Graph, free_variables, variables
from jax_gemm.rewriting.pairing import Pair, pair_in
from jax_gemm.rewriting.ragged import reroute_ragged
from jax_gemm.rewriting.tail import Tail
from jax_gemm.rewriting.translation import TooDeepError, Translation
from jax_gemm.routing.request import Request

_TAIL_LENGTHS = (48, 16, 4)  # in equations: shorter ones are tried if an epilogue grows too large


def _factors(eqn: Eqn, request: Request) -> Factors | None:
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
    elif [aval.ndim for aval in avals] == [2, 3, 1, 2] and _stack_axes(eqn):
        factors = Factors(request, params["precision"], out.shape, out.dtype)
    else:
        return None
    if _compat.has_split(avals):
        factors = factors._replace(sharding=out.sharding)
    return factors if factors.request.regroups else None


def _stack_axes(eqn: Eqn) -> tuple[int, ...] | None:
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
                arrays[stack] = lax.transpose(arrays[stack], _stack_axes(self.product) or ())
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
            if is_plain and _is_ragged(fused.factors) and not fused.epilogue.in_place
            else None
        )
    factors = _factors(eqn, request)
    if factors is None or not _is_ragged(factors) or factors.dtype.name not in FLOATS:
        return None
    inputs = [core.Var(x.aval) for x in eqn.invars]
    nothing = Epilogue((Step("product", factors.dtype.name),), (), (0,))
    return Fused(graph.piece(inputs, [], inputs), eqn, factors, nothing, (factors.shape,), None)


def _is_ragged(factors: Factors) -> bool:
    """Whether it is a product of groups of rows, and not a sum over them."""
    return not factors.dimension_numbers and len(factors.shape) == 2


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
    for var in [eqn.outvars[0] for eqn in graph.ordered() if _factors(eqn, request)]:
        eqn = graph.producer(var)
        if eqn is None:  # it has become the gate of an earlier one
            continue
        siblings, factors = _siblings(graph, eqn) if gates else [], _factors(eqn, request)
        for gate in siblings:
            if _is_widened(graph, gate.invars[1]):  # which takes too many steps for a prologue
                graph.hoist(gate.invars[1], eqn)
        heads = [*(_Head([eqn, gate]) for gate in siblings), _Head([eqn])]
        if gates and factors and _is_ragged(factors) and (pair := pair_in(graph, var)):
            heads.insert(0, _Head([eqn], pair))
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
    factors = _factors(product, request)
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


def _dies_in(graph: Graph, eqn: Eqn, atom: Any) -> bool:
    """Whether a value was made in this jaxpr for `eqn` alone, and so may be overwritten."""
    producer = graph.producer(atom)
    is_fresh = producer is not None and is_ours(producer)
    return is_fresh and graph.users(atom) == [eqn] and not graph.is_returned(atom)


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
