"""Lists the tilings of the mma main loop, and scores them by the card's rates."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from jax_gemm.families.mma_loop import layout
from jax_gemm.families.parts import reducing, tile_grid, widening
from jax_gemm.families.parts.occupancy import resident_blocks
from jax_gemm.families.parts.tile_grid import LONG_EPILOGUE, STAGED_BYTES, TileGrid, soft_max
from jax_gemm.model.device import Device
from jax_gemm.model.elements import CHUNK_BYTES
from jax_gemm.model.integers import ceil_div, round_up
from jax_gemm.model.problem import BUFFERS, Buffer, Problem

WARP_COLUMNS = 64
# Rows, columns, and the rows of each warp.
TILES = (
    (128, 256, 64),
    (256, 128, 64),
    (128, 128, 64),
    (128, 128, 32),
    (64, 256, 32),
    (64, 128, 32),
    (128, 64, 32),
    (64, 128, 16),
    (128, 64, 16),
    (64, 64, 16),
)
DEPTHS = (64, 128)  # the bytes of k in a stage
# Each warp widens its own columns of a narrow b, so few warps lie above each other.
NARROW_TILES = (
    (128, 256, 64),
    (128, 128, 32),
    (64, 256, 64),
    (64, 256, 32),
    (64, 128, 32),
    (32, 256, 32),
    (32, 128, 32),
    (32, 128, 16),
    (16, 256, 16),
    (16, 128, 16),
)
NARROW_DEPTHS = (128, 256)
CYCLES_A_SECOND = 1.7e9  # the clock that a card's rates are counted at

_STEP_BYTES = 32
_BANKS_BYTES = 128
_MAX_STAGES = 4
_MOST_REGISTERS = 256
_LEAST_SPLIT_BYTES = 1024  # of k, in each part of a shared sum

# What one multiprocessor can do in a cycle.
_SHARED_BYTES_PER_CYCLE = 128
_L2_BYTES_PER_CYCLE = 40
_INSTRUCTIONS_PER_CYCLE = 100

_WARPS_TO_FILL = 8  # with fewer, the tensor cores wait
_IDLE_WARPS_COST = 0.3  # the share that is added as their number falls to none
_IDLE_WIDENING_COST = 1  # likewise, if they also wait for the codes that they widen
_UNHIDDEN_MOVING = 0.4  # the share of the loads' time that the products do not hide
_SHORT_WARPS_COST = 1.02  # so that they lose a near tie: timed, they do worse than their loads say
_BARRIER_CYCLES = 60
_MEMORY_LATENCY_CYCLES = 900


class Tiles(NamedTuple):
    """A configuration of the main loop."""

    m: int
    n: int
    warp_m: int
    depth_bytes: int
    in_place: bool = False  # read lines that are not aligned where they are, with no padding copy
    shares_sums: bool = False  # split each sum among the multiprocessors that would be idle


@dataclasses.dataclass
class Tiling(TileGrid):
    """What follows from some `Tiles` for a problem."""

    problem: Problem
    device: Device
    tile_m: int
    tile_n: int
    warp_m: int
    depth_bytes: int
    splits: int = 1
    parts: int = 1  # `split` cuts each operand into this many parts, and sums their products
    short_chains: bool = False  # the tensor cores sum one step, and ordinary adds the steps
    compensated: bool = False  # and those keep what they round off
    warp_bytes: int = STAGED_BYTES  # each warp's scratch
    cluster_m = cluster_n = 1

    def __str__(self) -> str:
        sizes = f"{self.tile_m}x{self.tile_n}x{self.depth}"
        return f"{sizes} tiles, {self.warps} warps, {self.stages} stages" + (
            f", each sum in {self.splits} parts" if self.splits > 1 else ""
        )

    @property
    def warps(self) -> int:
        return self.tile_m // self.warp_m * self.column_warps

    @property
    def column_warps(self) -> int:
        return self.tile_n // WARP_COLUMNS

    @functools.cached_property
    def _alignments(self) -> list[int]:
        return [layout.alignment(self.problem, x) for x in BUFFERS[:2]]

    @property
    def is_legal(self) -> bool:
        problem = self.problem
        fits_threads = all(map(self._fits_threads, BUFFERS, self._alignments))
        # The zeros that pad a sum's last block can turn -0 into +0.
        has_one_depth = not problem.batch_invariant or self.depth_bytes == DEPTHS[0]
        has_room = self.warp_m <= self._most_warp_rows and self.stages >= 2
        return has_room and fits_threads and has_one_depth and self.width >= WARP_COLUMNS

    def _fits_threads(self, buffer: Buffer, alignment: int) -> bool:
        """Whether each thread can copy the same piece of one or more lines of a panel."""
        outer = self.tile_m if buffer == "a" else self.b_columns
        bits = self.problem.stored_bits(buffer)
        pitch = (self.depth if layout.is_k_major(self.problem, buffer) else outer) * bits // 8
        a_round = 32 * self.warps * max(alignment, 4)
        return _STEP_BYTES <= pitch <= a_round <= outer * self.depth * bits // 8

    @property
    def _most_warp_rows(self) -> int:
        """The most for which a thread has the registers, and the epilogue compiles quickly."""
        problem = self.problem
        has_narrow_copies = min(self._alignments) < CHUNK_BYTES
        if problem.dtype == "float64":
            return 16 if has_narrow_copies else 32
        if problem.reduces:
            return 16 if self.parts > 1 or not reducing.is_light(problem) else 32
        if self.parts > 1:
            has_more_sums = self.compensated or problem.batch_invariant
            return 16 if has_more_sums or self.parts > 2 or self.depth_bytes > DEPTHS[0] else 32
        is_long = problem.epilogue is not None and problem.epilogue.cost > LONG_EPILOGUE
        holds_more = problem.dtype == "float32" and self.depth_bytes > DEPTHS[0]
        has_several_results = len(problem.result_dtypes) > 1
        holds_more |= bool(
            problem.gather and (problem.permutes or problem.scales_rows or has_several_results)
        )
        if narrow := problem.b.narrow:  # its factors take registers
            has_many = narrow.factors * narrow.factor_bytes > 2 or problem.is_gated
            has_many |= bool(narrow.code.exponent_bits and 0 < narrow.group < self.depth)
            holds_more |= has_many or self.depth_bytes > NARROW_DEPTHS[0]
        return 32 if is_long or holds_more or has_narrow_copies or self.short_chains else 64

    @functools.cached_property
    def _b_depth_bytes(self) -> int:
        return (
            self.depth * self.problem.stored_bits("b") // 8
            if self.problem.b.narrow
            else self.depth_bytes
        )

    @functools.cached_property
    def _stage_bytes(self) -> int:
        if not self.problem.b.narrow:
            return self.parts * (self.tile_m + self.tile_n) * self.depth_bytes
        of_b = widening.stage_bytes(self.problem, self.width, self.depth)
        return round_up(self.tile_m * self.depth_bytes + of_b, _BANKS_BYTES)

    def _shared_bytes(self, stages: int) -> int:
        """The last stage is also the epilogue's scratch."""
        last = max(self._stage_bytes, self.warps * self.warp_bytes)
        return (stages - 1) * self._stage_bytes + last

    def _resident(self, stages: int) -> int:
        shared_bytes = self._shared_bytes(stages)
        return resident_blocks(
            32 * self.warps, _MOST_REGISTERS, shared_bytes, self.device.shared_bytes
        )

    @functools.cached_property
    def stages(self) -> int:
        """Three hide most of the wait for memory. Another resident block beats a fourth."""
        counts = range(_MAX_STAGES, 0, -1)
        fitting = [x for x in counts if self._shared_bytes(x) <= self.device.shared_bytes]
        return max(fitting, key=lambda x: (min(x, 3), self._resident(x)), default=0)

    @property
    def shared_bytes(self) -> int:
        return self._shared_bytes(self.stages)

    @functools.cached_property
    def resident_blocks(self) -> int:
        """On one multiprocessor."""
        return self._resident(self.stages)

    @property
    def most_clusters(self) -> int:
        return self.resident_blocks * self.device.multiprocessors

    @property
    def clusters(self) -> int:
        return min(self.cluster_tiles, self.most_clusters)

    @property
    def multiplying_cycles(self) -> float:
        """The cycles that the tensor cores take for one K block of one tile."""
        card, size = self.device.card, self.problem.element_bytes("a")
        rate = {1: card.int8, 2: card.half, 4: card.tf32, 8: card.float64}[size]
        rate *= 1 if size == 8 else card.mma_share
        each_cycle = rate * 1e12 / 2 / CYCLES_A_SECOND / card.multiprocessors
        products = self.parts * (self.parts + 1) // 2
        return products * self.tile_m * self.tile_n * self.depth_bytes / size / each_cycle

    @property
    def _k_block_cycles(self) -> float:
        """Of a multiprocessor that has enough warps."""
        a_bytes, b_bytes = self.parts * self.depth_bytes, self.parts * self._b_depth_bytes
        read = self.warps * (self.warp_m * a_bytes + WARP_COLUMNS * b_bytes)
        # A narrow copy costs as much as a chunk, and one through registers is a load and a store.
        narrowing = [CHUNK_BYTES / x * (1 if x >= 4 else 1.5) for x in self._alignments]
        copied_as = self.tile_m * a_bytes * narrowing[0] + self.tile_n * b_bytes * narrowing[1]
        in_shared_memory = (read + copied_as) / _SHARED_BYTES_PER_CYCLE
        moving = max(in_shared_memory, self._stage_bytes / _L2_BYTES_PER_CYCLE)
        computing = self.multiplying_cycles
        if narrow := self.problem.b.narrow:
            each = widening.instructions(narrow, self.problem.dtype) / _INSTRUCTIONS_PER_CYCLE
            computing = math.hypot(computing, self.warps * WARP_COLUMNS * self.depth * each)
        return soft_max(computing + _UNHIDDEN_MOVING * moving, moving, power=6)

    @functools.cached_property
    def cycles(self) -> float:
        """The busiest multiprocessor's, if memory keeps up."""
        problem, tiles = self.problem, ceil_div(self.cluster_tiles, self.device.multiprocessors)
        together = min(tiles, self.resident_blocks)
        idle_warps = max(0, 1 - together * self.warps / _WARPS_TO_FILL)
        idle_cost = _IDLE_WIDENING_COST if problem.b.narrow else _IDLE_WARPS_COST
        k_block = self._k_block_cycles * (1 + idle_cost * idle_warps) + _BARRIER_CYCLES / together
        k_block *= _SHORT_WARPS_COST if self.warp_m < self._most_warp_rows else 1
        in_flight = 1 if min(self._alignments) < 4 else self.stages - 1
        k_block = soft_max(k_block, _MEMORY_LATENCY_CYCLES / (in_flight * together), power=4)

        piece = min(tile_grid.result_alignment(problem) * problem.element_bytes("c"), CHUNK_BYTES)
        storing = (4 + 8 * problem.element_bytes("c") / piece) * len(problem.result_dtypes)
        each_element = storing * (1 + problem.gram - problem.reduces) + (
            problem.epilogue.cost if problem.epilogue else 0
        )
        epilogue = self.tile_m * self.width * each_element / _INSTRUCTIONS_PER_CYCLE
        # Resident blocks hide a part of each other's epilogues. The loop has one step to spare.
        blocks = self.k_blocks * problem.pairs / problem.batch_size + _STEP_BYTES / self.depth_bytes
        tiles *= self.runs.length
        return tiles * (blocks * k_block + (epilogue + _MEMORY_LATENCY_CYCLES) / together)

    def with_partial_sums(self) -> "Tiling | None":
        """The same tiles with each sum split among the idle multiprocessors, if it can be."""
        idle = self.most_clusters // self.cluster_tiles
        splits = min(idle, self.k_blocks * self.depth_bytes // _LEAST_SPLIT_BYTES)
        if splits < 2 or self.problem.indexing or not tile_grid.may_share_sums(self.problem):
            return None
        partial = tile_grid.in_parts(self.problem, splits)
        return dataclasses.replace(self, problem=partial, splits=splits)


def tiling_of(problem: Problem, device: Device, tiles: Tiles) -> Tiling:
    """`problem` is not yet staged."""
    staged = layout.stage(problem, tiles.in_place)[0]
    warp_bytes = reducing.WARP_BYTES if problem.reduces else STAGED_BYTES
    tiling = Tiling(staged, device, *tiles[:4], warp_bytes=warp_bytes)
    return (tiles.shares_sums and tiling.with_partial_sums()) or tiling


def options(problem: Problem, device: Device, in_place: bool) -> Iterator[tuple[Tiles, Tiling]]:
    """Each legal configuration, with its tiling."""
    shapes, depths = (
        (NARROW_TILES, NARROW_DEPTHS) if problem.has_narrow_operand else (TILES, DEPTHS)
    )
    for tiles in (Tiles(*tile, depth, in_place) for tile in shapes for depth in depths):
        if (whole := tiling_of(problem, device, tiles)).is_legal:
            yield tiles, whole
            if shared := whole.with_partial_sums():
                yield tiles._replace(shares_sums=True), shared
