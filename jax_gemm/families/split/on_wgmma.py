"""The product of the parts on Hopper's main loop."""

import functools
from typing import NamedTuple

from jax_gemm.families.parts.source import Fields, kernel_source
from jax_gemm.families.split import product, scratch
from jax_gemm.families.wgmma_loop import loop
from jax_gemm.families.wgmma_loop.layout import BOX_SIDE
from jax_gemm.families.wgmma_loop.search import tiling_class
from jax_gemm.families.wgmma_loop.tiling import Tiling
from jax_gemm.model.device import Device
from jax_gemm.model.plan import Launch
from jax_gemm.model.problem import Problem


class Width(NamedTuple):
    """The tiles of one route."""

    columns: int
    cluster_m: int
    cluster_n: int


def tiling_of(problem: Problem, device: Device, width: Width, slow: bool) -> Tiling:
    return tiling_class(problem)(
        product.of_one_part(problem, slow),
        device,
        True,
        *(128, width.columns, False, width.cluster_m, width.cluster_n),
        parts=scratch.part_count(problem, slow),
        warp_bytes=product.warp_bytes(width.columns),
    )


@functools.lru_cache(maxsize=16)
def ranked(problem: Problem, device: Device, slow: bool) -> list[Width]:
    """The likely fastest first. They are all careful or all not, and so equally accurate."""
    # With several parts a thread holds several sums an element. Mirroring is slow to compile.
    has_parts = scratch.part_count(problem, slow) > 1
    widest = 128 if has_parts or problem.epilogue else 192 if problem.gram else 256
    if problem.reduces:  # its tilings say which are too wide
        widest = 256
    clusters = tiling_class(problem).cluster_shapes
    widths = (Width(x, *cluster) for x in range(widest, 0, -BOX_SIDE) for cluster in clusters)
    options = {width: tiling_of(problem, device, width, slow) for width in widths}
    options = {width: x for width, x in options.items() if not problem.reduces or x.is_legal}
    # Careful tiles are slow, so only for one wave, or where wider ones would be half empty.
    has_few_sums = product.has_few_sums(problem, device)
    careful = [
        width
        for width, x in options.items()
        if _is_careful(x)
        and (has_few_sums or x.cluster_tiles == x.clusters or x.columns * x.cluster_n == 1)
    ]
    plain = [width for width, x in options.items() if not _is_careful(x)]
    return sorted(careful or plain, key=lambda width: options[width].cycles)


def _is_careful(tiling: Tiling) -> bool:
    """The narrowest tiles have the registers for shorter chains, and for compensated sums.

    They serve small results, where XLA is at its most accurate because it splits each sum.
    """
    problem = tiling.problem
    is_free = not (problem.batch_invariant or problem.reduces)
    return problem.highest and tiling.tile_n == BOX_SIDE and is_free


def loads(tiling: Tiling) -> dict[str, float]:
    cycles = "careful cycles" if _is_careful(tiling) else "cycles"
    return {cycles: tiling.cycles, "columns": tiling.storing_waves * tiling.tile_n}


def launch(problem: Problem, tiling: Tiling, slow: bool) -> Launch:
    careful = _is_careful(tiling) and not slow  # whose data is promised only the bound
    config: Fields = {
        **loop.config(tiling),
        **product.config(problem, slow),
        "kABatchMask": 3,
        "kBBatchMask": 3,
        "kChains": 4 if careful else 1 + (problem.highest or problem.batch_invariant),
        "kCompensated": careful,
    }
    maps = (operand.tensor_map(BOX_SIDE) for operand in scratch.operands_of(problem))
    source = kernel_source("split/wgmma_product.cuh", problem, config, loop.preamble(tiling))
    return loop.launch(tiling, source, (*maps, *product.result_arguments(problem)))
