"""The tilings of the Hopper main loop for a b that is widened, which it computes transposed."""

from jax_gemm.families.parts import widening
from jax_gemm.families.parts.tile_grid import STAGED_BYTES
from jax_gemm.families.wgmma_loop.layout import WIDENED_DEPTH_BYTES
from jax_gemm.families.wgmma_loop.tiling import Tiling

# Eight warps of 32 columns each. The rows are wgmma's N, so there may be few.
TILES = tuple((rows, 256, False) for rows in (128, 96, 64, 48, 32, 16))


class WideningTiling(Tiling):
    depth_bytes = WIDENED_DEPTH_BYTES
    tiles = TILES
    cluster_shapes = ((1, 1),)

    @property
    def is_legal(self) -> bool:
        return self.tile_m <= self._most_sums

    @property
    def stores_boxes(self) -> bool:
        return False

    @property
    def steps_a_round(self) -> int:
        return 2

    @property
    def _depth(self) -> int:
        return self.depth_bytes // self.problem.element_bytes("a")

    @property
    def _loaded_bytes(self) -> int:
        of_b = widening.stage_bytes(self.problem, self.width, self._depth)
        return self.tile_m * self.depth_bytes + of_b

    @property
    def _store_bytes(self) -> int:
        return STAGED_BYTES

    @property
    def _most_splits(self) -> int:
        """The last part of a shared sum may have whole blocks of padding."""
        if widening.padding_may_overflow(self.problem):
            return 1
        return min(self.device.multiprocessors // self.cluster_tiles, self.k_blocks // 2)

    @property
    def cycles(self) -> float:
        return self.waves * (self.k_blocks * (500 + 12 * self.tile_m) + 2000)

    @property
    def least_cycles(self) -> float:
        return 0
