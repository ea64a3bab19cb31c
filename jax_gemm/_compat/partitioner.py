"""An operation that XLA's partitioner hands back to us, once it has settled the shardings.

JAX's `custom_partitioning` would do, but it needs the program's devices and one mesh for them all,
and it puts an address in the module, which defeats the persistent cache.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import sharding_impls, xla_bridge
from jax._src.interpreters import mlir as private_mlir
from jax._src.lib import xla_client
from jax.extend import core
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo

from jax_gemm.model.division import Labels
from jax_gemm.model.mesh_axes import Axes, axes_of, other_axes, parts

TARGET = "JaxGemmOnShards"

Split = Sequence[Axes]  # for each axis of an array


class Answer(NamedTuple):
    devices: int
    splits: Sequence[Split]  # of the operands, and then of the results
    lower: Callable[[Callable[[Any], Any]], Any]  # gives the module, given a lowering of jaxprs


Partition = Callable[[Sequence[Split]], Answer]  # is given the splits as the program has them

_waiting: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()

_partitioned_p = core.Primitive("partitioned_by_jax_gemm")
_partitioned_p.multiple_results = True
_partitioned_p.def_abstract_eval(lambda *_, avals, **__: avals)


def is_available() -> bool:
    return bool(getattr(jax.config, "jax_use_shardy_partitioner", True))


def partitioned(
    operands: Sequence[Any],
    avals: Sequence[Any],
    labels: Sequence[Labels],
    key: str,
    how: Partition,
) -> list[jax.Array]:
    """`key` is all that JAX's persistent cache sees of `how`, so it must tell every two apart."""
    params = {"avals": tuple(avals), "labels": tuple(labels), "key": key, "how": how}
    return list(_partitioned_p.bind(*operands, **params))


def _lower(ctx: Any, *operands: Any, avals: Any, labels: Any, key: str, how: Partition) -> Any:
    context = ctx.module_context
    callback = functools.partial(_partition, how, context.platforms, context.backend)
    context.add_keepalive(_waiting.setdefault(key.encode(), callback))
    call = stablehlo.CustomCallOp(
        [_tensor_type(x) for x in avals],
        list(operands),
        call_target_name=TARGET,
        api_version=private_mlir.i32_attr(2),
        backend_config=ir.StringAttr.get(key),
    )
    call.attributes["sdy.sharding_rule"] = _rule(labels, [*ctx.avals_in, *avals], len(operands))
    return [
        private_mlir.lower_with_sharding_in_types(ctx, x, aval)
        for x, aval in zip(call.results, avals, strict=True)
    ]


def _tensor_type(aval: Any) -> Any:
    return ir.RankedTensorType.get(aval.shape, private_mlir.dtype_to_ir_type(aval.dtype))


def largest_sizes(arrays: Iterable[tuple[Sequence[Any], Any]]) -> dict[Any, int]:
    """By label, from (labels, type) pairs. An array of scales has one element for many."""
    sizes: dict[Any, int] = {}
    for labels, aval in arrays:
        sizes |= {x: max(size, sizes.get(x, 0)) for x, size in zip(labels, aval.shape, strict=True)}
    return sizes


def _rule(labels: Sequence[Labels], avals: Sequence[Any], operands: int) -> Any:
    """Has Shardy spread shardings through the operation, as it does through a dot."""
    named = [[x or (at, axis) for axis, x in enumerate(own)] for at, own in enumerate(labels)]
    # It breaks ties by this order, which is a dot's: the result's axes, and then the summed ones.
    arrays = [*zip(named, avals, strict=True)]
    arrays = arrays[operands:] + arrays[:operands]
    sizes = largest_sizes(arrays)
    numbers = {name: at for at, name in enumerate(sizes)}
    mappings = [
        sdy.TensorMappingAttr.get([sdy.DimMappingAttr.get([numbers[x]]) for x in own])
        for own in named
    ]
    kept = {x for own in named[operands:] for x in own}
    return sdy.OpShardingRuleAttr.get(
        factor_sizes=list(sizes.values()),
        operand_mappings=mappings[:operands],
        result_mappings=mappings[operands:],
        reduction_factors=[numbers[x] for x in sizes if isinstance(x, str) and x not in kept],
        need_replication_factors=[numbers[x] for x in sizes if not isinstance(x, str)],
        is_custom=True,
    )


def _split(sharding: Any, shape: Any) -> Split:
    rank = len(shape.dimensions())
    if not sharding.is_tiled():
        return [()] * rank
    tiles = np.argsort(sharding.tile_assignment_devices())
    return list(map(axes_of, np.unravel_index(tiles, sharding.tile_assignment_dimensions())[:rank]))


