"""A product with an epilogue. It is bound only while a shortcut is lowered, so it has no rules."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core

from jax_gemm import _compat
from jax_gemm.lowering import reducers, trial
from jax_gemm.lowering.fused import Factors, decide_fused
from jax_gemm.lowering.host_epilogue import evaluate
from jax_gemm.lowering.mesh.broadcasts import broadcast_from, shape_of
from jax_gemm.lowering.mesh.route import can_shard, on_shards
from jax_gemm.lowering.mesh.shardwise import Shard, Shardwise, dot_labels
from jax_gemm.lowering.routes import Route
from jax_gemm.lowering.site import Site
from jax_gemm.model.epilogue import Epilogue
from jax_gemm.ops.bilinear import ProductOptions
from jax_gemm.ops.product_primitive import shard_product
from jax_gemm.ops.ragged_primitive import ragged_p, ragged_shardwise, shard_starts

_fused_p = core.Primitive("jax_gemm_fused")
_fused_p.multiple_results = True


def fused_product(factors: Factors, epilogue: Epilogue, arrays: Sequence[Any]) -> list[jax.Array]:
    """`arrays` are a, b, any groups' starts, any second b, the operands, and any permutation."""
    return _fused_p.bind(*arrays, factors=factors, epilogue=epilogue)


def _abstract_eval(
    a: Any, *_: Any, factors: Factors, epilogue: Epilogue, neighbours: Any = None
) -> list[Any]:
    if epilogue.reducers:
        types = reducers.result_types(epilogue, math.prod(factors.shape) // epilogue.row_length)
        return [_compat.unsplit_like(a, x.shape, x.dtype) for x in types]
    avals = (
        _compat.unsplit_like(a, factors.shape, jax.numpy.dtype(x)) for x in epilogue.result_dtypes
    )
    return [x.update(sharding=factors.sharding or x.sharding) for x in avals]


def _decide(site: Site, *values: Any, factors: Factors, epilogue: Epilogue) -> Route:
    if not can_shard(site, factors.request):
        return decide_fused(site, *values, factors=factors, epilogue=epilogue)
    if factors.pairing or factors.permutes:  # a shard may hold only a part of either
        raise trial.DeclinedError
    own = len(values) - len(epilogue.operands)
    shapes = [shape_of(x, factors.shape) for x in epilogue.operands]
    if shapes != [x.shape for x in site.avals_in[own:]]:
        return Route.of(functools.partial(_with_operands_reshaped, factors, epilogue), site, values)

    ways = tuple(functools.partial(x, factors, epilogue) for x in (_fused_shard, _unfused_shard))
    if factors.dimension_numbers:
        *labels, results = dot_labels(
            site.avals_in[0].ndim, site.avals_in[1].ndim, factors._asdict()
        )
        product = Shardwise(tuple(labels), results, ways, factors.request, None)
    else:
        product = ragged_shardwise(_options(factors), sums_groups=False)
    broadcasts = (
        tuple(label if size > 1 else None for label, size in zip(product.results, x, strict=True))
        for x in shapes
    )
    operands = (*product.operands, *product.operands[1:2] * epilogue.is_gated, *broadcasts)
    fused = product._replace(operands=operands, ways=ways, params=(factors, epilogue))
    return on_shards(
        site,
        values,
        fused._replace(
            after_sums=len(epilogue.operands), may_be_narrow=(0, 1, *[own - 1] * epilogue.is_gated)
        ),
    )


def _options(factors: Factors) -> ProductOptions:
    return ProductOptions(factors.dtype, factors.precision, factors.request)


def _with_operands_reshaped(factors: Factors, epilogue: Epilogue, *arrays: Any) -> Any:
    """Gives the epilogue's operands the result's axes, so that they can be split as it is."""

    def reshaped(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        if factors.sharding is None:
            return array.reshape(shape)
        entries = zip(factors.sharding.spec, shape, strict=True)
        spec = jax.P(*(entry if size > 1 else None for entry, size in entries))
        return lax.reshape(array, shape, out_sharding=factors.sharding.update(spec=spec))

    own = len(arrays) - len(epilogue.operands)
    shapes = (shape_of(x, factors.shape) for x in epilogue.operands)
    return fused_product(factors, epilogue, [*arrays[:own], *map(reshaped, arrays[own:], shapes)])


def _of_shard(factors: Factors, epilogue: Epilogue, shard: Shard, arrays: Sequence[Any]) -> Any:
    """The epilogue and the arrays, for one shard."""
    given = zip(epilogue.operands, arrays[len(arrays) - len(epilogue.operands) :], strict=True)
    operands = tuple(broadcast_from(x.dtype, array.shape, shard.shape) for x, array in given)
    epilogue = epilogue._replace(operands=operands)
    if not factors.dimension_numbers:
        a, b, starts, *others = arrays
        arrays = [a, b, shard_starts(shard, starts, len(a), len(b)), *others]
    return epilogue._replace(in_place=epilogue.in_place and epilogue.addend is not None), arrays


def _fused_shard(factors: Factors, epilogue: Epilogue, shard: Shard, *arrays: Any) -> Any:
    if shard.adder:  # the epilogue must wait for the other devices' parts of each sum
        raise trial.DeclinedError
    local = factors._replace(shape=shard.shape, sharding=None)
    return fused_product(local, *_of_shard(factors, epilogue, shard, arrays))


def _unfused_shard(factors: Factors, epilogue: Epilogue, shard: Shard, *given: Any) -> Any:
    epilogue, (a, b, *others) = _of_shard(factors, epilogue, shard, given)
    starts = None if factors.dimension_numbers else others.pop(0)

    def multiply(a: jax.Array, b: jax.Array) -> jax.Array:
        if starts is not None:
            return ragged_p.bind(a, b, starts, product=_options(factors))
        names = ("dimension_numbers", "result_axes", "precision", "request")
        return shard_product(factors.dtype, a, b, **{x: getattr(factors, x) for x in names})

    products = [shard.total(multiply(a, x)) for x in (b, *others[: epilogue.is_gated])]
    return evaluate(epilogue, products, others[epilogue.is_gated :])


_fused_p.def_abstract_eval(_abstract_eval)
trial.register(_fused_p, _decide)
