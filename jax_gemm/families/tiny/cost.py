"""One way for `tiny` to share a run of matrices among threads, and its score.

Memory sets the kernel's speed unless the arithmetic gets in its way, so the score estimates the
multiprocessor cycles that everything else takes for one matrix. Its weights are a least-squares fit
to Hopper timings across sizes, types and tilings.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

from jax_gemm.families.parts import occupancy
from jax_gemm.families.parts.banks import WARP
from jax_gemm.families.parts.source import Fields
from jax_gemm.families.tiny.runs import Run
from jax_gemm.model.integers import ceil_div, round_up

Runs = tuple[Run, Run, Run]

_SECTOR_BYTES = 32
RUN_BYTES = (8 * 1024, 48 * 1024)  # least and most
SPARE_REGISTERS = 20

# The resources of one multiprocessor.
_SCHEDULERS = 4
_MOST_SHARED_BYTES = 227 * 1024  # for one block


@dataclasses.dataclass(frozen=True)
class Tiling:
    runs: Runs
    tensor_cores: bool
    tiles: Fields
    threads_per_matrix: int
    instructions: float  # how many one thread runs for its part of a matrix
    wavefronts: float  # the passes over shared memory's banks that its warp makes meanwhile
    registers: int  # an estimate, for one thread

    def run_lengths(self, most_bytes: int) -> list[int]:
        """The numbers of matrices to try for a block: enough to fill its threads once or more."""
        footprint = sum(run.padded_bytes for run in self.runs if not run.shared) or math.inf
        least, most = (max(1, int(size // footprint)) for size in RUN_BYTES)
        filling = (
            warps * WARP // self.threads_per_matrix for warps in (2, 3, 4, 8, 12, 16, 32, 64)
        )
        lengths = {min(max(count, least), most) for count in filling}
        lengths |= {count // 4 * 4 for count in lengths if count > 4}
        return sorted(count for count in lengths if self.shared_bytes(count) <= most_bytes) or [1]

    def shared_bytes(self, matrices: int) -> int:
        return sum(run.bytes_held(matrices) for run in self.runs)

    @functools.cached_property
    def threads(self) -> int:
        """The threads in a block: more if shared memory holds only one or two blocks."""
        return 256 if self.shared_bytes(1) > _MOST_SHARED_BYTES // 3 - 1024 else 128

    def resident_blocks(self, matrices: int, spare_registers: int = 0) -> int:
        registers = round_up(self.registers + spare_registers, 8)
        shared_bytes = self.shared_bytes(matrices)
        return occupancy.resident_blocks(self.threads, registers, shared_bytes, _MOST_SHARED_BYTES)

    def effort(self, matrices: int, threads: int) -> "Effort":
        busy = matrices * self.threads_per_matrix
        return Effort.of(busy, threads, self.instructions, self.wavefronts)

    def cycles(self, matrices: int) -> float:
        cycles = self.effort(matrices, self.threads).cycles(self.resident_blocks(matrices))
        split_sectors = sum(matrices * run.matrix_bytes % _SECTOR_BYTES > 0 for run in self.runs)
        return cycles / matrices * (1 + 0.02 * split_sectors)


class Effort(NamedTuple):
    """What one block's arithmetic takes, in cycles of each resource."""

    issuing: float
    banks: float
    serial: float  # the instructions of its busiest thread

    @classmethod
    def of(cls, busy: int, threads: int, instructions: float, wavefronts: float) -> "Effort":
        """For `busy` like shares of work, each of which one of the `threads` takes."""
        warps = ceil_div(busy, WARP)
        return cls(
            1.1 * instructions * warps / _SCHEDULERS,
            0.92 * wavefronts * warps,
            instructions * ceil_div(busy, threads),
        )

    def cycles(self, resident_blocks: int) -> float:
        limits = (
            self.issuing,
            self.banks,
            0.5 * self.serial,  # busy warps do not spread evenly over the schedulers
            # While a block computes, its shared memory has no loads in flight.
            (2000 + 2.3 * self.serial) / resident_blocks,
        )
        return float(sum(limit**4 for limit in limits) ** 0.25)
