"""Register tiles with plain IEEE or wrap-around arithmetic, for any type, size and strides."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from jax_gemm.families.family import Family
from jax_gemm.families.parts import arguments, estimates, reducing
from jax_gemm.families.parts.estimates import Work
from jax_gemm.families.parts.source import Fields, kernel_source
from jax_gemm.families.parts.tile_grid import LONG_EPILOGUE
from jax_gemm.model.device import Device, gpu_refusal
from jax_gemm.model.elements import CHUNK_BYTES, ELEMENTS, is_exact
from jax_gemm.model.integers import ceil_div, round_up
from jax_gemm.model.plan import Kernel, Launch, Plan, Words
from jax_gemm.model.problem import UNIT_AXIS, Axis, Buffer, Feature, Problem, total_size


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    thread_rows: int
    thread_columns: int
    resident_blocks: int  # on one multiprocessor, which caps the registers
    efficiency: float  # its measured rate, as a share of the best tile's

    @property
    def threads(self) -> int:
        return self.m * self.n // (self.thread_rows * self.thread_columns)


class Arithmetic(NamedTuple):
    name: str  # in ffi/kernels/simt/arithmetic.cuh
    word_columns: int  # of b, that one register holds


PLAIN = Arithmetic("PlainArithmetic<In>", 1)

# By the bytes of one sum.
TILES = {
    4: (
        Tile(128, 128, 8, 16, 8, 2, 1.0),
        Tile(64, 64, 16, 8, 4, 3, 0.82),
        Tile(32, 32, 16, 4, 4, 8, 0.56),
    ),
    8: (Tile(64, 64, 8, 8, 4, 2, 1.0), Tile(32, 32, 16, 4, 2, 4, 0.75)),
    16: (Tile(64, 64, 8, 4, 4, 1, 1.0), Tile(32, 32, 8, 2, 2, 2, 0.77)),
}
# For a product whose rows are reduced. Eight neighbouring threads hold a row.
_REDUCING_TILES = {
    4: (
        Tile(128, 64, 8, 8, 8, 2, 0.9),
        Tile(64, 32, 16, 4, 4, 2, 0.55),
    ),
    8: (Tile(64, 32, 8, 4, 4, 2, 0.8), Tile(32, 16, 8, 2, 2, 2, 0.4)),
    16: (Tile(32, 16, 8, 2, 2, 2, 0.7),),
}
_MOST_STATE_BYTES = 320  # of one thread's reducers


def _word_bytes(problem: Problem) -> int:
    return max(4, ELEMENTS[problem.dtype].bytes)


def refusal(problem: Problem, device: Device) -> str | None:
    if problem.reduces and not _reducing_tiles(problem):
        return "a thread has too few registers for so many reducers"
    return gpu_refusal(device) or reducing.refusal(problem) or arguments.extent_refusal(problem, 32)


def work(problem: Problem, device: Device) -> list[Work]:
    problem = problem.with_row_major_result()
    tile = plain_tile(problem, device)
    tiles, waves = arguments.tile_count(problem, tile.m, tile.n), _waves(problem, device, tile)
    run = problem.pairs / problem.batch_size
    longest_run = run + 3 * math.sqrt(run) * problem.sums_pairs  # for random indices
    loads = {
        "bytes": estimates.moved_bytes(problem),
        "products": _padded_products(problem, device, tile) * estimates.effort(problem),
        "steps": ((waves - 1) * run + longest_run)
        * (ceil_div(_depth(problem), tile.k) + problem.sums_pairs),
        "waves": waves,
        "padded outputs": tiles * tile.m * tile.n,
        "odd outputs": problem.outputs * (problem.n.size % 2),
    }
    # On the floats for which it would be chosen, its timings lie about this far above the estimate.
    doubt = 1 if is_exact(problem.dtype) else 1.07
    return [Work("simt", loads, doubt=doubt), *estimates.epilogue(problem)]


def configurations(problem: Problem, device: Device) -> list[Tile]:
    return _tiles(problem.with_row_major_result(), device)


def plain_tile(problem: Problem, device: Device) -> Tile:
    return _tiles(problem, device)[0]


def _reducing_tiles(problem: Problem) -> list[Tile]:
    assert problem.epilogue is not None
    is_long = problem.epilogue.cost > LONG_EPILOGUE or not reducing.is_light(problem)
    most_rows = min(4 if is_long else 8, _MOST_STATE_BYTES // problem.epilogue.state_bytes)
    return [x for x in _REDUCING_TILES[_word_bytes(problem)] if x.thread_rows <= most_rows]


def _tiles(problem: Problem, device: Device) -> list[Tile]:
    if problem.reduces:
        return fastest_first(problem, device, _reducing_tiles(problem))
    tiles = TILES[_word_bytes(problem)]
    # The largest patches take too long to compile if storing an element is more than a move.
    is_long = (
        problem.gram
        or problem.batch_invariant
        or (problem.epilogue is not None and problem.epilogue.cost > 4)
    )
    usable = [x for x in tiles if not is_long or x.thread_rows * x.thread_columns <= 32]
    return fastest_first(problem, device, usable)


def _waves(problem: Problem, device: Device, tile: Tile) -> int:
    at_once = tile.resident_blocks * device.multiprocessors
    return ceil_div(arguments.tile_count(problem, tile.m, tile.n), at_once)


def _depth(problem: Problem) -> int:
    """Of one product, on average."""
    return ceil_div(problem.k_size, problem.groups if problem.sums_groups else 1)


def _padded_products(problem: Problem, device: Device, tile: Tile) -> float:
    """The multiplications of the busiest multiprocessor, over the tile's efficiency."""
    tiles = arguments.tile_count(problem, tile.m, tile.n)
    depth = round_up(_depth(problem), tile.k) * problem.pairs / problem.batch_size
    # It takes a warp for each of its four schedulers to keep a multiprocessor busy.
    rounds = max(ceil_div(tiles, device.multiprocessors), 128 / tile.threads)
    return rounds * tile.m * tile.n * depth / tile.efficiency


