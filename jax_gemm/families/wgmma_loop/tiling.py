"""The tilings of the Hopper main loop: what follows from each, and its score."""

import dataclasses
import functools
import math
from typing import ClassVar, NamedTuple

from jax_gemm.families.parts import tile_grid
from jax_gemm.families.parts.tile_grid import LONG_EPILOGUE, WARP_ROWS, TileGrid, soft_max
from jax_gemm.families.wgmma_loop import layout, narrow
from jax_gemm.families.wgmma_loop.layout import BOX_SIDE
from jax_gemm.model.device import Device
from jax_gemm.model.elements import STORED
from jax_gemm.model.epilogue import Epilogue
from jax_gemm.model.integers import ceil_div, round_up
from jax_gemm.model.problem import BUFFERS, Problem

_LINE_BYTES = 128
_BOX_BYTES = BOX_SIDE * _LINE_BYTES
_BARRIER_BYTES = 16  # for each stage, and for the consumers' turns
_SWIZZLE_PERIOD_BYTES = 8 * _LINE_BYTES
_CONSUMER_WARPS = 8
_MAX_STAGES = 8
_MOST_GATHERED_ROWS = 128
STEPS_A_BLOCK = 4

# Rows, columns, and whether the consumers take alternate tiles. A thread holds at most 192 sums.
TILES = (
    *((128, width, False) for width in range(256, 63, -16)),
    *((256, width, False) for width in (192, 128, 96, 64)),
    *((128, width, True) for width in range(192, 63, -16)),
    *((64, width, True) for width in (256, 192, 128, 64)),
)
CLUSTERS = ((2, 1), (1, 2), (1, 1))

# The rate of one multiprocessor. An 8-bit K block is twice as deep, and takes the same time.
_PRODUCTS_PER_CYCLE = 2048
_MEMORY_BYTES_PER_CYCLE = 2500
_BLOCK_BYTES_PER_CYCLE = 24  # the most that one block's stages can draw from memory
_LAUNCH_CYCLES = 3400
COOL_CYCLES = 300_000  # a longer kernel runs at the power limit
_LEAST_SPLIT_BLOCKS = 8
INSTRUCTIONS_PER_CYCLE = 100  # over the threads of both consumers
_FURTHER_LOAD_INSTRUCTIONS = 24  # the wait for each of an epilogue's whole operands but the first
_CHAIN_LATENCY_CYCLES = 100


class Tiles(NamedTuple):
    """A configuration of the main loop."""

    m: int
    n: int
    ping_pong: bool
    cluster_m: int
    cluster_n: int
    shares_sums: bool = False  # split each sum among the multiprocessors that would be idle
    both_triangles: bool = False  # compute both triangles of a Gram product
    plain_stores: bool = False  # store without the copy engine, even rows that it could store


class _LineLayout(NamedTuple):
    """How an operand's lines lie in memory, in elements."""

    length: int
    pitch: int
    is_k_major: bool

    def fetched(self, tile: int) -> float:
        """The cost, in lines, of loading a tile's K block. Straddling L2's lines costs more."""
        start = self.length if self.is_k_major else tile
        straddling = 1 - math.gcd(self.length, self.pitch, start) / self.length
        return round_up(tile, BOX_SIDE) * (1 + 1.5 * straddling**2)


@functools.lru_cache(maxsize=16)
def _line_layouts(problem: Problem) -> list[_LineLayout]:
    return [
        _LineLayout(
            _LINE_BYTES // problem.element_bytes(x),
            layout.matrix_axes(problem, x)[1].stride(x),
            layout.is_k_major(problem, x),
        )
        for x in BUFFERS[:2]
    ]


