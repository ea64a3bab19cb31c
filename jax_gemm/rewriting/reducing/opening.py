"""Opens each `jit` that returns a product which its caller only reduces, as a `cdist` does."""

from typing import Any

from jax.extend import core

from jax_gemm import _compat
from jax_gemm.rewriting.calls import body_of
from jax_gemm.rewriting.graph import Eqn, Graph, can_be_inlined
from jax_gemm.rewriting.patterns import aval_of
from jax_gemm.rewriting.reducing.rows import IrreducibleError
from jax_gemm.rewriting.reducing.takers import (
    MOST_EQUATIONS,
    PRODUCTS,
    is_a_loop,
    is_large,
    is_worth_a_search,
    takers_of,
)
from jax_gemm.routing.request import Request


def with_makers_opened(jaxpr: core.Jaxpr, request: Request) -> core.Jaxpr:
    calls = [x for x in jaxpr.eqns if _is_short_jit(x) and is_worth_a_search(x.outvars[0], request)]
    if not (calls := [x for x in calls if _returns_a_product(x)]):
        return jaxpr
    graph = Graph(jaxpr, jaxpr.eqns)
    calls = [x for x in calls if _is_only_reduced(graph, x)]
    for call in calls:
        graph.inline(call, body_of(call))
    return with_makers_opened(jaxpr.replace(eqns=graph.ordered()), request) if calls else jaxpr


def _is_short_jit(eqn: Eqn) -> bool:
    is_jit = eqn.primitive.name == "jit" and len(eqn.outvars) == 1
    return is_jit and len(body_of(eqn).eqns) <= MOST_EQUATIONS


def _returns_a_product(call: Eqn) -> bool:
    """Perhaps after elementwise steps. Nothing may be lost if its body takes its place."""
    body, result = body_of(call), aval_of(call.outvars[0])
    wanted: set[Any] = {*body.outvars} if can_be_inlined(body) else set()
    for eqn in reversed(body.eqns):
        if wanted.isdisjoint(eqn.outvars):
            continue
        if eqn.primitive in PRODUCTS or (_is_short_jit(eqn) and _returns_a_product(eqn)):
            return _compat.is_bare_call(call) and eqn.ctx == call.ctx
        sources = eqn.invars if is_a_loop(eqn) else ()
        wanted |= {x for x in sources if isinstance(x, core.Var) and is_large(x, result.size)}
    return False


def _is_only_reduced(graph: Graph, call: Eqn) -> bool:
    try:
        takers = takers_of(graph, call, aval_of(call.outvars[0]).size) - {call}
    except IrreducibleError:
        return False
    return bool(takers) and not any(_is_short_jit(x) and _returns_a_product(x) for x in takers)
