"""The tilings of the Hopper main loop for a product whose rows are reduced."""

from jax_gemm.families.parts import reducing
from jax_gemm.families.parts.source import Fields
from jax_gemm.families.parts.tile_grid import LONG_EPILOGUE, WARP_ROWS, soft_max
from jax_gemm.families.wgmma_loop.layout import BOX_SIDE
from jax_gemm.families.wgmma_loop.tiling import STEPS_A_BLOCK, Tiling
from jax_gemm.model.integers import ceil_div

_INSTRUCTIONS_PER_CYCLE = 110
_UNSCALING = 4  # `split`'s instructions for each element, with its guard's
_TILE_CYCLES, _RUN_CYCLES = 700, 500
_CLUSTER_CYCLES, _CLUSTER_TILE_CYCLES = 1500, 100  # its blocks hold each other up


class ReducingTiling(Tiling):
    # The compiler would not unroll two slabs a consumer, and so would keep their sums in memory.
    tiles = tuple((128, width, False) for width in range(256, 0, -BOX_SIDE))
    cluster_shapes = ((2, 1), (1, 1))

    @property
    def is_legal(self) -> bool:
        assert self.problem.epilogue is not None
        sums, most = self.tile_n // 2, reducing.most_sums(self.problem)
        if self.parts > 1 and self.steps == STEPS_A_BLOCK:  # its chains take registers too
            most //= 2
        most = min(most, 64) if self.problem.epilogue.cost > LONG_EPILOGUE else most
        return sums <= max(most, 32) and self.stages > 1

    @property
    def steps(self) -> int:
        """Up to two are one chain of `split`'s, which needs no sums of its own."""
        sum_bytes = self.problem.k_size * self.problem.element_bytes("a")
        needed = ceil_div(sum_bytes * STEPS_A_BLOCK, self.depth_bytes)
        return needed if needed <= 2 else STEPS_A_BLOCK

    @property
    def held_tiles(self) -> int:
        return super().stages // self.k_blocks

    @property
    def stages(self) -> int:
        return self.held_tiles * self.k_blocks or super().stages

    @property
    def lead(self) -> int:
        """In a sum that the stages cannot hold, it was timed to help only `split`."""
        return self.k_blocks if self.held_tiles else int(self.parts > 1)

    @property
    def stores_boxes(self) -> bool:
        return False

    @property
    def _warp_scratch_bytes(self) -> int:
        """With the operands that ffi/kernels/loops/held_operands.cuh copies there."""
        assert self.problem.epilogue is not None
        arrays = [x for x in self.problem.epilogue.operands if not x.is_scalar]
        rows = sum(x.is_row_of(self.problem.n.size) for x in arrays)
        columns = sum(not x.walk[-1][1] for x in arrays)
        held = 4 * (rows * self.width + columns * WARP_ROWS)
        return (self.warp_bytes or 0) + reducing.WARP_BYTES + held

    def reducing_config(self) -> Fields:
        return {**super().reducing_config(), "kHoldsOperands": True}

    @property
    def multiplying_cycles(self) -> float:
        return super().multiplying_cycles * self.steps / STEPS_A_BLOCK

    def _cycles(self, lines: float, block_tiles: int) -> float:
        if self.held_tiles:
            spared = 1 - min(1, self.held_tiles / self.runs.length)
            lines -= spared * self.parts * self.tile_m
        each = reducing.instructions(self.problem) + _UNSCALING * (self.warp_bytes is not None)
        epilogue = _TILE_CYCLES + self.tile_m * self.width * each / _INSTRUCTIONS_PER_CYCLE
        k_block = self._k_block_cycles(lines * self.steps / STEPS_A_BLOCK)
        # The epilogue runs beside the K blocks by which one consumer leads.
        tile = (self.k_blocks - self.lead) * k_block + soft_max(self.lead * k_block, epilogue, 2)
        tile += _CLUSTER_TILE_CYCLES * (self.cluster > 1)
        computing = self.waves * tile + self.storing_waves * _RUN_CYCLES + epilogue / 2
        moving = self._moving_cycles(block_tiles / self.storing_waves)
        return soft_max(computing, moving, power=6) + _CLUSTER_CYCLES * (self.cluster > 1)

    @property
    def least_cycles(self) -> float:
        return 0  # there are too few tiles for a bound to be worth its cost
