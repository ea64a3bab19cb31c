"""The product of the parts on the main loop for sm_80 and up."""

import dataclasses
import functools

from jax_gemm.families.mma_loop import loop
from jax_gemm.families.mma_loop.tiling import DEPTHS, TILES, WARP_COLUMNS, Tiles, Tiling
from jax_gemm.families.parts import arguments, reducing
from jax_gemm.families.parts.source import Fields, kernel_source
from jax_gemm.families.split import product, scratch
from jax_gemm.model.device import Device
from jax_gemm.model.elements import CHUNK_BYTES
from jax_gemm.model.plan import Launch, Pointers, Words
from jax_gemm.model.problem import Problem

# The tensor cores of sm_80 to sm_89 truncate too much to keep a longer sum: see docs/accuracy.md.
_LONGEST_CHAIN = 4096


def _is_careful(problem: Problem, real: Problem, device: Device) -> bool:
    """For small results, where XLA is at its most accurate because it splits each sum."""
    is_small = arguments.tile_count(real, 128, WARP_COLUMNS) <= device.multiprocessors
    is_small |= product.has_few_sums(problem, device)
    is_free = not (real.batch_invariant or real.reduces)
    return real.highest and is_free and (is_small or real.n.size <= WARP_COLUMNS)


def tiling_of(problem: Problem, device: Device, tiles: Tiles, slow: bool) -> Tiling:
    real, parts = product.of_one_part(problem, slow), scratch.part_count(problem, slow)
    (batch,) = real.batch  # whose strides count matrices, and would make the lines seem unaligned
    return Tiling(
        dataclasses.replace(real, batch=(batch._replace(a=0, b=0),)),
        device,
        *tiles[:4],
        parts=parts,
        short_chains=parts > 1 or problem.k_size > _LONGEST_CHAIN,
        compensated=_is_careful(problem, real, device) and not slow,
        warp_bytes=product.warp_bytes(WARP_COLUMNS) + problem.reduces * reducing.WARP_BYTES,
    )


@functools.lru_cache(maxsize=16)
def ranked(problem: Problem, device: Device, slow: bool) -> list[Tiles]:
    """The likely fastest first. All add the same terms in the same order."""
    # Each sum's epilogue or mirror image is unrolled, and so slow to compile.
    most_rows = 32 if problem.epilogue or problem.gram else 64
    listed = (Tiles(*tile, depth) for tile in TILES if tile[2] <= most_rows for depth in DEPTHS)
    options = {tiles: tiling_of(problem, device, tiles, slow) for tiles in listed}
    return sorted((x for x in options if options[x].is_legal), key=lambda x: options[x].cycles)


def loads(tiling: Tiling) -> dict[str, float]:
    return {"mma cycles": tiling.cycles}


def launch(problem: Problem, tiling: Tiling, slow: bool) -> Launch:
    a, b = scratch.operands_of(problem)
    config: Fields = {
        **loop.config(tiling),
        **product.config(problem, slow),
        **{"kAKMajor": a.k_major, "kBKMajor": b.k_major},
        **dict.fromkeys(("ALines", "BLines"), loop.lines(CHUNK_BYTES, has_whole_pieces=True)),
    }
    operands = (
        Pointers((a.positions[0], b.positions[0], None)),
        Words((problem.k_size, *a.loader_words(), *b.loader_words())),
    )
    source = kernel_source("split/mma_product.cuh", problem, config, loop.PREAMBLE)
    return loop.launch(tiling, source, (*operands, *product.result_arguments(problem)))
