"""Marks an array as rows of another, so that a ragged product can read those where they lie.

The primitive gives its first operand back, and XLA drops that if nothing reads it. It is bound only
while a shortcut is lowered, so it has no rules.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import mlir

from jax_gemm import _compat
from jax_gemm.lowering.arithmetic import Arithmetic, sum_type
from jax_gemm.lowering.indexed_rows import rows_at
from jax_gemm.lowering.views import View, aval_behind, marked_parts, row_major_strides
from jax_gemm.model.problem import BUFFERS, Buffer, Gather, Problem
from jax_gemm.model.signature import Signature

# Moving a factor past a sum must not overflow, so both ends must have float32's range.
SCALED_TYPES = {"bfloat16", "float32"}
_NAME = "gathered.by_jax_gemm"
_gathered_p = core.Primitive(_NAME)


class Rows(NamedTuple):
    """Takes the place of a gathered operand's array."""

    source: jax.Array
    chosen: jax.Array  # the index: int32, and in range
    scales: jax.Array | None = None  # float32, one for each entry of the index

    def stored(self) -> jax.Array:
        return _scaled(rows_at(self.source, self.chosen), self.scales)


def mark_gathered(array: jax.Array, rows: Rows) -> jax.Array:
    """`array`, which the caller vouches to be `rows.stored()`, perhaps rounded otherwise."""
    return _gathered_p.bind(array, *(x for x in rows if x is not None))


def _scaled(rows: jax.Array, scales: jax.Array | None) -> jax.Array:
    if scales is None:
        return rows
    wide = sum_type(rows.dtype)
    return lax.mul(rows.astype(wide), scales.astype(wide)[:, None]).astype(rows.dtype)


class Marked(NamedTuple):
    """What a marked operand is gathered from."""

    gather: Gather
    parts: Sequence[Any]  # as `Rows` has them: MLIR values, or `Unemitted` ones
    avals: Sequence[Any]


def marked_operand(
    problem: Problem, views: Sequence[View], arithmetic: Arithmetic
) -> Marked | None:
    """The ragged operand that is marked, or the wider if both are."""
    rounded_to = getattr(arithmetic.rounded_to, "name", problem.dtype)
    sides = BUFFERS[: 1 + problem.sums_groups]
    are_plain = [_lies_as_its_source(view) for view in views[: len(sides)]]
    can_scale = all(are_plain) and {problem.dtype, rounded_to} <= SCALED_TYPES
    found: list[Marked] = []
    for buffer, view, is_plain in zip(sides, views, are_plain, strict=False):
        if is_plain and (parts := marked_parts(view.source, _NAME)):
            is_scaled, avals = len(parts) > 2, list(map(aval_behind, parts))
            if all(avals) and (can_scale or not is_scaled):
                found.append(Marked(Gather(buffer, is_scaled, avals[0].shape[0]), parts, avals))
    return max(found, key=lambda x: x.avals[0].shape[1], default=None)


def _lies_as_its_source(view: View) -> bool:
    strides = zip(view.source_shape, row_major_strides(view.source_shape), strict=True)
    is_matrix = view.strides == tuple(stride * (size > 1) for size, stride in strides)
    return is_matrix and not (view.conjugated or view.real)


def with_rows_unpacked(
    arrays: Signature[Any], problem: Problem, is_on_host: bool
) -> Signature[jax.Array]:
    """The buffers of a call, one of whose operands is given as `Rows`."""
    assert problem.gather is not None
    own = problem.gather.buffer
    rows: Rows = getattr(arrays, own)
    if is_on_host:  # XLA gathers for it
        return arrays._replace(**{own: rows.stored()})  # type: ignore[arg-type]
    taken: dict[str, Any] = {own: rows.source, f"{own}_indices": rows.chosen}
    if problem.scales_rows:
        taken["a_factors"] = (rows.scales,)
    elif rows.scales is not None:  # a term of a sum may have its factor on either side
        other: Buffer = "b" if own == "a" else "a"
        taken[other] = _scaled(getattr(arrays, other).astype(problem.dtype), rows.scales)
    return arrays._replace(**taken)


_gathered_p.def_abstract_eval(lambda array, *_: array)
mlir.register_lowering(
    _gathered_p, lambda ctx, *x: [_compat.first_through_call(ctx, _NAME, x)], cacheable=False
)
