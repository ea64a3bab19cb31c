"""The tile of a skinny product, and the boxes that it touches in the three buffers.

Problems here have their few rows on a's side. A role is the rows, the columns or the depth.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from jax_gemm.device import Device
from jax_gemm.elements import CHUNK_BYTES, HALF_FLOATS
from jax_gemm.implementations.source import Fields
from jax_gemm.problem import (
    UNIT_AXIS,
    Axis,
    Buffer,
    Problem,
    ceil_div,
    power_of_two_at_least,
    power_of_two_at_most,
    round_up,
    total_size,
)

THREADS = 128
TENSOR_SIDE = 16
STAGE_BYTES = 24 * 1024
_NO_LIMIT = -1
_BOX_ALIGNMENT_BYTES = 128
_SUM_BYTES_A_THREAD = 256
_LINE_BYTES = 256  # shorter runs of b waste the memory's time

ROLES_OF: dict[Buffer, tuple[int, int]] = {"a": (0, 2), "b": (1, 2), "c": (0, 1)}


def rows_of(problem: Problem) -> list[Axis]:
    return [axis for axis in problem.axes if axis.c and axis.a and not axis.b]


def columns_of(problem: Problem) -> list[Axis]:
    return [axis for axis in problem.axes if axis.c and axis.b and not axis.a]


def with_few_rows(problem: Problem) -> Problem:
    """This product or its transpose."""
    more_rows = total_size(rows_of(problem)) > total_size(columns_of(problem))
    return problem.transposed() if more_rows else problem


def sum_bytes(problem: Problem) -> int:
    return max(4, problem.element_bytes("c"))


def takes_tensor_cores(problem: Problem) -> bool:
    """For 16-bit floats that need them, if their contiguous axes fill much of a tile."""
    if problem.dtype not in HALF_FLOATS or problem.real_products <= 2.2 * problem.bytes:
        return False
    longest = (max(axes, default=UNIT_AXIS).size for axes in (rows_of(problem), problem.k))
    sides = [axis for axis in problem.axes if 1 in (axis.a, axis.b)]
    in_a_role = all(not (axis.a and axis.b and axis.c) for axis in sides)
    return in_a_role and min(*longest, *(axis.size for axis in sides)) > 6


class Span(NamedTuple):
    """The part of an axis in one tile."""

    axis: Axis
    extent: int

    @property
    def tiles(self) -> Axis:
        strides = (self.extent * stride for stride in self.axis[1:])
        return Axis(ceil_div(self.axis.size, self.extent), *strides)

    @property
    def overhangs(self) -> bool:
        return self.axis.size % self.extent > 0


class Role(NamedTuple):
    spans: tuple[Span, ...]  # innermost first. All but the last are whole
    outer: tuple[Axis, ...]  # the axes that are in no tile

    @classmethod
    def of(cls, axes: Sequence[Axis], buffer: Buffer, target: int, multiple: int) -> Self:
        """The axes that are innermost in `buffer`, up to about `target` indices.

        A size that must be a `multiple` of more than 1 comes from a single axis.
        """
        left = sorted(axes or [UNIT_AXIS], key=lambda axis: axis.stride(buffer))
        if multiple > 1:
            axis = min(left, key=lambda axis: (1 not in axis[1:3], -axis.size))
            extent = round_up(min(axis.size, target), multiple)
            return cls((Span(axis, extent),), tuple(x for x in left if x is not axis))
        spans: list[Span] = []
        while left and (target > 1 or not spans):
            axis = left.pop(0)
            if axis.size > target:
                spans.append(Span(axis, power_of_two_at_most(target)))
                break
            spans.append(Span(axis, axis.size))
            target //= axis.size
        return cls(tuple(spans), tuple(left))

    @property
    def size(self) -> int:
        return math.prod(span.extent for span in self.spans)

    @property
    def tile_count(self) -> int:
        return self.spans[-1].tiles.size * total_size(self.outer)


@dataclasses.dataclass(frozen=True)
class Tile:
    problem: Problem
    roles: tuple[Role, Role, Role]
    tensor_cores: bool

    @property
    def outer(self) -> list[Axis]:
        """The result's axes that are in no tile, outermost first."""
        batch = [axis for axis in self.problem.batch if bool(axis.a) == bool(axis.b)]
        axes = [*batch, *self.roles[0].outer, *self.roles[1].outer]
        return sorted(axes, key=lambda axis: -axis.c) or [UNIT_AXIS]

    @property
    def count(self) -> int:
        return total_size([*self.outer, *(role.spans[-1].tiles for role in self.roles[:2])])

    @property
    def steps(self) -> int:
        return self.roles[2].tile_count


