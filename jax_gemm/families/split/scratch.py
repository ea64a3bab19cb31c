"""The scratch buffers of a split product, and the pass that fills them.

ffi/kernels/split/lines.cuh says what lines, routes and strips are.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

from jax_gemm.families.parts import arguments, copied_batch, staging
from jax_gemm.families.parts.source import Fields, configured
from jax_gemm.families.wgmma_loop import loop as hopper_loop
from jax_gemm.model.device import Device
from jax_gemm.model.elements import CHUNK_BYTES, ELEMENTS, REAL_PARTS
from jax_gemm.model.integers import ceil_div, power_of_two_at_least, power_of_two_at_most, round_up
from jax_gemm.model.plan import Kernel, Launch, Pointer, Pointers, TensorMap, Words
from jax_gemm.model.problem import Axis, Buffer, Problem

LINE_BYTES = 16
_PART_BYTES = 2
_STRIP = (16, 64)
_THREADS = 256
_RESIDENT_BLOCKS = 2
_MAX_CLUSTER = 8
_COLUMN_THREADS = 8


class Team(NamedTuple):
    """As in ffi/kernels/split/line_team.cuh."""

    line_threads: int
    depth_threads: int
    cell_lines: int
    cell_depth: int
    cells: int

    @property
    def block_depth(self) -> int:
        return self.depth_threads * self.cells * self.cell_depth


@dataclasses.dataclass(frozen=True)
class CutOperand:
    """One operand as real lines. Its parts lie as [matrix][part][the operand's own order]."""

    problem: Problem
    buffer: Buffer
    slow: bool = False  # the route that it is being cut for

    @functools.cached_property
    def floats(self) -> int:
        """In an element."""
        return 2 if self.problem.dtype_of(self.buffer) in REAL_PARTS else 1

    @property
    def _outer(self) -> Axis:
        return self.problem.m if self.buffer == "a" else self.problem.n

    @property
    def lines(self) -> int:
        return self.floats * self._outer.size

    @functools.cached_property
    def _strides(self) -> tuple[int, int]:
        """In floats, between the elements of neighbouring lines, and along a line."""
        (k,) = self.problem.k
        return self.floats * self._outer.stride(self.buffer), self.floats * k.stride(self.buffer)

    @functools.cached_property
    def k_major(self) -> bool:
        """The operand's own orientation, unless padding would multiply its size."""
        if min(self.lines, self.problem.k_size) < 8:
            return self.lines < self.problem.k_size
        return self._strides[1] < self._strides[0]

    @functools.cached_property
    def batch(self) -> list[Axis]:
        """With its strides in floats."""
        own = copied_batch.own_axes(self.problem, self.buffer)
        return [axis._replace(a=self.floats * axis.a) for axis in own]

    @functools.cached_property
    def matrices(self) -> int:
        return copied_batch.matrices(self.problem, self.buffer)

    @property
    def _extents(self) -> tuple[int, int]:
        """Of a part, contiguous first."""
        depth = self.problem.k_size
        return (depth, self.lines) if self.k_major else (self.lines, depth)

    @functools.cached_property
    def pitch(self) -> int:
        return staging.line_pitch(self._extents[0], _PART_BYTES)

    @property
    def _part_stride(self) -> int:
        return self.pitch * self._extents[1]

    @property
    def _matrix_stride(self) -> int:
        return part_count(self.problem, slow=True) * self._part_stride

    @property
    def scratch_bytes(self) -> tuple[int, int]:
        """For the parts, and for the lines."""
        return (
            self.matrices * self._matrix_stride * _PART_BYTES,
            self.matrices * self.lines * LINE_BYTES,
        )

    @property
    def positions(self) -> tuple[int, int]:
        """Of those two buffers in the call. The operands of a Gram product share theirs."""
        first = self.problem.signature.scratch + 1  # the verdicts come first
        first += 2 * (self.buffer == "b" and not self.problem.gram)
        return first, first + 1

    def tensor_map(self, box_side: int) -> TensorMap:
        sizes = (*self._extents, part_count(self.problem, slow=True), self.matrices, 1)
        strides = (1, self.pitch, self._part_stride, self._matrix_stride, CHUNK_BYTES)
        box = (box_side, box_side, 1, 1, 1)
        return TensorMap(self.positions[0], _PART_BYTES, 128, sizes, strides, box)

    def loader_words(self) -> tuple[int, ...]:
        """The same for the mma loop, as OperandLayout has them."""
        strides = (self.pitch, self._part_stride, self._matrix_stride, 0, 0)
        return self.lines, *(stride * _PART_BYTES for stride in strides)

    @property
    def _has_vectors(self) -> bool:
        along, across = self._strides[:: -1 if self.k_major else 1]
        others = (across, self._extents[0], *(axis.a for axis in self.batch))
        others += (self.problem.whole_k,) * self.k_major
        return along == self.floats and math.gcd(*others) % 4 == 0

    @functools.cached_property
    def team(self) -> Team:
        depth = self.problem.k_size
        # Floats. Single loads, and the slow route's loop over blocks, need more other registers.
        held = 64 if self._has_vectors and not self.slow else 32
        if not self.k_major:
            line_threads = _COLUMN_THREADS * (2 if depth <= 128 else 1)
            return Team(line_threads, _THREADS // line_threads, 4, 1, held // 4)
        wanted = power_of_two_at_least(ceil_div(depth * self.floats, held))
        depth_threads = min(max(wanted, 4), _THREADS)
        return Team(
            _THREADS // depth_threads, depth_threads, self.floats, 4, held // (4 * self.floats)
        )

    @property
    def teams(self) -> int:
        """In a matrix."""
        return ceil_div(self.lines, self.team.line_threads * self.team.cell_lines)

    def wanted_share(self, device: Device) -> int:
        """The blocks that should share its lines: to hold them in registers, or fill the GPU."""
        if not device.is_hopper:
            return 1  # sharing takes a cluster
        rounds = ceil_div(self.problem.k_size, self.team.block_depth)
        if self.k_major and self.matrices * self.teams >= 2 * device.multiprocessors:
            return 1  # whole lines are soon read again from the cache
        return min(power_of_two_at_most(rounds), _MAX_CLUSTER)

    def shape(self, share: int) -> Fields:
        return {
            "kKMajor": self.k_major,
            "kComplex": self.floats == 2,
            "kLineThreads": self.team.line_threads,
            "kDepthThreads": self.team.depth_threads,
            "kCells": self.team.cells,
            "kShare": share,
            "kVectors": self._has_vectors,
        }

    def cut_arguments(self, share: int, blocks: int) -> tuple[Pointers, Words]:
        depth = self.problem.k_size
        layout = (
            *(blocks, self.matrices, self.lines, depth, *self._strides),
            *(self.pitch, self._part_stride, self._matrix_stride),
            *(self.teams, ceil_div(depth, share * self.team.block_depth)),
            *copied_batch.short_sums(self.problem, self.matrices),
            *arguments.axis_words(self.batch),
        )
        return Pointers((self.problem.position(self.buffer), *self.positions)), Words(layout)


@functools.lru_cache(maxsize=16)
def operands_of(problem: Problem, slow: bool = False) -> tuple[CutOperand, CutOperand]:
    return CutOperand(problem, "a", slow), CutOperand(problem, "b", slow)


def part_count(problem: Problem, slow: bool) -> int:
    return 1 + problem.highest + slow


def part_dtype(slow: bool) -> str:
    return "bfloat16" if slow else "float16"


def strip_counts(problem: Problem) -> tuple[int, ...]:
    """As StripCounts has them. If rows are reduced, each row of strips counts as one."""
    rows, columns = map(ceil_div, (x.lines for x in operands_of(problem)), _STRIP)
    columns = 1 if problem.reduces else columns
    return rows, columns, CHUNK_BYTES + round_up(problem.batch_size * rows * columns, CHUNK_BYTES)


def _strips(problem: Problem) -> int:
    return problem.batch_size * math.prod(strip_counts(problem)[:2])


def scratch_bytes(problem: Problem) -> tuple[int, ...]:
    a, b = operands_of(problem)
    strips = _strips(problem)
    verdicts = CHUNK_BYTES + strips
    if problem.batch_invariant:  # two bits for each element
        verdicts = strip_counts(problem)[2] + strips * math.prod(_STRIP) // 4
    return (verdicts, *a.scratch_bytes, *(() if problem.gram else b.scratch_bytes))


def held_depth(problem: Problem, device: Device) -> int:
    """The longest lines that the cut holds in registers, and so reads only once."""
    longest = min(operand.team.block_depth for operand in operands_of(problem))
    return longest * (_MAX_CLUSTER if device.is_hopper else 1)


def cut(problem: Problem, device: Device, slow: bool) -> Launch:
    operands = operands_of(problem, slow)
    wanted = [operand.wanted_share(device) for operand in operands]
    cluster = max(wanted)
    shares = [cluster if share > 1 else 1 for share in wanted]
    blocks = [
        ceil_div(operand.matrices * operand.teams * share, cluster) * cluster
        for operand, share in zip(operands, shares, strict=True)
    ]
    if problem.gram:
        blocks[1] = 0
    config: Fields = {
        "Part": ELEMENTS[part_dtype(slow)].kernel_type,
        "kParts": part_count(problem, slow),
        "kSlow": slow,
        "kGram": problem.gram,
        "kReduces": problem.reduces,
        "kChunked": problem.chunks > 1,
        "kBatchInvariant": problem.batch_invariant,
        "kThreads": _THREADS,
        "kResidentBlocks": _RESIDENT_BLOCKS,
        "kBatchAxes": len(problem.batch_loops),
        "A": operands[0].shape(shares[0]),
        "B": operands[1].shape(shares[1]),
    }
    architecture = hopper_loop.ARCHITECTURE if device.is_hopper else device.architecture
    resident = max(1, _RESIDENT_BLOCKS * device.multiprocessors // cluster) * cluster
    return Launch(
        Kernel(configured("split/cut.cuh", config), architecture),
        device.compiled_for,
        (
            *operands[0].cut_arguments(shares[0], blocks[0]),
            *operands[1].cut_arguments(shares[1], blocks[1]),
            Pointer(problem.signature.scratch),
            Words((_strips(problem),)),
        ),
        blocks=min(sum(blocks), resident) if slow else sum(blocks),
        threads=_THREADS,
        cluster=cluster,
    )
