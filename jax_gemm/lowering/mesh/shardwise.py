"""How an operation falls into parts that devices can compute alone."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax

from jax_gemm import _compat
from jax_gemm._compat.partitioner import largest_sizes
from jax_gemm.lowering.site import Site
from jax_gemm.lowering.views import View, row_major_strides
from jax_gemm.model.division import Labels
from jax_gemm.routing.request import Request


class Shard(NamedTuple):
    """What one device knows of its part."""

    shape: tuple[int, ...]  # of its results
    parts: Mapping[str | None, int]  # into how many each label is split, for those that are
    firsts: Mapping[str, jax.Array]  # where its part starts, along each counted label
    adder: Callable[[jax.Array], jax.Array] | None  # None if its sums are whole

    def total(self, partial_sums: jax.Array) -> jax.Array:
        return self.adder(partial_sums) if self.adder else partial_sums


Way = Callable[..., Sequence[jax.Array]]  # takes a Shard, and its part of each operand


class Shardwise(NamedTuple):
    """Labels are as in an einsum: one that the results lack is summed over."""

    operands: tuple[Labels, ...]
    results: Labels  # all have these
    ways: tuple[Way, ...]  # the first that is not declined or refused runs
    request: Request
    params: object  # its repr holds all else that the ways depend on
    is_like_a_dot: bool = True  # XLA would shard it as a dot of the first two operands
    counted: tuple[str, ...] = ()  # the labels for `Shard.firsts`
    likely: Labels = ()  # the labels that are likeliest to be split, if not the results' in order
    # If steps follow the sums, how many of the last operands only those steps use.
    after_sums: int | None = None
    may_be_narrow: tuple[int, ...] = ()  # the operands that a kernel might read as codes

    def sizes(self, site: Site) -> dict[str | None, int]:
        pairs = zip((*self.operands, self.results), (*site.avals_in, *site.avals_out), strict=False)
        return largest_sizes(pairs)

    def counters(self, site: Site) -> list[jax.Array]:
        """Each is split as its label is, so its first element says where a shard starts."""
        return [lax.iota("int32", self.sizes(site).get(label, 1)) for label in self.counted]

    def of_source(self, place: int, aval: Any, view: View) -> tuple["Shardwise", Any]:
        """With the source of a view in place of that operand, and the source's type.

        A kernel can then read a transposed operand where it lies, as it does on one device.
        """
        strides = zip(row_major_strides(view.source_shape), view.source_shape, strict=True)
        axis_of = {x: axis for axis, x in enumerate(view.strides) if aval.shape[axis] > 1}
        axes = [axis_of[stride] if size > 1 else None for stride, size in strides]
        long = [axis for axis in axes if axis is not None]

        def viewed(way: Way, shard: Shard, *arrays: jax.Array) -> Sequence[jax.Array]:
            x = lax.squeeze(arrays[place], [at for at, axis in enumerate(axes) if axis is None])
            x = lax.transpose(x, [long.index(axis) for axis in sorted(long)])
            x = lax.expand_dims(x, [axis for axis in range(aval.ndim) if axis not in long])
            x = x.astype(aval.dtype).conj() if view.conjugated else x.astype(aval.dtype)
            return way(shard, *arrays[:place], x, *arrays[place + 1 :])

        def moved(entries: Sequence[Any]) -> tuple[Any, ...]:
            return tuple(None if axis is None else entries[axis] for axis in axes)

        operands = list(self.operands)
        operands[place] = moved(operands[place])
        sharding = aval.sharding.update(spec=jax.P(*moved(_compat.partitions(aval))))
        return self._replace(
            operands=tuple(operands),
            ways=tuple(functools.partial(viewed, way) for way in self.ways),
            params=(self.params, place, view[1:]),
        ), aval.update(shape=view.source_shape, dtype=view.source_dtype(aval), sharding=sharding)


def dot_labels(lhs_rank: int, rhs_rank: int, params: Mapping[str, Any]) -> list[Labels]:
    """Those of a, b and the result. `params` has dimension_numbers and result_axes."""
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = params["dimension_numbers"]
    shared = dict(zip((*rhs_summed, *rhs_batch), (*lhs_summed, *lhs_batch), strict=True))
    a = [f"a{axis}" for axis in range(lhs_rank)]
    b = [a[shared[axis]] if axis in shared else f"b{axis}" for axis in range(rhs_rank)]
    natural = [*(a[axis] for axis in lhs_batch), *(x for x in a + b if (x in a) != (x in b))]
    return [tuple(a), tuple(b), tuple(natural[axis] for axis in params["result_axes"])]