def tile_of(problem: Problem, device: Device, stage_bytes: int = STAGE_BYTES) -> Tile:
    tensor_cores = takes_tensor_cores(problem)
    a_bytes, b_bytes = problem.element_bytes("a"), problem.element_bytes("b")
    most_sums = THREADS * _SUM_BYTES_A_THREAD // sum_bytes(problem)
    columns = columns_of(problem)
    # On the tensor cores the four warps share out the columns, or if there are few, the depth.
    unit, for_all_warps = (TENSOR_SIDE, 4 * TENSOR_SIDE) if tensor_cores else (1, 1)
    few = total_size(columns) < for_all_warps
    n_unit, k_unit = (unit, for_all_warps) if few else (for_all_warps, unit)
    m = Role.of(rows_of(problem), "a", 64 if tensor_cores else 32, unit)
    widest = power_of_two_at_most(most_sums // m.size)

    # Every tile reads a again, so b's part must be the larger by far.
    k_major = min(axis.b for axis in problem.k) == 1
    least, ratio = (32, 2) if k_major else (_LINE_BYTES // b_bytes, 4)
    width = max(least, power_of_two_at_least(ratio * m.size))
    n = Role.of(columns, "b", min(width, widest), n_unit)
    depth = power_of_two_at_most(stage_bytes // (m.size * a_bytes + n.size * b_bytes))
    k = Role.of(problem.k, "b", depth, k_unit)
    if k.tile_count == 1:  # a short sum leaves room for more columns, if they fill the GPU
        room = stage_bytes // max(k.size * b_bytes, m.size * problem.element_bytes("c"))
        spread = problem.outputs // m.size
        wider = power_of_two_at_most(min(room, spread // (2 * device.multiprocessors)))
        n = Role.of(columns, "b", min(max(width, wider), widest), n_unit)
    return Tile(problem, (m, n, k), tensor_cores)


class _CopiedAxis(NamedTuple):
    """As in ffi/kernels/skinny/box.cuh, and then its stride in the buffer."""

    extent: int
    step: int
    limit: int
    unit: int
    stride: int


@dataclasses.dataclass(frozen=True)
class Box:
    """What a tile touches of one buffer. In shared memory, `padded` axes are followed by a gap."""

    tile: Tile
    buffer: Buffer
    padded: int = 0

    @property
    def held_bytes(self) -> int:
        """Of an element in shared memory."""
        problem = self.tile.problem
        return sum_bytes(problem) if self.buffer == "c" else problem.element_bytes(self.buffer)

    @functools.cached_property
    def spans(self) -> list[tuple[int, Span]]:
        """With their roles, innermost first."""
        roles = ROLES_OF[self.buffer]
        spans = [(at, x) for at in roles for x in self.tile.roles[at].spans if x.extent > 1]
        spans.sort(key=lambda pair: pair[1].axis.stride(self.buffer) or math.inf)
        return spans or [(roles[0], Span(UNIT_AXIS, 1))]

    @functools.cached_property
    def _steps(self) -> list[int]:
        """The stride of each span in shared memory, and then the size of the box."""
        steps = [1]
        for count, (_, span) in enumerate(self.spans, start=1):
            gap = CHUNK_BYTES // self.held_bytes if count == self.padded else 0
            steps.append(steps[-1] * span.extent + gap)
        return steps

    @property
    def elements(self) -> int:
        return round_up(self._steps[-1], _BOX_ALIGNMENT_BYTES // self.held_bytes)

    @property
    def bytes(self) -> int:
        return self.elements * self.held_bytes

    @property
    def line_bytes(self) -> int:
        return self.spans[0][1].extent * self.held_bytes

    def paddings(self) -> Iterator[Self]:
        yield self
        for count, step in enumerate(self._steps[1:-1], start=1):
            if step * self.held_bytes % (2 * CHUNK_BYTES) == 0:
                yield dataclasses.replace(self, padded=count)

    def walk(self, role: int) -> list[tuple[int, int]]:
        """(extent, stride in shared memory) for each span of a role."""
        steps = {span: step for (_, span), step in zip(self.spans, self._steps, strict=False)}
        return [(x.extent, steps[x]) for x in self.tile.roles[role].spans if x.extent > 1]

    def byte_offsets(self, role: int, indices: np.ndarray) -> np.ndarray:
        offsets = np.zeros_like(indices)
        for extent, step in self.walk(role):
            offsets, indices = offsets + indices % extent * step, indices // extent
        return offsets * self.held_bytes

    def widest_read(self, role: int) -> int:
        """The neighbours along a role that are always contiguous and aligned."""
        extent, step = next(iter(self.walk(role)), (1, 1))
        return math.gcd(extent, CHUNK_BYTES // self.held_bytes) if step == 1 else 1

    @functools.cached_property
    def _copied_axes(self) -> list[_CopiedAxis]:
        """Spans that nest in both memories are joined, which saves the kernel divisions."""
        axes: list[_CopiedAxis] = []
        for (role, span), step in zip(self.spans, self._steps, strict=False):
            stride, limit = span.axis.stride(self.buffer), role if span.overhangs else _NO_LIMIT
            axis = _CopiedAxis(span.extent, step, limit, 1, stride)
            if (
                axes
                and (inner := axes[-1]).limit == _NO_LIMIT
                and (inner.extent * inner.step, inner.extent * inner.stride) == (step, stride)
            ):
                axis = axes.pop()._replace(
                    extent=inner.extent * span.extent, limit=limit, unit=inner.extent
                )
            axes.append(axis)
        return axes

    @property
    def strides(self) -> list[int]:
        return [axis.stride for axis in self._copied_axes]

    def vectors(self, widest: int, *other_strides: int) -> tuple[int, int]:
        """The elements in each piece of a whole box, and of one that overhangs the buffer."""
        run, edge, inside = 1, 0, []
        for _, span in self.spans:
            if span.axis.stride(self.buffer) != run:
                break
            inside.append(span.axis)
            edge, run = run * span.axis.size * span.overhangs, run * span.extent
            if span.extent != span.axis.size:
                break
        others = (x for x in self.tile.problem.axes if x not in inside and x.size > 1)
        vector = math.gcd(widest, run, *other_strides, *(x.stride(self.buffer) for x in others))
        return vector, math.gcd(vector, edge)

    def config(self, names: tuple[str, str], vectors: tuple[int, int]) -> Fields:
        def template(name: str, groups: Sequence[Sequence[int]]) -> str:
            return f"{name}<{', '.join(str(value) for group in groups for value in group)}>"

        dimensions = [axis[:-1] for axis in self._copied_axes]
        walks = (template("Axes", self.walk(role)) for role in ROLES_OF[self.buffer])
        return {
            "Dimensions": template("BoxAxes", dimensions),
            "kPaddedElements": self.elements,
            "kVector": vectors[0],
            "kEdgeVector": vectors[1],
            **dict(zip(names, walks, strict=True)),
        }
