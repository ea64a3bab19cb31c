"""Reduces the axes of a `ragged_dot_general` to the matrices of the ragged primitive, and vmap."""

import functools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jax_gemm.lowering.indexed_rows import permuted
from jax_gemm.ops.axes import Axes, Roles, merged, sizes_of
from jax_gemm.ops.bilinear import ProductOptions
from jax_gemm.ops.group_sizes import group_starts
from jax_gemm.ops.ragged_primitive import ragged_product, sorted_rows


class RaggedAxes(NamedTuple):
    lhs: Roles
    rhs: Roles
    ragged: int  # of lhs, and not a batch axis
    groups: Axes  # of rhs: one, or none if the ragged axis is summed

    @classmethod
    def of(cls, numbers: lax.RaggedDotDimensionNumbers, lhs_rank: int, rhs_rank: int) -> Self:
        dense, groups = numbers.dot_dimension_numbers, tuple(numbers.rhs_group_dimensions)
        (ragged,) = numbers.lhs_ragged_dimensions
        return cls(
            Roles.of(dense, 0, lhs_rank), Roles.of(dense, 1, rhs_rank, groups), ragged, groups
        )

    def multiply(
        self, product: ProductOptions, lhs: Any, rhs: Any, sizes: Any, offset: Any
    ) -> jax.Array:
        """The ragged product, for any arrangement of axes.

        Among the axes with the ragged axis's role, those before it act as a batch, with group sizes
        of their own. Those after it make each of its indices stand for several rows.
        """
        lhs, rhs = jnp.asarray(lhs), jnp.asarray(rhs)
        left, right = self.lhs, self.rhs
        role, others = (left.kept, left.summed) if self.groups else (left.summed, left.kept)
        place = role.index(self.ragged)
        batch, before = sizes_of(lhs, left.batch), sizes_of(lhs, role[:place])
        groups = rhs.shape[self.groups[0]] if self.groups else sizes.shape[-1]

        find = functools.partial(
            group_starts, offset=offset, groups=groups, rows=lhs.shape[self.ragged]
        )
        starts = jnp.vectorize(find, signature="(g)->(s)")(sizes)
        starts = jnp.broadcast_to(starts, (*batch, *before, groups + 1))
        starts *= jnp.asarray(math.prod(sizes_of(lhs, role[place + 1 :])), "int32")
        starts = starts.reshape(math.prod(batch), math.prod(before), groups + 1)
        a = merged(lhs, left.batch, role[:place], role[place:], others)
        kept = (*sizes_of(lhs, left.kept), *sizes_of(rhs, right.kept))

        if self.groups:
            b = merged(rhs, right.batch, self.groups, right.summed, right.kept)

            def share_stack(rows: jax.Array, stack: jax.Array, own: jax.Array) -> jax.Array:
                return _each(lambda x, cuts: ragged_product(product, x, stack, cuts), rows, own)

            return _each(share_stack, a, b, starts).reshape(*batch, *kept)
        b = merged(rhs, right.batch, right.summed[:place], right.summed[place:], right.kept)
        sums = _each(functools.partial(_sum_groups, product), a, b, starts)
        return jnp.moveaxis(sums, 0, 1).reshape(groups, *batch, *kept)


def _sum_groups(
    product: ProductOptions, a: jax.Array, b: jax.Array, starts: jax.Array
) -> jax.Array:
    """The sum over each group's rows, which also runs over the first axis of a and b."""
    if a.shape[0] == 1:
        return ragged_product(product, a[0], b[0], starts[0])
    order, joined = sorted_rows(starts, a.shape[1], shares_stack=True)
    a, b = (permuted(lax.collapse(x, 0, 2), order) for x in (a, b))
    return ragged_product(product, a, b, joined)


def _each(function: Any, *arrays: jax.Array) -> jax.Array:
    """Like `vmap`, but calls `function` directly on a batch of one, whose rows vmap would copy."""
    if arrays[0].shape[0] == 1:
        return function(*(x[0] for x in arrays))[None]
    return jax.vmap(function)(*arrays)
