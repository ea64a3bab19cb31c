"""The guard's verdicts, and the float64 product that takes the tiles that it refuses."""

import dataclasses
import functools
from typing import NamedTuple

from jax_gemm.families.mma_loop import loop
from jax_gemm.families.mma_loop.tiling import DEPTHS, TILES, Tiling
from jax_gemm.families.parts import arguments, strips
from jax_gemm.families.parts.source import Fields, configured, kernel_source
from jax_gemm.families.residue.planes import Planes
from jax_gemm.model.device import Device
from jax_gemm.model.plan import Kernel, Launch, Pointers, Words

_THREADS = 256
_WORD_BYTES = 4
_MOST_WARP_ROWS = 32


class Verdicts(NamedTuple):
    """There is one for each tile of the float64 product."""

    tiling: Tiling
    most_refused: int = 0

    @property
    def every_tile(self) -> int:
        """With those above a Gram product's diagonal, which are not judged."""
        return self.tiling.problem.batch_size * self.tiling.rows * self.tiling.columns

    @property
    def scratch_bytes(self) -> int:
        return _WORD_BYTES * (2 + self.tiling.cluster_tiles + self.every_tile)

    def words(self) -> tuple[int, ...]:
        """As VerdictLayout has them."""
        tiling = self.tiling
        return tiling.cluster_tiles, self.most_refused, tiling.rows, tiling.columns

    def config(self, planes: Planes) -> Fields:
        return {
            "kTileRows": self.tiling.tile_m // planes.a.parts,
            "kTileColumns": self.tiling.tile_n // planes.b.parts,
        }


def words_of(verdicts: Verdicts | None) -> tuple[int, ...]:
    """Integers have no guard."""
    return verdicts.words() if verdicts else (0, 0, 0, 0)


@functools.lru_cache(maxsize=32)
def float64_tiling(planes: Planes, device: Device) -> Tiling:
    problem = planes.problem
    # Each sum's epilogue or mirror image takes registers.
    most_rows = _MOST_WARP_ROWS // (2 if problem.last_steps else 1)
    listed = (
        Tiling(planes.of_real_lines, device, *tile, depth, warp_bytes=0)
        for tile in TILES
        for depth in DEPTHS
        if tile[2] <= most_rows
    )
    return min((x for x in listed if x.is_legal), key=lambda x: x.cycles)


def judging(planes: Planes, verdicts: Verdicts, device: Device) -> Launch:
    config: Fields = {
        **planes.config(),
        **verdicts.config(planes),
        "kGram": planes.problem.gram,
        "kThreads": _THREADS,
        "A": {"kParts": planes.a.parts},
        "B": {"kParts": planes.b.parts},
    }
    return Launch(
        Kernel(configured("residue/guard.cuh", config), device.architecture),
        device.compiled_for,
        (
            *(Pointers((side.positions.parts,)) for side in (planes.a, planes.b)),
            Words(planes.target_words()),
            Words((planes.problem.k_size,)),
            Pointers((planes.verdicts_position,)),
            Words(verdicts.words()),
        ),
        blocks=verdicts.every_tile,
        threads=_THREADS,
    )


def float64_product(planes: Planes, verdicts: Verdicts) -> Launch:
    problem, tiling, sides = planes.problem, verdicts.tiling, (planes.a, planes.b)
    # The cut has conjugated the lines. Those of a Gram product's b are a's.
    as_cut = dataclasses.replace(
        problem,
        a=problem.a._replace(conjugated=False),
        b=problem.b._replace(conjugated=problem.gram),
    )
    config: Fields = {**loop.config(tiling), **strips.config(as_cut), "In": "double"}
    return loop.launch(
        tiling,
        kernel_source("residue/ieee.cuh", planes.whole, config, loop.PREAMBLE),
        (
            Pointers((*(side.positions.planes for side in sides), None)),
            Words((planes.depth, *(x for side in sides for x in side.loader_words(is_plain=True)))),
            arguments.epilogue_buffers(problem),
            Words(planes.target_words()),
            Pointers((planes.verdicts_position,)),
            Words(verdicts.words()),
        ),
    )
