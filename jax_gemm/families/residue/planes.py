"""How a residue product lays out its scratch: see ffi/kernels/residue/lines.cuh."""

import dataclasses
import functools
from typing import NamedTuple

from jax_gemm.families.parts import arguments, copied_batch, estimates, staging
from jax_gemm.families.parts.source import Fields
from jax_gemm.families.residue import moduli
from jax_gemm.model.elements import CHUNK_BYTES, ELEMENTS, REAL_PARTS, is_exact
from jax_gemm.model.integers import round_up
from jax_gemm.model.problem import UNIT_AXIS, Axis, Buffer, Problem, operands_of_type

_PART_BYTES = 32
_SHIFT_BYTES = 4
_FLOAT64_BYTES = 8
_SECTOR_BYTES = 32
HELD_ENTRIES = 8192  # the float64 that a block can keep in shared memory, on any card


class SidePositions(NamedTuple):
    """Of an operand's scratch buffers in the call. Integers have only planes."""

    planes: int
    parts: int | None = None
    shifts: int | None = None


@dataclasses.dataclass(frozen=True)
class Planes:
    """Of a panel of a staged problem, which may be all of it."""

    whole: Problem
    problem: Problem  # the panel
    origin: Axis = UNIT_AXIS  # whose strides are the panel's offsets
    reads_once: bool = False  # the survey makes the planes too, even if the guard then refuses

    @property
    def is_guarded(self) -> bool:
        return not is_exact(self.problem.dtype)

    @property
    def shares_scale(self) -> bool:
        """Between the parts of a line, which two complex operands mix."""
        return self.a.parts == self.b.parts == 2

    @property
    def moduli(self) -> moduli.Moduli:
        return moduli.COMPLEX if self.shares_scale else moduli.REAL

    @functools.cached_property
    def a(self) -> "Side":
        return Side(self, "a")

    @functools.cached_property
    def b(self) -> "Side":
        return Side(self, "b")

    @property
    def stored_sides(self) -> list["Side"]:
        """The operands of a Gram product share their scratch."""
        return [self.a] if self.problem.gram else [self.a, self.b]

    @property
    def count(self) -> int:
        """For each matrix of the result."""
        return max(self.a.count, self.b.count)

    @property
    def mean_terms(self) -> float:
        """The products of two planes that add up to one."""
        return 1 if self.is_guarded else (self.count + 1) / 2

    @property
    def depth(self) -> int:
        """With the zeros that pad each line."""
        return round_up(self.problem.k_size, CHUNK_BYTES)

    @property
    def longest_held(self) -> int:
        """Of lines that a block can keep. It needs enough of them to read whole sectors."""
        across = _SECTOR_BYTES // _FLOAT64_BYTES
        return HELD_ENTRIES // max(x.parts if x.runs_along_k else across for x in self.stored_sides)

    @property
    def pitch(self) -> int:
        return staging.line_pitch(self.depth, 1)

    @functools.cached_property
    def of_bytes(self) -> Problem:
        """The products of planes, as one batch."""
        m, n = self.problem.m.size, round_up(self.problem.n.size, CHUNK_BYTES)
        return self.posed(m, n, self.count, "uint8", "uint8" if self.is_guarded else "int32")

    @functools.cached_property
    def as_costed(self) -> Problem:
        """The same, with the terms of each plane as one long sum."""
        (k,) = self.of_bytes.k
        longer = k._replace(size=round_up(int(k.size * self.mean_terms), CHUNK_BYTES))
        return dataclasses.replace(self.of_bytes, k=(longer,))

    def posed(self, m: int, n: int, count: int, dtype: str, out_dtype: str) -> Problem:
        """`count` products of lines in scratch, for each matrix of the result."""
        pitch, row = self.pitch, staging.line_pitch(n, ELEMENTS[out_dtype].bytes)
        return Problem(
            (Axis(count * self.problem.batch_size, m * pitch, n * pitch, m * row),),
            *(Axis(m, pitch, 0, row), Axis(n, 0, pitch, 1), (Axis(self.depth, 1, 1, 0),)),
            *operands_of_type(dtype),
            out_dtype,
            gram=self.problem.gram,
        )

    @property
    def sum_strides(self) -> tuple[int, int]:
        """The bytes between the rows of the sums, and between their planes."""
        sums = self.of_bytes
        return sums.m.c * sums.element_bytes("c"), sums.batch[0].c * sums.element_bytes("c")

    @property
    def sums_bytes(self) -> int:
        return self.of_bytes.batch_size * self.sum_strides[1]

    @property
    def scratch_bytes(self) -> tuple[int, ...]:
        """But for the verdicts, which come last."""
        return self.sums_bytes, *(x for side in self.stored_sides for x in side.scratch_bytes)

    @property
    def sums_position(self) -> int:
        return self.problem.signature.scratch

    @property
    def verdicts_position(self) -> int | None:
        return self.sums_position + len(self.scratch_bytes) if self.is_guarded else None

    def target_words(self) -> tuple[int, ...]:
        problem = self.problem
        axes = [problem.m, problem.n, *copied_batch.counting_axes(problem)]
        return self.origin.c, *arguments.axis_words(axes)

    def config(self) -> Fields:
        return {
            "kLoops": len(self.problem.batch_loops),
            "kIsGuarded": self.is_guarded,
            "kSharesScale": self.shares_scale,
            "kModuli": len(self.moduli.each),
            "kPlanes": self.count,
        }


