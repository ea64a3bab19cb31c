"""Brings a problem into a layout that an implementation can take, copying as little as it can."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence

from jax_gemm.model.integers import round_up
from jax_gemm.model.plan import Repack
from jax_gemm.model.problem import BUFFERS, Axis, Buffer, Problem, merge_axes, total_size, walk

_ALIGNMENT_BYTES = 16
_CACHE_LINE_BYTES = 128

MatrixPitch = Callable[[Problem, Buffer, int], int]


def stage(
    problem: Problem,
    is_usable: Callable[[Problem, Buffer], bool],
    must_be_k_major: Callable[[Problem, Buffer], bool | None] = lambda *_: None,
    max_batch_axes: float = math.inf,
    matrix_pitch: MatrixPitch = lambda *matrix: matrix[-1],
) -> tuple[Problem, dict[int, Repack]]:
    """The problem with one K axis and a row-major result, and the copies that make it so.

    A buffer that is not usable as it lies gets contiguous lines, aligned ones if it is an operand.
    `must_be_k_major` says which way those must run, or None for either. `matrix_pitch` gives the
    room for each copied matrix, from the elements of its lines.
    """
    problem = _oriented(problem)
    repacks: dict[int, Repack] = {}

    # Axes that the same operands share go side by side, where repacking all three merges them.
    too_many = len(problem.batch) > max_batch_axes
    if too_many:
        batch = sorted(problem.batch, key=lambda axis: (axis.a > 0, axis.b > 0))
        problem = dataclasses.replace(problem, batch=tuple(batch))
    larger = max(BUFFERS[:2], key=problem.buffer_bytes)
    k = sorted(problem.k, key=lambda axis: -axis.stride(larger))
    problem = dataclasses.replace(problem, k=tuple(k))

    for buffer in BUFFERS:
        one_k = (problem.k[-1]._replace(size=problem.k_size),)
        usable = len(walk(problem.k, buffer)) <= 1 and is_usable(
            dataclasses.replace(problem, k=one_k), buffer
        )
        if too_many or not usable:
            k_major = must_be_k_major(problem, buffer)
            problem, repacks[problem.position(buffer)] = _repack(
                problem, buffer, k_major, matrix_pitch
            )

    (merged_k,) = merge_axes(problem.k) or problem.k
    batch_axes = (
        problem.batch if problem.indexing or problem.grouping else tuple(merge_axes(problem.batch))
    )
    return dataclasses.replace(problem, batch=batch_axes, k=(merged_k,)), repacks


@functools.lru_cache(maxsize=16)
def with_one_summed_axis(problem: Problem) -> tuple[Problem, dict[int, Repack]]:
    """`stage`, for kernels that take any strides."""
    return stage(problem, lambda *_: True)


def epilogue_refusal(staged: Problem, repacks: Mapping[int, Repack]) -> str | None:
    if staged.epilogue and staged.position("c") in repacks:
        return "its result would be copied after the epilogue"
    return None


def _oriented(problem: Problem) -> Problem:
    """A lone narrow operand is b, even if the result must then be transposed."""
    if not problem.widens_codes:
        return problem.with_row_major_result()
    return problem if problem.b.narrow else problem.transposed()


def ragged_orientation(problem: Problem, buffer: Buffer) -> bool | None:
    """Whether ragged groups need an operand to be K-major (True) or not (False), if they do.

    A copy must start on a chunk but a group starts anywhere, so a ragged axis runs across lines.
    """
    if problem.sums_groups:
        return False
    return True if problem.groups_rows and buffer == "a" else None


def lies_k_major(problem: Problem, buffer: Buffer) -> bool:
    """Whether an operand is contiguous along K. If K is 1, it is unless its other axis is."""
    k, outer = problem.k[-1], problem.outer(buffer)
    return k.stride(buffer) == 1 or (k.size == 1 and outer.stride(buffer) != 1)


def matrix_axes(problem: Problem, buffer: Buffer, k_major: bool) -> tuple[Axis, Axis]:
    """The axis along a matrix's lines, and the one across them. K is one axis."""
    if buffer == "c":
        return problem.n, problem.m
    (k,), outer = problem.k, problem.outer(buffer)
    return (k, outer) if k_major else (outer, k)


def leading_dimension(problem: Problem, buffer: Buffer, k_major: bool = False) -> int | None:
    """The distance between a matrix's lines, if they are contiguous that way. K is one axis."""
    along, across = matrix_axes(problem, buffer, k_major)
    if along.size > 1 and along.stride(buffer) != 1:
        return None
    return across.stride(buffer) if across.size > 1 else along.size


def line_pitch(length: int, size: float) -> int:
    """The pitch for copied lines. Long ones are padded to whole cache lines, which load faster."""
    alignment = _CACHE_LINE_BYTES if length * size >= 8 * _CACHE_LINE_BYTES else _ALIGNMENT_BYTES
    return round_up(length, int(alignment / size))


def _lines(
    problem: Problem, buffer: Buffer, k_major: bool | None
) -> tuple[Sequence[Axis], Sequence[Axis], int]:
    """For a repacked matrix: the axes that count its lines, those along a line, and the pitch."""
    if buffer == "c":
        return [problem.m], [problem.n], problem.n.size
    outer = [problem.outer(buffer)]
    k_innermost = min(axis.stride(buffer) for axis in problem.k) < outer[0].stride(buffer)
    options = [(outer, problem.k), (problem.k, outer)]
    if k_major is not None:
        options = [options[not k_major]]
    elif not k_innermost:
        options.reverse()
    size = problem.stored_bits(buffer) / 8
    pitched = [(lines, line, line_pitch(total_size(line), size)) for lines, line in options]
    # Keep the orientation, unless padding its lines would more than double them.
    return min(pitched, key=lambda option: max(2, option[2] / total_size(option[1])))


def _repack(
    problem: Problem, buffer: Buffer, k_major: bool | None, matrix_pitch: MatrixPitch
) -> tuple[Problem, Repack]:
    lines, line, pitch = _lines(problem, buffer, k_major)
    batch, outside, inside = (
        [axis for axis in axes if axis.stride(buffer)] for axes in (problem.batch, lines, line)
    )
    elements = total_size(outside) * pitch
    room = matrix_pitch(problem, buffer, elements)

    strides = {}
    for group, step in ((inside, 1), (outside, pitch), (batch, room)):
        for index, axis in enumerate(group):
            strides[axis] = step * math.prod(later.size for later in group[index + 1 :])

    def moved(axis: Axis) -> Axis:
        return axis._replace(**{buffer: strides.get(axis, 0)})

    stored = sorted(strides, key=lambda axis: -axis.stride(buffer))
    repack = Repack(
        shape=tuple(axis.size for axis in stored),
        permutation=tuple(stored.index(axis) for axis in (*batch, *outside, *inside)),
        line_length=total_size(line),
        line_pitch=pitch,
        matrix_length=elements,
        matrix_pitch=room,
    )
    return dataclasses.replace(
        problem,
        batch=tuple(map(moved, problem.batch)),
        m=moved(problem.m),
        n=moved(problem.n),
        k=tuple(map(moved, problem.k)),
    ), repack
