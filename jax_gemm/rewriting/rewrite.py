"""Reroutes the products of a jaxpr, and of those nested in it."""

import weakref
from typing import Any, NamedTuple

from jax.extend import core

from jax_gemm import _compat
from jax_gemm._compat.checks import check_bodies_as_calls
from jax_gemm.checkpoint_policies import aware_of_our_products
from jax_gemm.lowering.loop_fusion import is_ours
from jax_gemm.ops.product_primitive import product_p, swap_products
from jax_gemm.ops.shortcut import shortcut_p
from jax_gemm.rewriting import duplicates, fusion, gathers, grams, ragged, scatters, takes
from jax_gemm.rewriting.block_scaled import SCALED_PRODUCTS, with_block_scales_found
from jax_gemm.rewriting.calls import Carry, Constants, constants_inside, constants_of
from jax_gemm.rewriting.chains.finding import with_chains_found
from jax_gemm.rewriting.graph import Graph
from jax_gemm.rewriting.reducing.finding import recognise_reductions
from jax_gemm.rewriting.reducing.opening import with_makers_opened
from jax_gemm.rewriting.rows.finding import find_gathered_operands, find_moved_results
from jax_gemm.rewriting.rows.indices import Indices
from jax_gemm.rewriting.sinking import with_parts_passed
from jax_gemm.rewriting.widening import may_widen, with_operands_marked
from jax_gemm.routing.request import Request

# The jaxprs in these primitives are left alone: they are kernels, are partitioned by rules of their
# own, or combine two elements.
_OPAQUE = (
    "pallas",
    "core_map",
    "mpmd_map",
    "custom_partitioning",
    "reduce",
    "scatter",
    "select_and",
)

# Rewritten jaxprs are cached, so a function called twice stays one, and JAX's own caches still hit.
_cache: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()

check_bodies_as_calls(is_ours)


class Settings(NamedTuple):
    request: Request
    regroups: bool  # if false, each product is replaced where it stands, and nothing else changes
    is_backward: bool = False  # the jaxpr is part of a backward pass
    fills_all: bool = False  # `request` also applies to direct calls of `gemm`, `gram` and the like
    constants: Constants = ()  # the inputs that say in what order words are unpacked
    carry: Carry = Carry()  # if the jaxpr is the body of a loop


def is_product(eqn: core.JaxprEqn) -> bool:
    name = eqn.primitive.name
    return name in ("dot_general", "ragged_dot_general", *SCALED_PRODUCTS) or is_ours(eqn)


def rewritten(jaxpr: Any, settings: Settings) -> Any:
    versions = _cache.setdefault(jaxpr, {})
    if settings not in versions:
        held = constants_of(jaxpr) if may_widen(getattr(jaxpr, "jaxpr", jaxpr)) else ()
        own = settings._replace(constants=settings.constants + held)
        new = _compat.edited(jaxpr, lambda inner: _rewritten(inner, own))
        versions[settings] = None if new is jaxpr else new  # a value that is its key is never freed
    new = versions[settings]
    return jaxpr if new is None else new


def _rewritten(jaxpr: core.Jaxpr, settings: Settings) -> core.Jaxpr:
    jaxpr = with_makers_opened(jaxpr, settings.request) if settings.regroups else jaxpr
    may_pass_parts = settings.regroups and settings.request.regroups and may_widen(jaxpr)
    eqns = with_parts_passed(jaxpr, settings.constants) if may_pass_parts else jaxpr.eqns
    eqns, outvars = [_with_nested_rewritten(eqn, settings) for eqn in eqns], jaxpr.outvars
    if any(map(is_product, eqns)):
        graph = _rerouted(jaxpr, eqns, settings)
        eqns, outvars = graph.ordered(), graph.outvars
    if len(eqns) == len(jaxpr.eqns) and all(x is y for x, y in zip(eqns, jaxpr.eqns, strict=True)):
        return jaxpr
    return jaxpr.replace(eqns=eqns, outvars=outvars)


def _rerouted(jaxpr: core.Jaxpr, nested: list[core.JaxprEqn], settings: Settings) -> Graph:
    request, regroups, is_backward, _, constants, carry = settings
    graph = Graph(jaxpr, swap_products(request, jaxpr.replace(eqns=nested), reorders=regroups))
    if regroups and request.regroups:
        takes.open_takes(graph)
        duplicates.merge_equal_products(graph)
        scatters.recognise_scatters(graph)
        grams.recognise_grams(graph)
        gathers.recognise_gathers(graph)
        ragged.narrow_cotangents(graph, is_backward)
        if may_widen(jaxpr):
            graph = with_operands_marked(graph, constants)
            graph = with_block_scales_found(graph, request, constants)
        recognise_reductions(graph, request)
        graph = with_chains_found(graph, request, carry)
        indices = Indices(graph)
        counts = find_gathered_operands(graph, indices)
        fusion.fuse(graph, request)
        find_moved_results(graph, indices, counts, request)
    ragged.reroute_ragged(graph, request, stays_with_xla=request.allows_xla and not regroups)
    return graph


def _filled(eqn: core.JaxprEqn, settings: Settings) -> core.JaxprEqn:
    """Applies the request to a direct call or an inner `accelerate` that left the defaults."""
    params, outer = dict(eqn.params), settings.request

    def is_reached(own: Request) -> bool:
        return own.recognised or settings.fills_all

    if outer == Request(None):
        return eqn
    if eqn.primitive is shortcut_p:
        eqns = [
            _with_nested_rewritten(x, settings._replace(regroups=False))
            for x in params["plain"].eqns
        ]
        params.update(plain=params["plain"].replace(eqns=eqns), fast=params["fast"].inside(outer))
    elif eqn.primitive is product_p or ("request" in params and is_reached(params["request"])):
        params["request"] = params["request"].filled_by(outer)
    elif "product" in params and is_reached(own := params["product"].request):
        params["product"] = params["product"]._replace(request=own.filled_by(outer))
    return eqn.replace(params=params)


def _with_nested_rewritten(eqn: core.JaxprEqn, settings: Settings) -> core.JaxprEqn:
    if is_ours(eqn):
        return _filled(eqn, settings)
    if eqn.primitive.name.startswith(_OPAQUE):
        return eqn

    def edited(jaxpr: Any) -> Any:
        is_backward = settings.is_backward or _compat.is_transposed(eqn)
        constants = constants_inside(eqn, settings.constants)
        own = settings._replace(is_backward=is_backward, constants=constants, carry=Carry.of(eqn))
        return rewritten(jaxpr, own)

    # By default, products inside "high" primitives (see `with_jaxprs_edited`) stay with XLA,
    # because the checkpoint policies there would not save ours.
    new = _compat.with_jaxprs_edited(eqn, edited, opens_high=not settings.request.allows_xla)
    if new is eqn or not callable(policy := new.params.get("policy")):
        return new
    return new.replace(params={**new.params, "policy": aware_of_our_products(policy)})
