"""Lowers a dense or ragged product together with its epilogue."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_gemm.families import FAMILIES
from jax_gemm.lowering import native, reducers
from jax_gemm.lowering.arithmetic import kind_rank
from jax_gemm.lowering.host_epilogue import evaluate
from jax_gemm.lowering.indexed_rows import unpermuted
from jax_gemm.lowering.native import Native
from jax_gemm.lowering.product import dense_native
from jax_gemm.lowering.ragged import ragged_native
from jax_gemm.lowering.routes import Decision, Route, is_dry_run
from jax_gemm.lowering.site import Site
from jax_gemm.lowering.trial import DeclinedError
from jax_gemm.model.epilogue import Epilogue
from jax_gemm.model.problem import Pairing
from jax_gemm.model.region import Fate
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
    pairing: Pairing | None = None  # b holds the second b too, and `shape` is that of one product
    permutes: bool = False  # a last operand says where each row of a ragged result is stored


def decide_fused(site: Site, *values: Any, factors: Factors, epilogue: Epilogue) -> Route:
    """Routes a product with its epilogue, or raises `DeclinedError` if no kernel takes both."""
    is_ragged = not factors.dimension_numbers
    own = 2 + is_ragged  # the number of the product's own operands, which come first
    avals = (*site.avals_in[:2], jax.core.ShapedArray(factors.shape, factors.dtype))
    arithmetic, device = native.native_terms(site, avals, factors.precision, factors.request)
    if isinstance(device, str) or kind_rank(arithmetic.result) != kind_rank(factors.dtype):
        raise DeclinedError
    # XLA's loops read rows through an index for nothing, unless they must be stored in that order.
    is_free = factors.request.name not in FAMILIES and max(site.neighbours.fates) < Fate.STORED
    if factors.permutes and is_free:
        raise DeclinedError
    whole = avals  # of the product by all of b
    if factors.pairing:
        whole = (*avals[:2], avals[2].update(shape=(factors.shape[0], 2 * factors.shape[1])))
    avals = avals if device.is_gpu else whole  # `host` makes the two as one product

    def as_native(b: Any, avals: Sequence[Any] = avals) -> Native:
        if is_ragged:
            return ragged_native(avals, (values[0], b), arithmetic)
        return dense_native(avals, (values[0], b), factors._asdict(), arithmetic)

    has_gate = epilogue.is_gated and not factors.pairing
    product, *gates = map(as_native, [values[1], *values[own : own + has_gate]])
    views = [*product.views, *(gate.views[1] for gate in gates)]
    stored = native.stored_operands(as_native(values[1], whole), arithmetic)
    for gate in gates:  # it is read as b is
        b, second = stored.pop(1, None), native.stored_operands(gate, arithmetic).get(1)
        if b and second and b.narrow == second.narrow:
            stored |= {1: b, own: second}
    region = native.region_of(product, stored, site, avals, factors.precision, factors.request)
    unfused = region.problem
    if device.is_gpu:  # after `host`, XLA runs the epilogue
        fused = unfused.with_epilogue(epilogue)
        if is_ragged:
            fused = fused.with_grouping(pairing=factors.pairing, permutes=factors.permutes)
        region = region._replace(problem=fused, passes=factors.passes)
    choice = choose(region, device, factors.request, unfused)
    is_fused = choice.problem is not None and choice.problem.epilogue == region.problem.epilogue
    if not is_fused or any(view[1:] != views[1][1:] for view in views[2:]):
        raise DeclinedError
    misses_codes = 1 in stored and choice.problem and not choice.problem.b.narrow
    if factors.pairing and misses_codes and factors.request.name in FAMILIES:
        raise DeclinedError  # no costs were compared, and the whole product may yet read them

    def run(*given: jax.Array) -> Sequence[jax.Array]:
        arrays, gate = product.arrays(*given[:own]), given[own : own + len(gates)]
        broadcasts = given[own + len(gates) : len(given) - factors.permutes]
        places = given[-1] if factors.permutes else None
        results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in site.avals_out]
        if is_dry_run():
            return [jnp.zeros(x.shape, x.dtype) for x in results]
        if device.is_gpu:
            second = next(iter(gate), None)
            arrays = arrays._replace(gate=second, b_indices=places, broadcasts=broadcasts)
            if not (epilogue.reducers and choice.plan):
                return native.call(choice, arithmetic, arrays, results)
            types = reducers.state_types(epilogue, choice.plan.slots, results[0].shape[-1])
            states = native.call(choice, arithmetic, arrays, types)
            return [*map(reducers.joined, epilogue.reducers, states)]
        sums = [jax.ShapeDtypeStruct(avals[2].shape, jnp.dtype(arithmetic.result))]
        each = (arrays._replace(b=b) for b in (arrays.b, *gate))
        products = [native.call(choice, arithmetic, x, sums)[0] for x in each]
        if factors.pairing:
            products = paired(products[0], factors.pairing)
        computed = evaluate(epilogue, products, broadcasts)
        return computed if places is None else [unpermuted(x, places) for x in computed]

    route = Route.of(run, site, values, Decision(native.describe(*avals), choice, epilogue))
    route = route.on_sources(dict(zip((0, 1, own), views, strict=False)))
    return native.on_chosen_parts(route, choice, product, stored)


def paired(array: jax.Array, pairing: Pairing) -> list[jax.Array]:
    """The two arrays that share its last axis."""
    return jnp.split(array, 2, -1) if pairing == "halves" else [array[..., x::2] for x in (0, 1)]
