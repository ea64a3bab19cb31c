"""The guard of a residue product, and its verdicts."""

from typing import NamedTuple

from jax_gemm.families.mma_loop.tiling import Tiling
from jax_gemm.families.parts.source import Fields, configured
from jax_gemm.families.residue.planes import Planes
from jax_gemm.model.device import Device
from jax_gemm.model.integers import ceil_div
from jax_gemm.model.plan import Kernel, Launch, Pointers, Words

_WARPS = 4  # in a block, with a tile for each
_WORD_BYTES = 4


class Verdicts(NamedTuple):
    """There is one for each tile of the float64 product."""

    tiling: Tiling
    most_refused: int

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


def judging(planes: Planes, verdicts: Verdicts, device: Device) -> Launch:
    config: Fields = {
        **planes.config(),
        **verdicts.config(planes),
        "kGram": planes.problem.gram,
        "kThreads": 32 * _WARPS,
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
            Words((verdicts.every_tile,)),
            Pointers((planes.verdicts_position,)),
            Words(verdicts.words()),
        ),
        blocks=ceil_div(verdicts.every_tile, _WARPS),
        threads=32 * _WARPS,
    )
