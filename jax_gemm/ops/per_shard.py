"""Runs a product on each device's own shards, where an Explicit mesh says what those are."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

MeshAxes = tuple[str, ...]


def _mesh_axes(aval: Any) -> list[MeshAxes]:
    entries = aval.sharding.spec.partitions
    return [x if isinstance(x, tuple) else (x,) if x else () for x in entries]


def _spec(entries: Sequence[MeshAxes]) -> jax.P:
    return jax.P(*(entry or None for entry in entries))


def per_shard(
    multiply: Callable[..., jax.Array], avals: Sequence[Any], params: Any, whole_sums: bool
) -> Callable[..., jax.Array]:
    """`multiply` of two sharded operands. With `whole_sums`, no sum is shared among devices."""
    *operands, out = map(_mesh_axes, avals)
    summed, batch = params["dimension_numbers"]
    # Where each axis of the result, in dot_general's order, is in the operands.
    sources = [list(enumerate(pair)) for pair in zip(*batch, strict=True)]
    for side, entries in enumerate(operands):
        taken = (*summed[side], *batch[side])
        sources += [[(side, axis)] for axis in range(len(entries)) if axis not in taken]

    wanted: list[list[MeshAxes]] = [[() for _ in entries] for entries in operands]
    used = {name for entry in out for name in entry}
    shared: list[str] = []
    for left, right in zip(*summed, strict=True):
        own, other = operands[0][left], operands[1][right]
        # If only one is split, the other is sliced to match, unless the result needs those axes.
        is_sliced = not (own and other) and used.isdisjoint(own or other)
        entry = own or other
        if (own == other or is_sliced) and not whole_sums and set(shared).isdisjoint(entry):
            wanted[0][left] = wanted[1][right] = entry
            shared += entry

    local = []
    for entry, natural in zip(out, params["result_axes"], strict=True):
        held = max((operands[side][axis] for side, axis in sources[natural]), key=len)
        entry = entry if set(shared).isdisjoint(entry) else ()
        if not entry and (used | {*shared}).isdisjoint(held):
            entry = held
            used.update(held)
        local.append(entry)
        for side, axis in sources[natural]:
            wanted[side][axis] = entry

    def shard(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        result = multiply(lhs, rhs)
        if shared and result.dtype == bool:
            return lax.pmax(result, tuple(shared))
        return lax.psum(result, tuple(shared)) if shared else result

    mesh = next(x.sharding.mesh for x in avals if not x.sharding.mesh.empty)
    specs = tuple(map(_spec, wanted))

    def whole(*arrays: jax.Array) -> jax.Array:
        with jax.sharding.use_abstract_mesh(mesh):
            mapped = jax.shard_map(
                shard,
                in_specs=specs,
                out_specs=_spec(local),
                axis_names=set(mesh.explicit_axes),
                check_vma=False,
            )
            return jax.sharding.reshard(
                mapped(*map(jax.sharding.reshard, arrays, specs)), _spec(out)
            )

    return whole
