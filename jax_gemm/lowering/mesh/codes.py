"""Gives each shard the codes and factors of a quantised operand, in place of the widened array."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jax_gemm import _compat
from jax_gemm.lowering.loop_fusion import stored
from jax_gemm.lowering.mesh.shardwise import Shard, Shardwise, Way
from jax_gemm.lowering.narrow import parts_behind
from jax_gemm.lowering.routes import Route
from jax_gemm.lowering.site import Site
from jax_gemm.lowering.widened import dequantized, mark_widened, over_blocks
from jax_gemm.model.division import Labels


class Sharded(NamedTuple):
    """An operation whose operands may be sharded."""

    site: Site
    operands: Sequence[Any]
    shardwise: Shardwise
    given: Sequence[Any]  # the operands' types. A factor's blocks may be larger than in `site`

    def on_given(self, route: Route) -> Route:
        """`route`, which takes the types in `site`, for those that are given."""

        def function(*arrays: jax.Array) -> Any:
            return route.function(*map(over_blocks, arrays, (x.shape for x in route.avals)))

        return route._replace(function=function, avals=self.given)


def with_codes(whole: Sharded) -> Sharded | None:
    """None if no operand is widened from codes, in blocks that the devices can divide."""
    changed = functools.reduce(_with_codes_at, whole.shardwise.may_be_narrow, whole)
    return None if changed is whole else changed


def _with_codes_at(whole: Sharded, place: int) -> Sharded:
    site, operands, shardwise, given = whole
    wide, labels = site.avals_in[place], shardwise.operands[place]
    parts, avals = parts_behind(operands[place])
    if not parts or avals[0].shape != wide.shape or avals[0].dtype == wide.dtype:
        return whole
    devices = max(site.open_devices, wide.sharding.mesh.size)
    shapes = [_divisible(x.shape, wide.shape, devices) for x in avals[1:]]
    if any(size % count for x in shapes for size, count in zip(wide.shape, x, strict=True)):
        return whole
    at = len(operands) - (shardwise.after_sums or 0)

    def placed(each: Sequence[Any], codes: Any, *factors: Any) -> tuple[Any, ...]:
        return *each[:place], codes, *each[place + 1 : at], *factors, *each[at:]

    def rebuilt(way: Way, shard: Shard, *arrays: jax.Array) -> Sequence[jax.Array]:
        own = arrays[place], *arrays[at : at + len(shapes)]
        others = [*arrays[:at], *arrays[at + len(shapes) :]]
        others[place] = mark_widened(dequantized(wide.dtype, *own), *own)
        return way(shard, *others)

    types = [
        _typed(x.update(shape=y), wide) for x, y in zip(avals, (wide.shape, *shapes), strict=True)
    ]
    around = site.neighbours._replace(origins=placed(site.neighbours.origins, *map(stored, types)))
    return Sharded(
        site._replace(avals_in=placed(site.avals_in, *types), neighbours=around),
        placed(operands, *parts),
        shardwise._replace(
            operands=placed(shardwise.operands, *(_labels(x, labels) for x in types)),
            ways=tuple(functools.partial(rebuilt, way) for way in shardwise.ways),
            params=(shardwise.params, "codes", place, wide.dtype),
        ),
        placed(given, *(_typed(x, wide) for x in avals)),
    )


def _labels(part: Any, of_whole: Labels) -> Labels:
    return tuple(x if count > 1 else None for x, count in zip(of_whole, part.shape, strict=True))


def _typed(part: Any, whole: Any) -> Any:
    """The type of the codes or a factor, split as the widened array is wherever it can be."""

    def fitting(entry: Any, count: int) -> Any:
        names = entry if isinstance(entry, tuple) else filter(None, [entry])
        return None if count % math.prod(whole.sharding.mesh.shape[x] for x in names) else entry

    sharding = whole.sharding.update(
        spec=jax.P(*map(fitting, _compat.partitions(whole), part.shape))
    )
    return whole.update(shape=part.shape, dtype=part.dtype, sharding=sharding, weak_type=False)


def _divisible(counts: Sequence[int], shape: Sequence[int], devices: int) -> tuple[int, ...]:
    """Counts of smaller blocks, if need be, so that however an axis is split no block is."""
    pairs = zip(counts, shape, strict=True)
    return tuple(x if x in (1, size) else math.lcm(x, devices) for x, size in pairs)
