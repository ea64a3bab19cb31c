"""Lowers a chain of small products as one call."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_gemm.lowering import native
from jax_gemm.lowering.devices import native_device
from jax_gemm.lowering.routes import Decision, Route, is_dry_run
from jax_gemm.lowering.site import Site
from jax_gemm.lowering.trial import DeclinedError
from jax_gemm.model import chain_products
from jax_gemm.model.chain import Chain
from jax_gemm.model.region import Region
from jax_gemm.routing.choice import choose
from jax_gemm.routing.request import Request
from jax_gemm.runtime.custom_call import run_plan


def decide_chain(site: Site, operands: Sequence[Any], chain: Chain, request: Request) -> Route:
    """Raises `DeclinedError` unless one launch is the best way to run it."""
    device = native_device(site, by_default=request.allows_xla)
    if isinstance(device, str) or not device.is_gpu:
        raise DeclinedError
    products = (chain_products.unfused(chain, x) for x in chain.products)
    widest = max(products, key=lambda x: x.element_bytes("a"))  # whose type sets the pace
    problem = dataclasses.replace(widest, chain=chain)
    region = Region.alone(problem)._replace(around_chain=site.neighbours)
    choice = choose(region, device, request, widest)
    if (plan := choice.plan) is None or choice.problem != problem:
        raise DeclinedError

    def run(*arrays: jax.Array) -> Sequence[jax.Array]:
        results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in site.avals_out]
        if is_dry_run():
            return [jnp.zeros(x.shape, x.dtype) for x in results]
        passed, in_place = [arrays[x] for x in chain.passed], chain.overwritten is not None
        return run_plan(choice.name, plan, passed, results, len(passed) - 1, in_place)

    sides = (", ".join(map(native.type_name, x)) for x in (site.avals_in, site.avals_out))
    return Route.of(run, site, operands, Decision(" -> ".join(sides), choice))
