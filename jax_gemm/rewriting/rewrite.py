"""Reroutes the products of a jaxpr, and of those nested in it."""

import weakref
from typing import Any

from jax.extend import core

from jax_gemm import _compat
from jax_gemm.checkpoint_policies import aware_of_our_products
from jax_gemm.ops.product_primitive import product_p, swap_products
from jax_gemm.planner import Request, checked_request
from jax_gemm.rewriting import fusion, gathers, grams, ragged
from jax_gemm.rewriting.graph import Graph, is_ours

# Their jaxprs are kernels, or are partitioned by rules of their own.
_OPAQUE = ("pallas", "core_map", "mpmd_map", "custom_partitioning")

# A function that is called twice stays one function, and JAX's own caches keep hitting.
_cache: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def rewritten(jaxpr: Any, request: Request, regroups: bool) -> Any:
    """Unless it `regroups`, each product is replaced where it stands, and nothing else changes."""
    versions = _cache.setdefault(jaxpr, {})
    if (request, regroups) not in versions:
        new = _compat.edited(jaxpr, lambda inner: _rewritten(inner, request, regroups))
        versions[request, regroups] = None if new is jaxpr else new  # or it would never be freed
    new = versions[request, regroups]
    return jaxpr if new is None else new


def _rewritten(jaxpr: core.Jaxpr, request: Request, regroups: bool) -> core.Jaxpr:
    nested = [_with_nested_rewritten(eqn, request, regroups) for eqn in jaxpr.eqns]
    graph = Graph(jaxpr, swap_products(request, jaxpr.replace(eqns=nested)))
    if regroups and not request.batch_invariant:  # whether these apply depends on the batch
        grams.recognise_grams(graph)
        gathers.recognise_gathers(graph)
        fusion.fuse(graph, request)
    ragged.reroute_ragged(graph, request, stays_with_xla=request.allows_xla and not regroups)
    eqns = graph.ordered()
    if len(eqns) == len(jaxpr.eqns) and all(x is y for x, y in zip(eqns, jaxpr.eqns, strict=True)):
        return jaxpr
    return jaxpr.replace(eqns=eqns, outvars=graph.outvars)


def _with_nested_rewritten(eqn: core.JaxprEqn, request: Request, regroups: bool) -> core.JaxprEqn:
    if eqn.primitive is product_p:  # a direct call keeps what it asked for
        own = eqn.params["request"]
        invariant = own.batch_invariant or request.batch_invariant
        merged = checked_request("accelerate", own.name or request.name, invariant)
        return eqn.replace(params={**eqn.params, "request": merged._replace(derived=own.derived)})
    if is_ours(eqn) or eqn.primitive.name.startswith(_OPAQUE):
        return eqn

    def edited(value: Any) -> Any:
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            return rewritten(value, request, regroups)
        if not isinstance(value, tuple):
            return value
        items = list(map(edited, value))
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return getattr(value, "_make", tuple)(items)

    params = {name: edited(value) for name, value in eqn.params.items()}
    if all(params[name] is value for name, value in eqn.params.items()):
        return eqn
    if callable(params.get("policy")):
        params["policy"] = aware_of_our_products(params["policy"])
    return eqn.replace(params=params)
