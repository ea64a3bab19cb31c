"""Lowers a dense or ragged product together with its epilogue."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_gemm.lowering import native, reducers
from jax_gemm.lowering.arithmetic import kind_rank
from jax_gemm.lowering.host_epilogue import evaluate
from jax_gemm.lowering.native import Native
from jax_gemm.lowering.product import dense_native
from jax_gemm.lowering.ragged import ragged_native
from jax_gemm.lowering.routes import Decision, Route, is_dry_run
from jax_gemm.lowering.site import Site
from jax_gemm.lowering.trial import DeclinedError
from jax_gemm.model.epilogue import Epilogue
from jax_gemm.routing.choice import choose
from jax_gemm.routing.request import Request


class Factors(NamedTuple):
    """Describes the product before an epilogue. A ragged one has no `dimension_numbers`."""

    request: Request
    precision: Any
    shape: tuple[int, ...]
    dtype: np.dtype
    dimension_numbers: Any = None
    result_axes: tuple[int, ...] = ()
    sharding: Any = None  # of the result, if the types split any of the arrays
    passes: int = 1  # as a `Region` has them


def decide_fused(site: Site, *values: Any, factors: Factors, epilogue: Epilogue) -> Route:
    """Routes a product with its epilogue, or raises `DeclinedError` if no kernel takes both."""
    is_ragged = not factors.dimension_numbers
    own = 2 + is_ragged  # the number of the product's own operands, which come first
    avals = (*site.avals_in[:2], jax.core.ShapedArray(factors.shape, factors.dtype))
    arithmetic, device = native.native_terms(site, avals, factors.precision, factors.request)
    if isinstance(device, str) or kind_rank(arithmetic.result) != kind_rank(factors.dtype):
        raise DeclinedError

    def as_native(b: Any) -> Native:
        if is_ragged:
            return ragged_native(avals, (values[0], b), arithmetic)
        return dense_native(avals, (values[0], b), factors._asdict(), arithmetic)

    product, *gates = map(as_native, [values[1], *values[own : own + epilogue.is_gated]])
    views = [*product.views, *(gate.views[1] for gate in gates)]
    stored = native.stored_operands(product, arithmetic)
    for gate in gates:  # it is read as b is
        b, second = stored.pop(1, None), native.stored_operands(gate, arithmetic).get(1)
        if b and second and b.narrow == second.narrow:
            stored |= {1: b, own: second}
    region = native.region_of(product, stored, site, avals, factors.precision, factors.request)
    unfused = region.problem
    if device.is_gpu:  # after `host`, XLA runs the epilogue
        region = region._replace(problem=unfused.with_epilogue(epilogue), passes=factors.passes)
    choice = choose(region, device, factors.request, unfused)
    is_fused = choice.problem is not None and choice.problem.epilogue == region.problem.epilogue
    if not is_fused or any(view[1:] != views[1][1:] for view in views[2:]):
        raise DeclinedError

    def run(*given: jax.Array) -> Sequence[jax.Array]:
        arrays, gate = product.arrays(*given[:own]), given[own : own + len(gates)]
        broadcasts = given[own + len(gates) :]
        results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in site.avals_out]
        if is_dry_run():
            return [jnp.zeros(x.shape, x.dtype) for x in results]
        if device.is_gpu:
            arrays = arrays._replace(gate=next(iter(gate), None), broadcasts=broadcasts)
            if not (epilogue.reducers and choice.plan):
                return native.call(choice, arithmetic, arrays, results)
            types = reducers.state_types(epilogue, choice.plan.slots, results[0].shape[-1])
            states = native.call(choice, arithmetic, arrays, types)
            return [*map(reducers.joined, epilogue.reducers, states)]
        sums = [jax.ShapeDtypeStruct(factors.shape, jnp.dtype(arithmetic.result))]
        each = (arrays._replace(b=b) for b in (arrays.b, *gate))
        products = [native.call(choice, arithmetic, x, sums)[0] for x in each]
        return evaluate(epilogue, products, broadcasts)

    route = Route.of(run, site, values, Decision(native.describe(*avals), choice, epilogue))
    route = route.on_sources(dict(zip((0, 1, own), views, strict=False)))
    return native.on_chosen_codes(route, choice, stored)
