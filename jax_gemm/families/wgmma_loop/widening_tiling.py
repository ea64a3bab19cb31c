"""The tilings of the Hopper main loop for a b that is widened, which it computes transposed."""

import math

from jax_gemm.families.parts import widening
from jax_gemm.families.parts.tile_grid import STAGED_BYTES
from jax_gemm.families.wgmma_loop import layout
from jax_gemm.families.wgmma_loop.layout import BOX_SIDE
from jax_gemm.families.wgmma_loop.tiling import COOL_CYCLES, INSTRUCTIONS_PER_CYCLE, Tiling
from jax_gemm.model.narrow import Narrow

# Eight warps of 32 columns each. The rows are wgmma's N, so there may be few.
TILES = tuple((rows, 256, False) for rows in (128, 96, 64, 48, 32, 16))

# These are fitted to timings of 473 tilings on an H200, of which nine in ten they give within 15%.
_K_BLOCK_CYCLES = 650
_CYCLES_AN_INSTRUCTION = 2.6  # for one instruction on each code in a line of the tile
_TILE_CYCLES, _ROW_CYCLES = 900, 72
_UNHIDDEN_MULTIPLYING = 1.07


class WideningTiling(Tiling):
    depth_bytes = 256  # so that lines of codes along k are not too short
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
        """Longer rounds were timed to be faster, but for a few dense rows by an N-major b."""
        problem = self.problem
        gains = self.tile_m >= BOX_SIDE or problem.groups_rows or layout.is_k_major(problem, "b")
        has_room = self.tile_m < TILES[0][0] or self._codes.factors * self._codes.factor_bytes <= 2
        return 4 if gains and has_room and problem.dtype != "float32" else 2

    @property
    def _codes(self) -> Narrow:
        assert self.problem.b.narrow is not None
        return self.problem.b.narrow

    @property
    def _loaded_bytes(self) -> int:
        of_b = widening.stage_bytes(self.problem, self.width, self.depth)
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
    def multiplying_cycles(self) -> float:
        return super().multiplying_cycles * self.depth_bytes / Tiling.depth_bytes

    @property
    def _computing_cycles(self) -> float:
        problem = self.problem
        instructions = self.depth * widening.instructions(self._codes, problem.dtype)
        k_block = math.hypot(
            _K_BLOCK_CYCLES + _CYCLES_AN_INSTRUCTION * instructions,
            _UNHIDDEN_MULTIPLYING * self.multiplying_cycles,
        )
        steps = problem.epilogue.cost if problem.epilogue else 0
        each_row = _ROW_CYCLES + self.width * steps / INSTRUCTIONS_PER_CYCLE
        return self.waves * (self.k_blocks * k_block + _TILE_CYCLES + self.tile_m * each_row)

    @property
    def loads(self) -> dict[str, float]:
        """For `estimates.Work`, but for the bytes."""
        hot = self.waves * self.k_blocks * self.multiplying_cycles - COOL_CYCLES
        return {"cycles": self._computing_cycles, "cycles at the power limit": max(0, hot)}

    @property
    def cycles(self) -> float:
        return self._computing_cycles + self._adding_cycles

    @property
    def least_cycles(self) -> float:
        return 0  # there are too few tiles for a bound to be worth its cost