@dataclasses.dataclass(frozen=True)
class Side:
    """One operand. Its planes lie as [matrix][plane][line][k]."""

    planes: Planes
    buffer: Buffer

    @property
    def _element_bytes(self) -> int:
        return self.planes.problem.element_bytes(self.buffer)

    @property
    def parts(self) -> int:
        return 2 if self.planes.problem.dtype_of(self.buffer) in REAL_PARTS else 1

    @property
    def count(self) -> int:
        """The planes of one matrix."""
        planes = self.planes
        return self.parts * len(planes.moduli.each) if planes.is_guarded else self._element_bytes

    @property
    def runs_along_k(self) -> bool:
        return estimates.runs_along_k(self.planes.problem, self.buffer)

    @property
    def lines(self) -> int:
        return self.planes.problem.outer(self.buffer).size

    @functools.cached_property
    def matrices(self) -> int:
        return copied_batch.matrices(self.planes.problem, self.buffer)

    @property
    def entries(self) -> int:
        """With those that pad the lines."""
        return self.matrices * self.lines * self.planes.depth

    @property
    def source_bytes(self) -> int:
        return self.entries * self._element_bytes

    def strides(self, is_plain: bool) -> tuple[int, int, int]:
        """As PlaneStrides has them. The plain float64 lines take the planes' place."""
        if is_plain:
            pitch = self.planes.pitch * _FLOAT64_BYTES
            return self.parts * pitch, pitch, self.lines * self.parts * pitch
        plane = self.lines * self.planes.pitch
        return self.planes.pitch, plane, self.count * plane

    @property
    def scratch_bytes(self) -> tuple[int, ...]:
        planes = self.matrices * self.strides(is_plain=False)[2]
        parts = self.matrices * self.lines * self.parts
        surveyed = (parts * _PART_BYTES, parts * _SHIFT_BYTES) if self.planes.is_guarded else ()
        return planes, *surveyed

    @property
    def positions(self) -> SidePositions:
        count, is_second = len(self.scratch_bytes), self.buffer == "b"
        first = self.planes.sums_position + 1 + count * (is_second and not self.planes.problem.gram)
        return SidePositions(*range(first, first + count))

    @property
    def source_position(self) -> int:
        return self.planes.problem.position(self.buffer)

    def source_words(self) -> tuple[int, ...]:
        problem = self.planes.problem
        return (
            *(self.planes.origin.stride(self.buffer), self.matrices, self.lines, problem.k_size),
            *(axis.stride(self.buffer) for axis in (problem.outer(self.buffer), *problem.k)),
            *copied_batch.short_sums(problem, self.matrices),
            *arguments.axis_words(copied_batch.own_axes(problem, self.buffer)),
        )

    def source_config(self) -> Fields:
        problem = self.planes.problem
        return {
            "Stored": ELEMENTS[problem.dtype_of(self.buffer)].kernel_type,
            "kParts": self.parts,
            "kKMajor": self.runs_along_k,
        }
