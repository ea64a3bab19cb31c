"""How `tiny` holds one buffer's matrices in shared memory, and what reading them there costs."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import numpy as np

from jax_gemm.families.parts import banks
from jax_gemm.families.parts.source import Fields
from jax_gemm.model.elements import CHUNK_BYTES
from jax_gemm.model.integers import ceil_div, round_up
from jax_gemm.model.problem import Axis, Buffer, Problem, total_size, walk

# A copy whose target is padded more often than once a cache line loses up to a sixth of its speed.
_LEAST_PAD_PERIOD_BYTES = 128


@dataclasses.dataclass(frozen=True)
class Run:
    """The Layout of ffi/kernels/tiny/run.cuh. `outer` is a row of a or c, or a column of b."""

    element_bytes: int
    batch_walk: tuple[tuple[int, int], ...]  # empty if it is dense, as any batch then lies alike
    line_walk: tuple[tuple[int, int], ...]
    element_walk: tuple[tuple[int, int], ...]
    lines: int
    length: int
    outer_major: bool  # a line has one value of `outer`
    shared: bool
    dense: bool
    indexed: bool
    pad_every: int = 0  # a chunk of padding follows this many lines, or none if 0

    @classmethod
    def of(cls, problem: Problem, buffer: Buffer) -> Self:
        outer: Sequence[Axis] = [problem.n if buffer == "b" else problem.m]
        inner: Sequence[Axis] = [problem.n] if buffer == "c" else problem.k
        outer_major = buffer == "c" or _least_stride(inner, buffer) <= _least_stride(outer, buffer)
        line, element = (outer, inner) if outer_major else (inner, outer)
        indexed = bool(problem.indexing) and buffer != "c"
        size = problem.element_bytes(buffer)
        return cls.along(problem.batch, line, element, buffer, size, outer_major, indexed)

    @classmethod
    def along(
        cls,
        batch: Sequence[Axis],
        line: Sequence[Axis],
        element: Sequence[Axis],
        buffer: Buffer,
        element_bytes: int,
        outer_major: bool = True,
        indexed: bool = False,
    ) -> Self:
        shared = not any(axis.stride(buffer) for axis in batch)
        batch, indexed = ((), False) if shared else (batch, indexed)
        whole = walk([*batch, *line, *element], buffer)
        steps = [(x.size, x.stride(buffer)) for x in batch] if indexed else walk(batch, buffer)
        dense = not indexed and [stride for _, stride in whole] in ([], [1])
        return cls(
            element_bytes=element_bytes,
            batch_walk=() if dense else tuple(steps),
            line_walk=tuple(walk(line, buffer)),
            element_walk=tuple(walk(element, buffer)),
            lines=total_size(line),
            length=total_size(element),
            outer_major=outer_major,
            shared=shared,
            dense=dense,
            indexed=indexed,
        )

    @property
    def matrix_bytes(self) -> int:
        """The bytes of one matrix, without padding."""
        return self.lines * self.length * self.element_bytes

    @property
    def widest_vector(self) -> int:
        """The most elements of a line that one access to shared memory can take."""
        return math.gcd(self.length, CHUNK_BYTES // self.element_bytes)

    @property
    def batch_innermost(self) -> bool:
        if not self.batch_walk:
            return False
        inside = [stride for _, stride in (*self.line_walk, *self.element_walk)]
        return all(0 < self.batch_walk[-1][1] < stride for stride in inside)

    @property
    def padded_bytes(self) -> float:
        """The mean bytes of one matrix, with its padding."""
        pads = self.lines / self.pad_every if self.pad_every else 0
        return self.matrix_bytes + pads * CHUNK_BYTES

    def bytes_held(self, matrices: int) -> int:
        held = math.ceil((1 if self.shared else matrices) * self.padded_bytes)
        may_start_inside_a_chunk = matrices * self.matrix_bytes % CHUNK_BYTES > 0
        return round_up(held, CHUNK_BYTES) + CHUNK_BYTES * may_start_inside_a_chunk

    def offsets(
        self, matrix: np.ndarray | int, outer: np.ndarray, inner: np.ndarray | int
    ) -> np.ndarray:
        line, position = (outer, inner) if self.outer_major else (inner, outer)
        lines = matrix * (0 if self.shared else self.lines) + line
        pads = lines // self.pad_every if self.pad_every else 0
        padding = pads * (CHUNK_BYTES // self.element_bytes)
        return np.asarray(lines * self.length + position + padding)

    def wavefronts(self, offsets: np.ndarray, vector: int) -> float:
        """The mean passes over the banks for warps that each access `offsets`, 32 to a row."""
        return banks.wavefronts(offsets * self.element_bytes, vector * self.element_bytes)

    def best_padding(self, cost: Callable[[Self], float]) -> tuple[Self, float]:
        """The padding with the least `cost`, where the space that it takes counts against it."""
        costs = [(run, cost(run)) for run in self.paddings()]
        return min(costs, key=lambda pair: pair[1] * pair[0].padded_bytes)

    def paddings(self) -> Iterator[Self]:
        yield self
        if self.matrix_bytes % CHUNK_BYTES:
            return
        if not self.shared:
            matrices = ceil_div(_LEAST_PAD_PERIOD_BYTES, self.matrix_bytes)
            yield dataclasses.replace(self, pad_every=matrices * self.lines)
        line_bytes = self.length * self.element_bytes
        for lines in range(ceil_div(_LEAST_PAD_PERIOD_BYTES, line_bytes), self.lines):
            if self.lines % lines == 0 and lines * line_bytes % CHUNK_BYTES == 0:
                yield dataclasses.replace(self, pad_every=lines)
                return

    @property
    def global_vector(self) -> int:
        if not self.element_walk or self.element_walk[-1][1] != 1:
            return 1
        *slower, (contiguous, _) = (*self.batch_walk, *self.line_walk, *self.element_walk)
        return math.gcd(self.widest_vector, contiguous, *(stride for _, stride in slower))

    @property
    def moves_narrow_pieces(self) -> bool:
        """Such pieces have no asynchronous copy."""
        return not (self.shared or self.dense) and self.global_vector * self.element_bytes < 4

    def config(self, offset: int) -> Fields:
        fields: dict[str, int | str] = {
            "kOffset": offset,
            "kLines": self.lines,
            "kLength": self.length,
            "kPadEvery": self.pad_every,
            "kKMajor": self.outer_major,
            "kShared": self.shared,
            "kDense": self.dense,
            "kVector": self.global_vector,
        }
        if not self.dense:
            fields["kBatchInnermost"] = self.batch_innermost
            fields["kIndexed"] = self.indexed
            fields["Batch"] = axes_type(self.batch_walk)
            fields["Line"] = axes_type(self.line_walk)
            fields["Element"] = axes_type(self.element_walk)
        return fields


@functools.lru_cache(maxsize=16)
def runs_of(problem: Problem) -> tuple[Run, Run, Run]:
    return Run.of(problem, "a"), Run.of(problem, "b"), Run.of(problem, "c")


def _least_stride(axes: Sequence[Axis], buffer: Buffer) -> float:
    return min((axis.stride(buffer) for axis in axes if axis.size > 1), default=math.inf)


def axes_type(pairs: Sequence[tuple[int, int]]) -> str:
    return f"Axes<{', '.join(f'{size}, {stride}' for size, stride in reversed(pairs))}>"
