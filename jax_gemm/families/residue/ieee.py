"""The float64 product that takes the tiles that the guard refuses."""

import dataclasses
import functools
import math
from typing import NamedTuple

from jax_gemm.families.mma_loop import loop
from jax_gemm.families.mma_loop.tiling import DEPTHS, TILES, Tiling
from jax_gemm.families.parts import arguments, copied_batch, strips
from jax_gemm.families.parts.source import Fields, kernel_source
from jax_gemm.families.residue.guard import Verdicts
from jax_gemm.families.residue.planes import Planes, Side
from jax_gemm.model.device import Device
from jax_gemm.model.elements import CHUNK_BYTES
from jax_gemm.model.integers import ceil_div
from jax_gemm.model.plan import Launch, Pointers, Words
from jax_gemm.model.problem import Axis

_MOST_WARP_ROWS = 32
_FINE_TILES = ((32, 64, 16), (16, 64, 16))
_HOPPER_SHARE = 0.86  # of the loop's estimated cycles, that it was timed at
_SLOW_UNITS_BUSY = 0.95  # assumed
_OFFSET_STRIDES = (1, 2**30, 0)  # a matrix's offset reaches the loader as two batch indices


class _Lines(NamedTuple):
    """Where the main loop finds an operand's real lines. Distances are in bytes."""

    position: int
    is_k_major: bool
    pitch: int
    origin: int
    batch_strides: list[int]
    is_conjugated: bool  # they have yet to be


def _in_place(side: Side) -> _Lines | None:
    """If they are aligned and contiguous one way. A complex line's parts are neighbours."""
    whole, buffer = side.planes.whole, side.buffer
    size, outer, (k,) = whole.element_bytes(buffer), whole.outer(buffer), whole.k
    is_k_major = outer.stride(buffer) != 1
    along, across = (k, outer) if is_k_major else (outer, k)
    batch = [axis.stride(buffer) * size for axis in whole.batch_loops]
    ends = (along.size * size, is_k_major * whole.whole_k * size)
    pitch, origin = across.stride(buffer) * size, side.planes.origin.stride(buffer) * size
    is_contiguous = along.stride(buffer) == 1 and not (is_k_major and side.parts > 1)
    if not is_contiguous or math.gcd(pitch, *ends, *batch) % CHUNK_BYTES:
        return None
    conjugated = whole.is_conjugated(buffer)
    return _Lines(side.source_position, is_k_major, pitch, origin, batch, conjugated)


def _lines(side: Side) -> _Lines:
    """The cut conjugates what it copies. The copy of a Gram product's b is that of a."""
    problem, (_, pitch, matrix) = side.planes.problem, side.strides(is_plain=True)
    batch = [matrix * axis.stride(side.buffer) for axis in copied_batch.counting_axes(problem)]
    is_image = problem.gram and side.buffer == "b"
    return _in_place(side) or _Lines(side.positions.planes, True, pitch, 0, batch, is_image)


def copied_sides(planes: Planes) -> list[Side]:
    return [side for side in planes.stored_sides if not _in_place(side)]


@functools.lru_cache(maxsize=32)
def tiling_of(planes: Planes, device: Device) -> Tiling:
    sides = (planes.a, planes.b)
    m, n = (side.lines * side.parts for side in sides)
    real = planes.posed(m, n, 1, "float64", "float64")
    # The loop takes only each operand's orientation from these strides.
    (a_line, a_k), (b_line, b_k) = (
        (planes.pitch, 1) if _lines(side).is_k_major else (1, planes.pitch) for side in sides
    )
    k = Axis(planes.depth, a_k, b_k, 0)
    real = dataclasses.replace(
        real, m=real.m._replace(a=a_line), n=real.n._replace(b=b_line), k=(k,)
    )
    # An epilogue takes registers.
    most_rows = _MOST_WARP_ROWS // (2 if planes.problem.last_steps else 1)
    listed = (
        Tiling(real, device, *tile, depth, warp_bytes=0)
        for tile in (TILES if device.card.has_float64_units else (*TILES, *_FINE_TILES))
        for depth in DEPTHS
        if tile[2] <= most_rows
    )
    return min((x for x in listed if x.is_legal), key=cycles)


def cycles(tiling: Tiling) -> float:
    """Where float64 is slow, one warp keeps a multiprocessor's units busy, and only they count."""
    device = tiling.device
    if device.card.has_float64_units:
        return tiling.cycles * (_HOPPER_SHARE if device.has_fast_float64 else 1)
    blocks = ceil_div(tiling.cluster_tiles, device.multiprocessors) * tiling.k_blocks
    return round(blocks * tiling.multiplying_cycles / _SLOW_UNITS_BUSY)


def launch(planes: Planes, verdicts: Verdicts) -> Launch:
    problem, tiling = planes.problem, verdicts.tiling
    a, b = _lines(planes.a), _lines(planes.b)
    as_read = dataclasses.replace(
        problem,
        a=problem.a._replace(conjugated=a.is_conjugated),
        b=problem.b._replace(conjugated=b.is_conjugated),
    )
    config: Fields = {
        **loop.config(tiling),
        **strips.config(as_read),
        "In": "double",
        "kBatchAxes": 2,
    }
    layouts = (
        *(tiling.problem.m.size, a.pitch, 0, *_OFFSET_STRIDES),
        *(tiling.problem.n.size, b.pitch, 0, *_OFFSET_STRIDES),
    )
    each = zip(problem.batch_loops, a.batch_strides, b.batch_strides, strict=True)
    places = (
        *(a.origin, b.origin, planes.origin.c),
        *copied_batch.short_sums(problem, problem.batch_size),
        *arguments.axis_words([problem.m, problem.n, *(x._replace(a=y, b=z) for x, y, z in each)]),
    )
    return loop.launch(
        tiling,
        kernel_source("residue/ieee.cuh", planes.whole, config, loop.PREAMBLE),
        (
            Pointers((a.position, b.position, None)),
            Words((problem.k_size, *layouts)),
            arguments.epilogue_buffers(problem),
            Words(places),
            Pointers((planes.verdicts_position,)),
            Words(verdicts.words()),
        ),
    )
