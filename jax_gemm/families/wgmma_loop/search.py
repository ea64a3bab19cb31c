"""Lists the legal configurations of the Hopper main loop, and finds the likely fastest."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

from jax_gemm.families.wgmma_loop import layout
from jax_gemm.families.wgmma_loop.reducing_tiling import ReducingTiling
from jax_gemm.families.wgmma_loop.tiling import Tiles, Tiling
from jax_gemm.families.wgmma_loop.widening_tiling import WideningTiling
from jax_gemm.model.device import Device
from jax_gemm.model.problem import Problem

_ROUNDING = 1 + 1e-9  # by which a computed lower bound may be too high


def tiling_class(problem: Problem) -> type[Tiling]:
    if problem.reduces:
        return ReducingTiling
    return WideningTiling if problem.widens_codes else Tiling


def tiling_of(problem: Problem, device: Device, tiles: Tiles) -> Tiling:
    if tiles.both_triangles:
        problem = dataclasses.replace(problem, gram=False)
    tiling = tiling_class(problem)(problem, device, layout.has_aligned_result(problem), *tiles[:5])
    tiling = (tiles.shares_sums and tiling.with_partial_sums()) or tiling
    return dataclasses.replace(tiling, aligned_result=False) if tiles.plain_stores else tiling


class _Option(NamedTuple):
    """These sort by their cycles. In a tie, whole sums come first, and then the first listed."""

    cycles: float
    order: tuple[bool, int, int]
    tiles: Tiles
    tiling: Tiling


def _unclustered(problem: Problem, device: Device) -> list[Tiling]:
    aligned = layout.has_aligned_result(problem)
    # Both triangles of a Gram product come out the same, and may take no longer than one.
    posed = dict.fromkeys((problem, dataclasses.replace(problem, gram=False)))
    kind = tiling_class(problem)
    return [kind(x, device, aligned, *tile, 1, 1) for x in posed for tile in kind.tiles]


@functools.lru_cache(maxsize=16)
def has_a_tiling(problem: Problem, device: Device) -> bool:
    return any(x.is_legal for x in _unclustered(problem, device))


def _options(problem: Problem, number: int, alone: Tiling) -> Iterator[_Option]:
    """The legal configurations with the tile of `alone`, which has this number in the listing."""
    tile, both_triangles = (alone.tile_m, alone.tile_n, alone.ping_pong), alone.problem != problem
    for place, cluster in enumerate(alone.legal_clusters):
        whole = type(alone)(alone.problem, alone.device, alone.aligned_result, *tile, *cluster)
        for shares_sums, tiling in ((False, whole), (True, whole.with_partial_sums())):
            if tiling:
                tiles = Tiles(*tile, *cluster, shares_sums, both_triangles)
                yield _Option(tiling.cycles, (shares_sums, number, place), tiles, tiling)


@functools.lru_cache(maxsize=16)
def ranked(problem: Problem, device: Device) -> dict[Tiles, Tiling]:
    """Each legal configuration with its tiling, the likely fastest first."""
    listed = enumerate(_unclustered(problem, device))
    options = (x for number, alone in listed for x in _options(problem, number, alone))
    return {x.tiles: x.tiling for x in sorted(options)}


@functools.lru_cache(maxsize=16)
def fastest(problem: Problem, device: Device) -> tuple[Tiles, Tiling]:
    """The first of `ranked`, found without scoring the tiles that are sure to be slower."""
    listed = enumerate(_unclustered(problem, device))
    scored: list[_Option] = []
    for least, number, alone in sorted((x.least_cycles, number, x) for number, x in listed):
        if scored and least > _ROUNDING * scored[0].cycles:
            break
        scored = sorted([*scored[:1], *_options(problem, number, alone)])
    return scored[0].tiles, scored[0].tiling
