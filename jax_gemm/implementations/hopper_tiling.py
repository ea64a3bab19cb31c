"""Lists the tilings of the Hopper main loop, scores them, and derives the rest from the best."""

import dataclasses
import math
from collections.abc import Iterator

from jax_gemm.device import Device
from jax_gemm.elements import ELEMENTS
from jax_gemm.problem import Problem, ceil_div

BOX_SIDE = 64
WARP_ROWS = 16
_BOX_BYTES = BOX_SIDE * BOX_SIDE * 2
_BARRIER_BYTES = 16  # for each stage, and for the consumers' turns
_CONSUMER_WARPS = 8
_MAX_STAGES = 8

# Rows, columns, and whether the consumers take alternate tiles. A thread holds at most 192 sums.
TILES = (
    *((128, width, False) for width in range(256, 63, -16)),
    *((256, width, False) for width in (192, 160, 128, 96, 64)),
    *((128, width, True) for width in range(192, 63, -16)),
    *((64, width, True) for width in (256, 192, 128, 64)),
)
CLUSTERS = ((2, 1), (1, 2), (1, 1))

# What one multiprocessor gets through in a cycle while all are busy.
_PRODUCTS_PER_CYCLE = 4096
_L2_BYTES_PER_CYCLE = 60


@dataclasses.dataclass(frozen=True)
class Tiling:
    problem: Problem
    device: Device
    aligned_result: bool
    tile_m: int
    tile_n: int
    ping_pong: bool
    cluster_m: int
    cluster_n: int

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def rows(self) -> int:
        return ceil_div(self.problem.m.size, self.tile_m * self.cluster_m)

    @property
    def columns(self) -> int:
        return ceil_div(self.problem.n.size, self.tile_n * self.cluster_n)

    @property
    def cluster_tiles(self) -> int:
        return self.problem.batch_size * self.rows * self.columns

    @property
    def clusters(self) -> int:
        return min(self.cluster_tiles, max(1, self.device.multiprocessors // self.cluster))

    @property
    def k_blocks(self) -> int:
        return ceil_div(self.problem.k_size, BOX_SIDE)

    @property
    def band_rows(self) -> int:
        """The height, in cluster tiles, at which one wave covers a square of the result."""
        aspect = self.tile_n * self.cluster_n / (self.tile_m * self.cluster_m)
        return max(1, min(self.rows, round(math.sqrt(self.clusters * aspect))))

    @property
    def _stage_bytes(self) -> int:
        return ceil_div(self.tile_m + self.tile_n, BOX_SIDE) * _BOX_BYTES + _BARRIER_BYTES

    @property
    def _scratch_bytes(self) -> int:
        unaligned = 8 * (512 + 8 * ELEMENTS[self.problem.out_dtype].bytes)
        per_warp = 2 * WARP_ROWS * 128 if self.aligned_result else unaligned
        return _CONSUMER_WARPS * per_warp + _BARRIER_BYTES

    @property
    def stages(self) -> int:
        room = self.device.shared_bytes - self._scratch_bytes
        return min(_MAX_STAGES, room // self._stage_bytes)

    @property
    def shared_bytes(self) -> int:
        """The kernel asserts that this is the size of its storage."""
        return self.stages * self._stage_bytes + self._scratch_bytes

    @property
    def cycles(self) -> float:
        multiply = self.tile_m * self.tile_n * BOX_SIDE / _PRODUCTS_PER_CYCLE
        loaded = 2 * BOX_SIDE * (self.tile_m / self.cluster_n + self.tile_n / self.cluster_m)
        # A narrow wgmma rereads its rows from shared memory more often.
        k_block = max(multiply * (1 + 16 / self.tile_n), loaded / _L2_BYTES_PER_CYCLE)
        # An unaligned row takes as long to store whatever its length, up to 256 columns.
        epilogue = self.tile_m * (self.tile_n if self.aligned_result else 512) / 32
        tile = self.k_blocks * k_block + (epilogue + 300) * (0.2 if self.ping_pong else 1)
        return ceil_div(self.cluster_tiles, self.clusters) * tile + 500 * self.cluster + epilogue


def tilings(problem: Problem, device: Device, aligned_result: bool) -> Iterator[Tiling]:
    for tile in TILES:
        for cluster in CLUSTERS:
            yield Tiling(problem, device, aligned_result, *tile, *cluster)


def best_tiling(problem: Problem, device: Device, aligned_result: bool) -> Tiling:
    return min(tilings(problem, device, aligned_result), key=lambda tiling: tiling.cycles)
