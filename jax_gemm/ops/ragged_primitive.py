"""The primitive of ragged products. Group g is the rows from `starts[g]` up to `starts[g + 1]`.

With a stack b, each group's rows of the result are `a[rows] @ b[g]`, and any other rows are zero.
With a matrix b, matrix g of the result is `a[rows].T @ b[rows]`. The transposes of each form are
again of these forms. The starts are int32, never fall, and lie between 0 and the number of rows.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad

from jax_gemm import _compat
from jax_gemm.lowering.arithmetic import convert
from jax_gemm.lowering.indexed_rows import permuted, unpermuted
from jax_gemm.lowering.mesh.route import can_shard, on_shards_or_else
from jax_gemm.lowering.mesh.shardwise import Shard, Shardwise
from jax_gemm.lowering.ragged import decide_ragged
from jax_gemm.lowering.routes import Route
from jax_gemm.lowering.site import Site
from jax_gemm.model.problem import MAX_RAGGED_ROWS
from jax_gemm.ops.bilinear import ProductOptions, define_jvp, require_xla
from jax_gemm.ops.ragged_portable import portable_product
from jax_gemm.ops.rules import define_rules, mapped_at

ragged_p = core.Primitive("jax_gemm_ragged_dot")


def ragged_product(product: ProductOptions, a: Any, b: Any, starts: jax.Array) -> jax.Array:
    check_rows(a.shape[0])
    return ragged_p.bind(*_compat.vary_together(a, b, starts), product=product)


def check_rows(rows: Any) -> None:
    if isinstance(rows, int) and rows >= MAX_RAGGED_ROWS:
        raise ValueError(
            f"ragged_dot: lhs has {rows} rows, with any batch, but must have fewer than "
            f"{MAX_RAGGED_ROWS}."
        )


def _abstract_eval(a: Any, b: Any, starts: Any, *, product: ProductOptions) -> Any:
    leading = a.shape[:1] if b.ndim == 3 else (starts.shape[0] - 1, a.shape[1])
    return _compat.unsplit_like(a, (*leading, b.shape[-1]), product.dtype)


def shard_starts(shard: Shard, starts: jax.Array, rows: int, groups: int) -> jax.Array:
    """The starts of a shard's own groups, among its own rows."""
    if "groups" in shard.parts:
        starts = lax.dynamic_slice_in_dim(starts, shard.firsts["groups"], groups + 1)
    return jnp.clip(starts - shard.firsts["rows"], 0, rows) if "rows" in shard.parts else starts


def ragged_shardwise(product: ProductOptions, sums_groups: bool) -> Shardwise:
    """Devices that hold other groups' matrices give zeros for a row, so groups split as sums do."""

    def multiply(shard: Shard, a: jax.Array, b: jax.Array, starts: jax.Array) -> list[jax.Array]:
        own = shard_starts(shard, starts, len(a), shard.shape[0] if sums_groups else len(b))
        return [shard.total(ragged_p.bind(a, b, own, product=product))]

    rows, stack = ("rows", "n"), ("groups", "k", "n")
    b, results = (rows, stack) if sums_groups else (stack, rows)
    operands, counted = (("rows", "k"), b, (None,)), ("rows", "groups")
    return Shardwise(
        operands,
        results,
        (multiply,),
        product.request,
        product,
        False,
        counted,
        may_be_narrow=() if sums_groups else (0, 1),
    )


def _decide(site: Site, *operands: Any, product: ProductOptions) -> Route:
    meaning = functools.partial(portable_product, product=product)
    if can_shard(site, product.request):
        shardwise = ragged_shardwise(product, sums_groups=site.avals_in[1].ndim == 2)
        return on_shards_or_else(site, operands, shardwise, meaning)
    return decide_ragged(site, operands, product.request, meaning, product.precision)


def _on_xla(a: Any, b: Any, starts: Any, *, product: ProductOptions) -> jax.Array:
    require_xla("ragged_dot", product.request)
    return portable_product(a, b, starts, product)