def fastest_first(problem: Problem, device: Device, tiles: Sequence[Tile]) -> list[Tile]:
    return sorted(tiles, key=lambda tile: _padded_products(problem, device, tile))


def _vector(problem: Problem, buffer: Buffer, along: Axis, widest: int) -> int:
    """The most neighbours that are always aligned, and wholly inside or outside the matrix."""
    ragged = problem.m if problem.groups_rows else problem.k[0] if problem.sums_groups else None
    if along.stride(buffer) != 1 or along == ragged:
        return 1
    others = (axis.stride(buffer) for axis in problem.axes if axis != along and axis.size > 1)
    return math.gcd(widest, along.size, problem.whole_k * (along in problem.k), *others)


def _layout(problem: Problem, buffer: Buffer, k: Axis, tile: Tile, widest: int) -> Fields:
    outer, side = (problem.m, tile.m) if buffer == "a" else (problem.n, tile.n)
    k_major = outer.size == 1 or 0 < k.stride(buffer) < outer.stride(buffer)
    widest = min(widest, side * tile.k // tile.threads)
    return {
        "Stored": ELEMENTS[problem.dtype_of(buffer)].kernel_type,
        "kKMajor": k_major,
        "kVector": _vector(problem, buffer, k if k_major else outer, widest),
        "kConjugated": problem.is_conjugated(buffer),
    }


def plan(
    problem: Problem, device: Device, tile: Tile, name: str = "simt", arithmetic: Arithmetic = PLAIN
) -> Plan:
    problem = problem.with_row_major_result()
    summary = f"{tile.m}x{tile.n} tiles, {tile.thread_rows}x{tile.thread_columns} a thread"
    if problem.reduces:
        at_once = tile.resident_blocks * device.multiprocessors
        slots = reducing.runs(problem, (tile.m, tile.n), at_once).number
        return Plan(
            reducing_launch(problem, device, tile, "simt_rows.cuh", slots), summary, slots=slots
        )
    call = launch(
        problem, device, tile, "simt.cuh", {}, f"#define KERNEL_NAME jax_gemm_{name}", arithmetic
    )
    return Plan(call, summary, hermitian=True)


def reducing_launch(
    problem: Problem, device: Device, tile: Tile, header: str, slots: int
) -> Launch:
    """Of a kernel that takes reduce_rows's arguments, with a run of tiles for each slot."""
    every_tile = launch(problem, device, tile, header, {"kRaggedEdge": problem.n.size % tile.n > 0})
    rows, columns = arguments.tile_grid(problem, tile.m, tile.n)
    count = problem.batch_size * rows * slots
    runs = Words((count, slots, ceil_div(columns, slots), problem.batch_size * problem.m.size))
    return dataclasses.replace(
        every_tile,
        arguments=(*every_tile.arguments, runs),
        blocks=min(count, tile.resident_blocks * device.multiprocessors),
    )


def launch(
    problem: Problem,
    device: Device,
    tile: Tile,
    header: str,
    more_config: Fields,
    preamble: str = "",
    arithmetic: Arithmetic = PLAIN,
) -> Launch:
    """Of a kernel that takes multiply_tile's arguments, with a block for each tile."""
    word_columns = arithmetic.word_columns
    *outer_summed, k = sorted(problem.k, key=lambda axis: axis.size)
    words = CHUNK_BYTES // _word_bytes(problem)
    stored = min(words * word_columns, CHUNK_BYTES // problem.element_bytes("c"))
    one_by_one = problem.gram or problem.batch_invariant
    config: Fields = {
        "kBanksSums": False,
        **more_config,
        "kTileM": tile.m,
        "kTileN": tile.n,
        "kTileK": tile.k,
        "kThreadRows": tile.thread_rows,
        "kThreadColumns": tile.thread_columns,
        "kThreads": tile.threads,
        "kResidentBlocks": tile.resident_blocks,
        "kBatchAxes": len(problem.batch_loops),
        "kOuterSummedAxes": len(outer_summed),
        "kResultVector": _vector(problem, "c", problem.n, 1 if one_by_one else stored),
        "A": _layout(problem, "a", k, tile, words),
        "B": _layout(problem, "b", k, tile, words * word_columns),
    }
    preamble += f"\n#define ARITHMETIC {arithmetic.name}"
    loops = (
        *arguments.tile_grid(problem, tile.m, tile.n),
        *arguments.axis_words([problem.m, problem.n, k]),
        total_size(outer_summed),
        *arguments.axis_words([*problem.batch_loops, *(outer_summed or [UNIT_AXIS])]),
    )
    return Launch(
        Kernel(kernel_source(header, problem, config, preamble), device.architecture),
        device.compiled_for,
        (
            *arguments.matrix_pointers(problem),
            arguments.epilogue_buffers(problem),
            arguments.indices(problem),
            Words(loops),
        ),
        blocks=arguments.tile_count(problem, tile.m, tile.n),
        threads=tile.threads,
    )


FAMILY = Family(
    "simt",
    {
        Feature.SCALING,
        Feature.GRAM,
        Feature.INDICES,
        Feature.SUMMED_PAIRS,
        Feature.GROUPS,
        Feature.EPILOGUE,
        Feature.REDUCTION,
        Feature.INVARIANCE,
    },
    refusal,
    plan,
    configurations,
    work,
)