@dataclasses.dataclass
class Tiling(TileGrid):
    """What follows from some `Tiles` for a problem."""

    problem: Problem
    device: Device
    aligned_result: bool
    tile_m: int
    tile_n: int
    ping_pong: bool
    cluster_m: int
    cluster_n: int
    parts: int = 1  # `split` cuts each operand into this many parts, and sums their products
    splits: int = 1
    warp_bytes: int | None = None  # each warp's scratch, for an epilogue that needs its own size
    depth_bytes = _LINE_BYTES
    column_warps = 1
    tiles: ClassVar[tuple[tuple[int, int, bool], ...]] = TILES
    cluster_shapes: ClassVar[tuple[tuple[int, int], ...]] = CLUSTERS

    def __str__(self) -> str:
        turns = " in ping-pong" if self.ping_pong else ""
        return (
            f"{self.tile_m}x{self.tile_n} tiles{turns}, {self.stages} stages, "
            f"{self.cluster_m}x{self.cluster_n} clusters"
            + (f", each sum in {self.splits} parts" if self.splits > 1 else "")
        )

    @property
    def steps(self) -> int:
        """The instructions along k that a K block takes."""
        return STEPS_A_BLOCK

    @property
    def lead(self) -> int:
        """The K blocks by which one consumer runs ahead of the other in a tile that they share."""
        return 0

    @property
    def is_legal(self) -> bool:
        problem = self.problem
        line = _LINE_BYTES // min(STORED[dtype].bytes for dtype in problem.result_dtypes)
        # The copy engine stores whole lines, which must not reach into the next tile.
        if self.aligned_result and self.width < line:
            return False
        # The producer holds the indices of a tile's gathered rows in its few registers.
        has_many_rows = problem.groups_rows and problem.gather and self.tile_m > _MOST_GATHERED_ROWS
        # Gathering is the limit of a sum over rows, and ping-pong's small tiles need more of it.
        gathers_much = problem.sums_groups and problem.gather and self.ping_pong
        if has_many_rows or gathers_much or (problem.permutes and self.width % line):
            return False
        # A line that overlaps the one before would read an addend that has been overwritten.
        in_place = self.aligned_result and problem.last_steps and problem.last_steps.in_place
        if (in_place and self.width % line) or (problem.is_gated and self.width % BOX_SIDE):
            return False
        sums = self.tile_m * self.tile_n // (128 if self.ping_pong else 256)
        if problem.multiplies_codes:  # a stage's own sums take registers until the epilogue
            return sums <= self._most_sums and sums + self.tile_n // 2 <= 192
        return sums <= self._most_sums

    @property
    def legal_clusters(self) -> list[tuple[int, int]]:
        """Only the copy engine can multicast, so no cluster shares a gathered operand."""
        a, b = map(self.problem.gathers, BUFFERS[:2])
        shapes = self.cluster_shapes if self.is_legal else ()
        return [(m, n) for m, n in shapes if not ((a and n > 1) or (b and m > 1))]

    @property
    def scales_by_box(self) -> bool:
        """Whether the columns of each box of a narrow b have one scale."""
        repeats = self.problem.b.narrow.repeats if self.problem.b.narrow else 1
        second_half = self.problem.n.size if self.problem.pairing == "halves" else 0
        return math.gcd(repeats, self.width, second_half) % BOX_SIDE == 0

    @property
    def _most_sums(self) -> int:
        """The limit on a thread's sums.

        Mirroring, staging single bytes and most epilogues lower it, since they take registers too.
        """
        problem, epilogue = self.problem, self.problem.epilogue
        stages_bytes = self.aligned_result and (
            problem.element_bytes("c") == 1 or problem.stores_fp8
        )
        if problem.scaling or problem.gram or stages_bytes or problem.scales_rows:
            return 128
        if epilogue is None:
            return 192
        if epilogue.cost > LONG_EPILOGUE:
            return 64
        loads = [operand for operand in epilogue.operands if not operand.is_scalar]
        is_light = len(loads) <= 1 and not any(x.is_whole for x in loads) and epilogue.cost <= 16
        is_plain = self.aligned_result and not problem.grouping and len(epilogue.results) <= 2
        return 192 if is_light and is_plain else 128

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def most_clusters(self) -> int:
        return max(1, self.device.multiprocessors // self.cluster)

    @property
    def clusters(self) -> int:
        """The fewest clusters that add no wave. More would only contend for L2 and for power."""
        most = min(self.cluster_tiles, self.most_clusters)
        if self.problem.grouping or self.problem.sums_pairs:  # their tiles take uneven times
            return most
        return ceil_div(self.cluster_tiles, ceil_div(self.cluster_tiles, most))

    @property
    def _loaded_bytes(self) -> int:
        boxes = self.parts * ceil_div(self.tile_m + self.tile_n, BOX_SIDE)
        return boxes * _BOX_BYTES + narrow.scale_bytes(self.problem, self.tile_m, self.tile_n)

    @property
    def _stage_bytes(self) -> int:
        return round_up(self._loaded_bytes, _SWIZZLE_PERIOD_BYTES) + _BARRIER_BYTES

    @property
    def stores_boxes(self) -> bool:
        """Whether the copy engine stores the results."""
        return self.aligned_result and not self.problem.permutes

    @property
    def _store_bytes(self) -> int:
        """The scratch that a warp's stores need."""
        if self.problem.permutes:
            return tile_grid.STAGED_BYTES
        unaligned = 8 * (512 + max(16, 8 * self.problem.element_bytes("c")))
        return 2 * WARP_ROWS * _LINE_BYTES if self.aligned_result else unaligned

    @property
    def _warp_scratch_bytes(self) -> int:
        return self.warp_bytes or self._store_bytes

    @property
    def _scratch_bytes(self) -> int:
        return _CONSUMER_WARPS * self._warp_scratch_bytes + _BARRIER_BYTES

    @property
    def stages(self) -> int:
        room = self.device.shared_bytes - self._scratch_bytes
        return min(_MAX_STAGES, room // self._stage_bytes)

    @property
    def shared_bytes(self) -> int:
        """A block's shared memory. The kernel asserts that this is the size of its storage."""
        return self.stages * self._stage_bytes + self._scratch_bytes

    @property
    def multiplying_cycles(self) -> float:
        """The cycles that the tensor cores take for one K block of one tile."""
        products = self.parts * (self.parts + 1) // 2
        return products * self.tile_m * self.tile_n * BOX_SIDE / _PRODUCTS_PER_CYCLE

    @property
    def cycles(self) -> float:
        """Estimated cycles, with weights fitted to Hopper timings across shapes and tilings."""
        a, b = _line_layouts(self.problem)
        lines = a.fetched(self.tile_m) / self.cluster_n + b.fetched(self.tile_n) / self.cluster_m
        return self._cycles(lines * self.parts, self.cluster_tiles * self.cluster)

    @property
    def least_cycles(self) -> float:
        """For a tiling with no clusters: a lower bound on `cycles` for all of its `_options`."""
        a, b = _line_layouts(self.problem)
        rows, columns = a.fetched(self.tile_m), b.fetched(self.tile_n)
        # At best a cluster shares the larger operand, and keeps twice as many blocks loading.
        lines = rows + columns - max(rows, columns) / 2
        whole = self._cycles(lines, 2 * self.cluster_tiles)
        if (splits := self._most_splits) < 2:
            return whole
        return min(whole, _LAUNCH_CYCLES + self.k_blocks / splits * self._k_block_cycles(lines))

    def _k_block_cycles(self, lines: float) -> float:
        overlapped = soft_max(self.multiplying_cycles, 2 * lines, power=4)
        if self.problem.multiplies_codes:
            overlapped = soft_max(overlapped, self._scaling_cycles, power=4)
        return overlapped + 0.2 * (self.tile_m + round_up(self.tile_n, BOX_SIDE))

    @property
    def _scaling_cycles(self) -> float:
        """For one K block of codes: the time for one consumer to multiply and then scale."""
        codes = self.problem.b.narrow
        assert codes is not None
        each = (1 if self.scales_by_box else 2.5) + (0 if codes.code.exponent_bits else 1)
        scaling = self.tile_m // BOX_SIDE * (_CHAIN_LATENCY_CYCLES + each * self.tile_n / 2)
        return (self.multiplying_cycles + scaling) / (1 if self.ping_pong else 2)

    def _cycles(self, lines: float, block_tiles: int) -> float:
        """A block loads `lines` for each K block. The blocks take `block_tiles` tiles in all."""
        boxed_n, k_block = round_up(self.tile_n, BOX_SIDE), self._k_block_cycles(lines)
        # An unaligned row takes as long to store whatever its length.
        epilogue = self.tile_m * (0.055 * boxed_n if self.aligned_result else 27)
        epilogue *= 3 if self.problem.gram else 1
        # Ping-pong hides most of each epilogue but the last.
        each_tile, once = (0.25 * epilogue, epilogue) if self.ping_pong else (epilogue, 0)
        if fused := self.problem.epilogue:
            steps = self.tile_m * self.width * _instructions(fused) / INSTRUCTIONS_PER_CYCLE
            each_tile *= len(fused.results)
            unhidden = max(0.25 * steps, 1.5 * steps - self.k_blocks * k_block)
            each_tile += unhidden if self.ping_pong else steps
        if self.cluster > 1:  # its blocks hold each other up
            each_tile, once = each_tile + 400, once + 1500

        waves = self.waves
        computing = waves * (self.k_blocks * k_block + each_tile) + once
        if self.ping_pong and len(self.problem.result_dtypes) > 1:
            # Timed, such a kernel keeps up with XLA's product alone, even in small tiles.
            computing -= 0.05 * max(0, computing - COOL_CYCLES)
        elif self.parts == 1 and self.tile_m * self.tile_n <= 128 * 128:
            # Small tiles load more for each product, and that power comes out of the clock rate.
            computing += 0.05 * max(0, computing - COOL_CYCLES)
        moving = self._moving_cycles(block_tiles / waves) + 0.3 * waves * self.k_blocks * lines
        return soft_max(computing, moving, power=6) + self._adding_cycles

    def _moving_cycles(self, busy_blocks: float) -> float:
        rate = min(_MEMORY_BYTES_PER_CYCLE, _BLOCK_BYTES_PER_CYCLE * busy_blocks)
        return self.problem.bytes / rate

    @property
    def _adding_cycles(self) -> float:
        """Of the pass that adds up the parts of shared sums."""
        if self.splits == 1:
            return 0
        return _LAUNCH_CYCLES + self.problem.buffer_bytes("c") / _MEMORY_BYTES_PER_CYCLE

    @property
    def _most_splits(self) -> int:
        idle = self.device.multiprocessors // (self.cluster_tiles * self.cluster)
        return min(idle, self.k_blocks // _LEAST_SPLIT_BLOCKS)

    def with_partial_sums(self) -> "Tiling | None":
        """The same tiles with each sum split among the idle multiprocessors, if it can be."""
        problem, splits = self.problem, self._most_splits
        if splits < 2 or not tile_grid.may_share_sums(problem):
            return None
        partial, aligned = _in_parts(problem, splits)
        return dataclasses.replace(self, problem=partial, aligned_result=aligned, splits=splits)


@functools.lru_cache(maxsize=16)
def _in_parts(problem: Problem, splits: int) -> tuple[Problem, bool]:
    """The problem with partial results as its outermost axis, and whether they are aligned."""
    partial = tile_grid.in_parts(problem, splits)
    return partial, layout.is_mappable(partial, "c")


@functools.lru_cache(maxsize=16)
def _instructions(epilogue: Epilogue) -> int:
    return epilogue.cost + _FURTHER_LOAD_INSTRUCTIONS * max(0, epilogue.whole_loads - 1)