def _batch(
    axis_data: Any, operands: Sequence[Any], axes: Sequence[int | None], *, product: ProductOptions
) -> tuple[jax.Array, int]:
    mapped = [mapped_at(x, axis, 0) for x, axis in zip(operands, axes, strict=True)]
    shares_stack = axes[1] is None and mapped[1].ndim == 4
    joined = functools.partial(_joined, product, axis_data.size, shares_stack)
    if _compat.any_split(operands):
        split = next(x for x, axis in zip(mapped, axes, strict=True) if axis is not None)
        spec = jax.P(jax.typeof(split).sharding.spec[0])
        joined = jax.sharding.auto_axes(joined, out_sharding=spec)
    return joined(*mapped), 0


def sorted_rows(starts: jax.Array, rows: int, shares_stack: bool) -> tuple[jax.Array, jax.Array]:
    """The order that sorts the rows of a whole batch by their matrix, and the starts after that."""
    size, groups = starts.shape[0], starts.shape[1] - 1
    check_rows(size * rows)
    locate = functools.partial(jnp.searchsorted, v=lax.iota("int32", rows), side="right")
    group = jax.vmap(locate)(starts) - 1
    counts, matrix = jnp.diff(starts), group
    if shares_stack:
        counts = counts.sum(0, dtype="int32")
    else:
        matrix += lax.broadcasted_iota("int32", (size, 1), 0) * groups
    keys = jnp.where((group >= 0) & (group < groups), matrix, counts.size).ravel()
    _, order = lax.sort(_compat.vary_together(keys, lax.iota("int32", size * rows)), num_keys=1)
    return order, jnp.cumulative_sum(counts.ravel(), dtype="int32", include_initial=True)


def _joined(
    product: ProductOptions, size: int, shares_stack: bool, a: Any, b: Any, starts: Any
) -> Any:
    """A batch as one product. Each operand has a first axis of `size`, or of 1 if it is shared."""
    rows, groups = a.shape[1], starts.shape[1] - 1
    order, starts = sorted_rows(jnp.broadcast_to(starts, (size, groups + 1)), rows, shares_stack)

    def end_to_end(array: jax.Array, copies: int = size) -> jax.Array:
        return lax.collapse(jnp.broadcast_to(array, (copies, *array.shape[1:])), 0, 2)

    a = permuted(end_to_end(a), order)
    if b.ndim == 3:
        sums = ragged_product(product, a, permuted(end_to_end(b), order), starts)
        return sums.reshape(size, groups, *sums.shape[1:])
    result = ragged_product(product, a, end_to_end(b, 1 if shares_stack else size), starts)
    return unpermuted(result, order).reshape(size, rows, result.shape[1])


def _transpose(
    cotangent: Any, a: Any, b: Any, starts: Any, *, product: ProductOptions
) -> list[Any]:
    results: list[Any] = [None] * 3
    if isinstance(cotangent, ad.Zero):
        return results
    position = 0 if ad.is_undefined_primal(a) else 1
    wanted, known = (a, b)[position].aval, (b, a)[position]
    product = product.derived()
    if known.dtype == wanted.dtype == jnp.bfloat16 and product.precision is None:
        # The gradient is only bfloat16 anyway, and float32 operands would need a copy of the stack.
        cotangent = convert(cotangent, wanted.dtype)
        product = product._replace(dtype=wanted.dtype)
    if position == 1:
        factors = (a, cotangent)
    else:
        factors = (cotangent, b.mT) if b.ndim == 3 else (b, cotangent.mT)
    results[position] = convert(ragged_product(product, *factors, starts), wanted.dtype)
    return results


define_rules(
    ragged_p,
    abstract_eval=_abstract_eval,
    batch=_batch,
    transpose=_transpose,
    decide=_decide,
    on_xla=_on_xla,
)
define_jvp(ragged_p)
