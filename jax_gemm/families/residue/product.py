"""The products of the planes, on the GPU's own main loop: see residue/product_parts.cuh."""

import functools

from jax_gemm.families import hopper
from jax_gemm.families.mma_loop import loop as mma_loop
from jax_gemm.families.mma_loop import tiling as mma_tiling
from jax_gemm.families.parts import loop_product
from jax_gemm.families.parts.estimates import Work
from jax_gemm.families.parts.source import Fields, kernel_source
from jax_gemm.families.parts.tile_grid import WARP_ROWS, innermost_first
from jax_gemm.families.residue.guard import Verdicts, words_of
from jax_gemm.families.residue.moduli import tables
from jax_gemm.families.residue.planes import Planes, Side
from jax_gemm.families.wgmma_loop import layout, search
from jax_gemm.families.wgmma_loop import loop as wgmma_loop
from jax_gemm.families.wgmma_loop import tiling as wgmma_tiling
from jax_gemm.model.device import Device
from jax_gemm.model.plan import Argument, Launch, Pointers, TensorMap, Words
from jax_gemm.model.problem import Problem

Tiles = wgmma_tiling.Tiles | mma_tiling.Tiles
Tiling = wgmma_tiling.Tiling | mma_tiling.Tiling


@functools.lru_cache(maxsize=16)
def ranked(planes: Planes, device: Device) -> list[Tiles]:
    """The likely fastest first. All give the same bits."""
    if device.is_hopper:
        return list(search.ranked(planes.as_costed, device))
    options = mma_tiling.options(planes.as_costed, device, in_place=False)
    return [tiles for tiles, _ in sorted(options, key=lambda option: option[1].cycles)]


def fastest(planes: Planes, device: Device) -> Tiles:
    if device.is_hopper:
        return search.fastest(planes.as_costed, device)[0]
    return ranked(planes, device)[0]


def tiling_of(of_bytes: Problem, device: Device, tiles: Tiles) -> Tiling:
    if isinstance(tiles, wgmma_tiling.Tiles):
        return search.tiling_of(of_bytes, device, tiles)
    return mma_tiling.tiling_of(of_bytes, device, tiles)


def work(planes: Planes, device: Device, tiles: Tiles) -> Work:
    tiling = tiling_of(planes.as_costed, device, tiles)
    if isinstance(tiling, wgmma_tiling.Tiling):
        return hopper.main_work(tiling.problem, tiling)
    return Work("mma", {"mma cycles": tiling.cycles, "bytes": tiling.problem.bytes})


def _tensor_map(side: Side) -> TensorMap:
    line, plane, _ = side.strides(is_plain=False)
    outer = [(side.lines, line), (side.matrices * side.count, plane)]
    box = (layout.SWIZZLE_BYTES, layout.BOX_SIDE)
    plain = layout.plain_map(side.positions.planes, 1, side.planes.depth, outer, box)
    return plain._replace(swizzle_bytes=layout.SWIZZLE_BYTES)


def _loader_words(side: Side) -> tuple[int, ...]:
    """The same for the mma loop, as OperandLayout has them."""
    line, plane, _ = side.strides(is_plain=False)
    return side.lines, line, 0, plane, 0, 0


def launch(planes: Planes, verdicts: Verdicts | None, device: Device, tiles: Tiles) -> Launch:
    tiling = tiling_of(planes.of_bytes, device, tiles)
    sums, sides = tiling.problem, (planes.a, planes.b)
    config: Fields = {
        **planes.config(),
        "kSwapsParts": planes.problem.gram and planes.shares_scale,
        "kEvenColumns": True,
        "A": {"kPlanes": planes.a.count},
        "B": {"kPlanes": planes.b.count},
    }
    strided = (sums.m.size, sums.n.size, sums.m.c, *innermost_first([sums.batch[0].c], 0))
    arguments: tuple[Argument, ...] = (
        Pointers((planes.sums_position, None)),
        Pointers((planes.verdicts_position,)),
        Words((*planes.target_words(), *strided, *words_of(verdicts))),
    )
    if isinstance(tiling, wgmma_tiling.Tiling):
        preamble = f"{tables(planes.moduli)}\n{wgmma_loop.preamble(tiling)}"
        config = {**wgmma_loop.config(tiling), **config}
        source = kernel_source("residue/wgmma_product.cuh", sums, config, preamble)
        result = layout.tensor_map(sums, "c", WARP_ROWS)._replace(buffer=planes.sums_position)
        return wgmma_loop.launch(tiling, source, (*map(_tensor_map, sides), result, *arguments))
    preamble = f"{tables(planes.moduli)}\n{mma_loop.PREAMBLE}"
    config = {**mma_loop.config(tiling), **loop_product.staged_store_config(sums), **config}
    operands = (
        Pointers((*(side.positions.planes for side in sides), None)),
        Words((planes.depth, *_loader_words(planes.a), *_loader_words(planes.b))),
    )
    source = kernel_source("residue/mma_product.cuh", sums, config, preamble)
    return mma_loop.launch(tiling, source, (*operands, *arguments))
