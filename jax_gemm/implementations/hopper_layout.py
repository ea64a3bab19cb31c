"""Brings a problem into a layout that tensor maps can describe, copying as little as it can."""

import dataclasses
import math
from collections.abc import Sequence

from jax_gemm.plan import Repack, TensorMap
from jax_gemm.problem import BUFFERS, Axis, Buffer, Problem, merge_axes, round_up, total_size, walk

MAX_BATCH_AXES = 3
_ALIGNMENT_BYTES = 16
_SWIZZLE_BYTES = 128


def matrix_axes(problem: Problem, buffer: Buffer) -> tuple[Axis, Axis]:
    """A buffer's contiguous axis and its other one. K must be a single axis."""
    if buffer == "c":
        return problem.n, problem.m
    (k,) = problem.k
    outer = problem.m if buffer == "a" else problem.n
    return (k, outer) if is_k_major(problem, buffer) else (outer, k)


def is_k_major(problem: Problem, buffer: Buffer) -> bool:
    outer = problem.m if buffer == "a" else problem.n
    innermost_k = problem.k[-1]
    return innermost_k.stride(buffer) == 1 or (innermost_k.size == 1 and outer.stride(buffer) != 1)


def is_mappable(problem: Problem, buffer: Buffer) -> bool:
    if buffer != "c":
        k = walk(problem.k, buffer)
        if len(k) > 1:
            return False
        problem = dataclasses.replace(problem, k=(problem.k[-1]._replace(size=problem.k_size),))
    contiguous, other = matrix_axes(problem, buffer)
    strides = [axis.stride(buffer) for axis in (other, *problem.batch) if axis.size > 1]
    return (contiguous.size == 1 or contiguous.stride(buffer) == 1) and all(
        stride * problem.element_bytes(buffer) % _ALIGNMENT_BYTES == 0 for stride in strides
    )


def tensor_map(problem: Problem, buffer: Buffer, box_lines: int) -> TensorMap:
    """A map whose boxes are `box_lines` lines of one swizzle each."""
    size = problem.element_bytes(buffer)
    contiguous, other = matrix_axes(problem, buffer)
    present = [(axis.size, axis.stride(buffer)) for axis in (other, *reversed(problem.batch))]
    # An axis that the buffer lacks is only ever read at index 0, but needs a legal stride.
    absent = (1, _ALIGNMENT_BYTES // size)
    outer = [pair if pair[0] > 1 and pair[1] else absent for pair in present]
    outer += [absent] * (MAX_BATCH_AXES - len(problem.batch))
    sizes, strides = zip((contiguous.size, 1), *outer, strict=True)
    box = (_SWIZZLE_BYTES // size, box_lines, *[1] * MAX_BATCH_AXES)
    return TensorMap(problem.position(buffer), size, _SWIZZLE_BYTES, sizes, strides, box)


def stage(problem: Problem) -> tuple[Problem, dict[int, Repack]]:
    """The problem as the kernel will see it, and the copies that make it so.

    It has one K axis, few enough batch axes, mappable operands and a result with contiguous rows.
    """
    problem = problem.with_row_major_result()
    repacks: dict[int, Repack] = {}

    # Axes that the same operands share go side by side, where repacking all three merges them.
    too_many = len(problem.batch) > MAX_BATCH_AXES
    if too_many:
        batch = sorted(problem.batch, key=lambda axis: (axis.a > 0, axis.b > 0))
        problem = dataclasses.replace(problem, batch=tuple(batch))
    larger = max(BUFFERS[:2], key=problem.buffer_bytes)
    k = sorted(problem.k, key=lambda axis: -axis.stride(larger))
    problem = dataclasses.replace(problem, k=tuple(k))

    for buffer in BUFFERS:
        usable = problem.n.c <= 1 if buffer == "c" else is_mappable(problem, buffer)
        if too_many or not usable:
            problem, repacks[problem.position(buffer)] = _repack(problem, buffer)

    (merged_k,) = merge_axes(problem.k) or problem.k
    batch_axes = tuple(merge_axes(problem.batch))
    return dataclasses.replace(problem, batch=batch_axes, k=(merged_k,)), repacks


def _line_pitch(length: int, size: int) -> int:
    """Lines that start on a cache line load faster, which is worth a little padding."""
    alignment = _SWIZZLE_BYTES if length * size >= 8 * _SWIZZLE_BYTES else _ALIGNMENT_BYTES
    return round_up(length, alignment // size)


def _lines(problem: Problem, buffer: Buffer) -> tuple[Sequence[Axis], Sequence[Axis], int]:
    """For a repacked matrix: the axes that count its lines, those along a line, and the pitch."""
    if buffer == "c":
        return [problem.m], [problem.n], problem.n.size
    outer = [problem.m if buffer == "a" else problem.n]
    k_innermost = min(axis.stride(buffer) for axis in problem.k) < outer[0].stride(buffer)
    options = [(outer, problem.k), (problem.k, outer)][:: 1 if k_innermost else -1]
    size = problem.element_bytes(buffer)
    pitched = [(lines, line, _line_pitch(total_size(line), size)) for lines, line in options]
    # Keep the orientation, unless padding its lines would more than double them.
    return min(pitched, key=lambda option: max(2, option[2] / total_size(option[1])))


def _repack(problem: Problem, buffer: Buffer) -> tuple[Problem, Repack]:
    lines, line, pitch = _lines(problem, buffer)
    outside = [axis for axis in (*problem.batch, *lines) if axis.stride(buffer)]
    inside = [axis for axis in line if axis.stride(buffer)]

    strides = {}
    for group, step in ((inside, 1), (outside, pitch)):
        for index, axis in enumerate(group):
            strides[axis] = step * math.prod(later.size for later in group[index + 1 :])

    def moved(axis: Axis) -> Axis:
        return axis._replace(**{buffer: strides.get(axis, 0)})

    stored = sorted(strides, key=lambda axis: -axis.stride(buffer))
    repack = Repack(
        shape=tuple(axis.size for axis in stored),
        permutation=tuple(stored.index(axis) for axis in (*outside, *inside)),
        line_length=total_size(line),
        line_pitch=pitch,
    )
    return dataclasses.replace(
        problem,
        batch=tuple(map(moved, problem.batch)),
        m=moved(problem.m),
        n=moved(problem.n),
        k=tuple(map(moved, problem.k)),
    ), repack