def _sharding(split: Split, devices: int) -> Any:
    if not (used := [x for axes in split for x in axes]):
        return xla_client.HloSharding.replicate()
    copies = other_axes(used, devices)
    mesh = sorted([*used, *copies], reverse=True)
    return xla_client.HloSharding.iota_tile(
        [*map(parts, split), *[parts(copies)] * bool(copies)],
        [x.size for x in mesh],
        [mesh.index(x) for x in (*used, *copies)],
        [xla_client.OpSharding.Type.REPLICATED] * bool(copies),
    )


def _partition(how: Partition, platforms: Any, backend: Any, *asked: Any) -> tuple[Any, Any, Any]:
    shapes, shardings, result, result_sharding = asked
    results = result.tuple_shapes() if result.is_tuple() else [result]
    of_results = result_sharding.tuple_elements() if result.is_tuple() else [result_sharding]
    answer = how(list(map(_split, [*shardings, *of_results], [*shapes, *results])))
    lower = functools.partial(
        private_mlir.build_mlir_module_helper,
        name="shard",
        platforms=platforms,
        backend=backend,
        axis_context=sharding_impls.ShardingContext(1),
    )
    wanted = [_sharding(x, answer.devices) for x in answer.splits]
    packed = wanted[-1]
    if result.is_tuple():
        packed = xla_client.HloSharding.tuple_sharding(result, wanted[len(shapes) :])
    return private_mlir.module_to_bytecode(answer.lower(lower)), wanted[: len(shapes)], packed


_summed_p, _moved_p = core.Primitive("summed_over_devices"), core.Primitive("moved_among_devices")


def _type_after(x: Any, *, groups: Any, split: int | None, joined: int | None = None) -> Any:
    count = len(groups[0])
    sizes = enumerate(x.shape)
    return x.update(
        shape=tuple(n * count ** (at == joined) // count ** (at == split) for at, n in sizes)
    )


_summed_p.def_abstract_eval(_type_after)
_moved_p.def_abstract_eval(_type_after)


def summed_over(groups: np.ndarray, array: jax.Array, split: int | None) -> jax.Array:
    """An all-reduce, or with `split` a reduce-scatter, within each row of devices' numbers."""
    return _summed_p.bind(array, groups=tuple(map(tuple, groups.tolist())), split=split)


def moved_among(groups: np.ndarray, array: jax.Array, joined: int, split: int | None) -> jax.Array:
    """An all-gather along the axis `joined`, or with `split` an all-to-all."""
    rows = tuple(map(tuple, groups.tolist()))
    return _moved_p.bind(array, groups=rows, joined=joined, split=split)


def _among(groups: Any) -> dict[str, Any]:
    numbers: Any = np.array(groups, np.int64)
    return {
        "replica_groups": ir.DenseIntElementsAttr.get(numbers),
        "channel_handle": stablehlo.ChannelHandle.get(1, private_mlir.DEVICE_TO_DEVICE_TYPE),
    }


def _lower_move(ctx: Any, value: Any, *, groups: Any, joined: int, split: int | None) -> Any:
    if split is not None:
        return stablehlo.AllToAllOp(
            [value], split, joined, len(groups[0]), **_among(groups)
        ).results
    types, options = list(map(_tensor_type, ctx.avals_out)), _among(groups)
    return stablehlo.AllGatherOp(
        types, [value], joined, **options, use_global_device_ids=True
    ).results


def _lower_sum(ctx: Any, value: Any, *, groups: Any, split: int | None) -> Any:
    result, options = (
        _tensor_type(ctx.avals_out[0]),
        {**_among(groups), "use_global_device_ids": True},
    )
    reduction: Any = (
        stablehlo.AllReduceOp([result], [value], **options)
        if split is None
        else stablehlo.ReduceScatterOp(result, value, split, **options)
    )
    (aval,) = ctx.avals_in
    scalar = _tensor_type(aval.update(shape=()))
    with ir.InsertionPoint(body := reduction.regions[0].blocks.append(scalar, scalar)):
        add = stablehlo.or_ if aval.dtype == bool else stablehlo.add
        stablehlo.return_([add(*body.arguments)])
    return reduction.results


private_mlir.register_lowering(_partitioned_p, _lower, cacheable=False)
private_mlir.register_lowering(_summed_p, _lower_sum)
private_mlir.register_lowering(_moved_p, _lower_move)

_register = functools.partial(
    xla_client.register_custom_call_partitioner,
    name=TARGET,
    partition=lambda *asked: _waiting[asked[-1]](*asked[:-1]),
    # Shardy has the rule, and so asks neither of these.
    prop_user_sharding=lambda sharding, *_: sharding,
    infer_sharding_from_operands=lambda *_: None,
)
_register()
xla_bridge.register_plugin_callbacks(_register)
