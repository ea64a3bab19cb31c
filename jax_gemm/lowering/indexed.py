"""Lowers a batch of products whose matrices are chosen by indices on the device."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_gemm.lowering import route
from jax_gemm.lowering.arithmetic import choose_arithmetic, convert
from jax_gemm.lowering.product import with_arithmetic
from jax_gemm.lowering.views import view_of
from jax_gemm.planner import Choice, Request
from jax_gemm.problem import UNIT_AXIS, Axis, Indexing, Problem
from jax_gemm.runtime.custom_call import run_plan


def position_read(index: jax.Array) -> jax.Array:
    """An index that was out of range is held as the complement of the nearest one in range."""
    return jnp.where(index < 0, ~index, index)


def lower_indexed(
    ctx: Any,
    operands: Sequence[Any],
    request: Request,
    meaning: Callable[..., jax.Array],
    indexed: str,
    precision: Any,
) -> Any:
    """The operands are a, b, and the indices of each of a, b and c that `indexed` names."""
    lhs, rhs, some_indices, *_ = ctx.avals_in
    (out,) = ctx.avals_out
    (pairs,) = some_indices.shape

    def as_native() -> route.Native | str:
        arithmetic = choose_arithmetic(lhs.dtype, rhs.dtype, out.dtype, precision)
        if isinstance(arithmetic, str):
            return arithmetic
        views = [view_of(operands[0], lhs.shape, ()), view_of(operands[1], rhs.shape, ())]
        (a_matrix, a_row, a_k), (b_matrix, b_k, b_column) = (view.strides for view in views)
        count, rows, columns = out.shape
        m, n, k = (
            axis if axis.size > 1 else UNIT_AXIS
            for axis in (
                Axis(rows, a_row, 0, columns),
                Axis(columns, 0, b_column, 1),
                Axis(lhs.shape[2], a_k, b_k, 0),
            )
        )
        batch = (
            Axis(lhs.shape[0], a_matrix, 0, 0),
            Axis(rhs.shape[0], 0, b_matrix, 0),
            Axis(count, 0, 0, rows * columns),
        )
        problem = Problem(batch, m, n, (k,), arithmetic.operands, arithmetic.result)
        problem = with_arithmetic(
            problem, ctx, views, precision, indexing=Indexing(pairs, "c" in indexed)
        )

        def run(choice: Choice, a: jax.Array, b: jax.Array, *indices: jax.Array) -> jax.Array:
            assert choice.plan is not None
            given = dict(zip(indexed, indices, strict=True))
            inputs = [*map(arithmetic.to_operand, (a, b)), *_index_operands(given, pairs, count)]
            result = jax.ShapeDtypeStruct(out.shape, jnp.dtype(arithmetic.result))
            return convert(run_plan(choice.name, choice.plan, inputs, result), out.dtype)

        return route.Native(problem, views, run)

    return route.lower(ctx, operands, request, meaning, as_native)


def _index_operands(given: dict[str, jax.Array], pairs: int, count: int) -> list[jax.Array]:
    reads = [
        position_read(given[name]) if name in given else lax.iota("int32", pairs) for name in "ab"
    ]
    if "c" not in given:
        return reads
    # Sorted, the pairs of each matrix are a run that one block sums, in order and without atomics.
    # Those to drop are negative, and so come before the first run.
    targets, *reads = lax.sort((given["c"], *reads), num_keys=1, is_stable=True)
    starts = jnp.searchsorted(targets, lax.iota("int32", count + 1), method="scan_unrolled")
    return [*reads, starts.astype("int32")]
