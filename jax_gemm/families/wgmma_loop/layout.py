"""Describes a problem's buffers as tensor maps."""

import dataclasses
import functools
from collections.abc import Sequence

from jax_gemm.families.parts import staging
from jax_gemm.families.parts.tile_grid import MAX_BATCH_AXES
from jax_gemm.model.plan import Repack, TensorMap
from jax_gemm.model.problem import Axis, Buffer, Problem

BOX_SIDE = 64
SWIZZLE_BYTES = 128
_ALIGNMENT_BYTES = 16


def matrix_axes(problem: Problem, buffer: Buffer) -> tuple[Axis, Axis]:
    """A buffer's contiguous axis and its other one. K must be a single axis."""
    return staging.matrix_axes(problem, buffer, is_k_major(problem, buffer))


def is_k_major(problem: Problem, buffer: Buffer) -> bool:
    return _needs_k_major(problem, buffer) or staging.lies_k_major(problem, buffer)


def _needs_k_major(problem: Problem, buffer: Buffer) -> bool:
    """wgmma transposes only square boxes of 16-bit floats. Widened codes may lie either way."""
    return buffer == "a" if problem.widens_codes else problem.element_bytes("a") != 2


def is_mappable(problem: Problem, buffer: Buffer) -> bool:
    contiguous, other = matrix_axes(problem, buffer)
    strides = [axis.stride(buffer) for axis in (other, *problem.batch) if axis.size > 1]
    return (contiguous.size == 1 or contiguous.stride(buffer) == 1) and all(
        stride * problem.stored_bits(buffer) % (8 * _ALIGNMENT_BYTES) == 0 for stride in strides
    )


def lines(problem: Problem, buffer: Buffer) -> tuple[int, list[tuple[int, int]]]:
    """The length of a buffer's lines, and the size and stride of each further axis, in order."""
    contiguous, other = matrix_axes(problem, buffer)
    return contiguous.size, [(x.size, x.stride(buffer)) for x in (other, *reversed(problem.batch))]


def tensor_map(problem: Problem, buffer: Buffer, box_lines: int) -> TensorMap:
    """A tensor map whose boxes are `box_lines` lines, each as long as the 128-byte swizzle."""
    size, position = problem.element_bytes(buffer), problem.position(buffer)
    plain = plain_map(position, size, *lines(problem, buffer), (SWIZZLE_BYTES // size, box_lines))
    rounds = buffer != "c" and size == 4  # wgmma would truncate float32 to TF32
    return plain._replace(swizzle_bytes=SWIZZLE_BYTES, rounds_to_tf32=rounds)


def plain_map(
    position: int, size: int, length: int, outer: Sequence[tuple[int, int]], box: tuple[int, int]
) -> TensorMap:
    """With no swizzle. `outer` has the size and stride of each further axis, innermost first."""
    # An axis that the buffer lacks is only ever read at index 0, but needs a legal stride.
    absent = (1, _ALIGNMENT_BYTES // size)
    axes = [pair if pair[0] > 1 and pair[1] else absent for pair in outer]
    axes += [absent] * (1 + MAX_BATCH_AXES - len(outer))
    sizes, strides = zip((length, 1), *axes, strict=True)
    return TensorMap(position, size, 0, sizes, strides, (*box, *[1] * MAX_BATCH_AXES))


def window_map(problem: Problem, buffer: Buffer, height: int) -> TensorMap:
    """A map of any `height` neighbouring lines, the first of which is its batch coordinate."""
    whole = tensor_map(problem, buffer, height)
    (length, count, _, *others), (one, pitch, _, *unused) = whole.sizes, whole.strides
    sizes = (length, height, count - height + 1, *others)
    return whole._replace(sizes=sizes, strides=(one, pitch, pitch, *unused))


def each_result(problem: Problem) -> list[Problem]:
    return [dataclasses.replace(problem, out_dtype=dtype) for dtype in problem.result_dtypes]


def has_aligned_result(problem: Problem) -> bool:
    if problem.reduces:
        return True
    problem = min(each_result(problem), key=lambda each: each.element_bytes("c"))
    whole_chunks = problem.n.size * problem.element_bytes("c") % _ALIGNMENT_BYTES == 0
    return whole_chunks if problem.groups_rows else is_mappable(problem, "c")


def _must_be_k_major(problem: Problem, buffer: Buffer) -> bool | None:
    """As `staging.stage` asks."""
    return _needs_k_major(problem, buffer) or staging.ragged_orientation(problem, buffer)


def _is_usable(problem: Problem, buffer: Buffer) -> bool:
    if buffer == "c":
        return problem.n.c <= 1
    lies_right = _must_be_k_major(problem, buffer) in (None, is_k_major(problem, buffer))
    return lies_right and is_mappable(problem, buffer)


@functools.lru_cache(maxsize=16)
def stage(problem: Problem) -> tuple[Problem, dict[int, Repack]]:
    """The problem and its copies, for few batch axes, mappable operands and contiguous c rows."""
    return staging.stage(problem, _is_usable, _must_be_k_major, MAX_BATCH_AXES)
