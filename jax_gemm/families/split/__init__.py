"""float32 and complex64 on the 16-bit tensor cores. docs/accuracy.md has its contract."""

import dataclasses
import functools
from types import ModuleType
from typing import NamedTuple

from jax_gemm.families import simt
from jax_gemm.families.family import Family
from jax_gemm.families.mma_loop.tiling import Tiles
from jax_gemm.families.parts import arguments, copied_batch, estimates, partial_sums
from jax_gemm.families.parts.estimates import Work
from jax_gemm.families.parts.pace import pace_of
from jax_gemm.families.parts.staging import epilogue_refusal, with_one_summed_axis
from jax_gemm.families.split import on_mma, on_wgmma, scratch
from jax_gemm.families.split.scratch import operands_of
from jax_gemm.model.device import Device, gpu_refusal
from jax_gemm.model.integers import ceil_div
from jax_gemm.model.plan import Launch, Passes, Plan, Pointer, Words
from jax_gemm.model.problem import BUFFERS, Feature, Problem

_MAX_EXTENT = 2**29
_TILE_SIDE = 128
_LEAST_SHARED_SUM = 8192
_LEAST_CHUNK = 1024
_MOST_PARTIAL_SHARE = 1 / 8  # of the operands' bytes


class Widths(NamedTuple):
    """The tiles of each route, as the GPU's main loop describes them."""

    fast: on_wgmma.Width | Tiles
    slow: on_wgmma.Width | Tiles | None = None  # for the likely fastest
    chunks: int = 1  # at most, that each sum is cut into


def _loop_of(device: Device) -> ModuleType:
    return on_wgmma if device.is_hopper else on_mma


def refusal(problem: Problem, device: Device) -> str | None:
    if cause := gpu_refusal(device):
        return cause
    if problem.dtype not in ("float32", "complex64"):
        return f"it takes float32 and complex64, not {problem.dtype}"
    if problem.epilogue and (cause := epilogue_refusal(*with_one_summed_axis(problem))):
        return cause
    if problem.reduces and problem.dtype != "float32":
        return "it reduces only real products"
    if problem.reduces and (cause := simt.refusal(with_one_summed_axis(problem)[0], device)):
        return cause
    longest = max(problem.m.size, problem.n.size, problem.k_size)
    tiles = arguments.tile_count(problem, 8, problem.n.size if problem.reduces else 32)
    if max(longest, tiles) > _MAX_EXTENT:
        return f"M, N, K and the number of tiles must each be at most {_MAX_EXTENT}"
    return None


def work(problem: Problem, device: Device) -> list[Work]:
    return _work(problem, device, _chunk_counts(problem, device)[0])


def _work(problem: Problem, device: Device, chunks: int) -> list[Work]:
    """The fast route's, and the slow one's too if the guard is likely to ask for it."""
    whole, repacks = with_one_summed_axis(problem)
    staged = partial_sums.in_chunks(whole, chunks)
    cut, product = _route_work(staged, device, slow=False)
    launches = [cut._replace(temporary_bytes=sum(scratch.scratch_bytes(staged))), product]
    ranges_widely = problem.a.ranges_widely or problem.b.ranges_widely
    if not problem.reduces:
        launches += _route_work(staged, device, slow=True) if ranges_widely else ()
        launches += *estimates.partial_sums(whole, staged.chunks), *estimates.epilogue(problem)
    elif ranges_widely or not problem.highest:  # beside TF32, refused data would cost too much
        launches += simt.work(staged, device)
    return [*estimates.copies(whole, repacks), *launches]


def _route_work(staged: Problem, device: Device, slow: bool) -> tuple[Work, Work]:
    loop = _loop_of(device)
    tiling = loop.tiling_of(staged, device, loop.ranked(staged, device, slow)[0], slow)
    operands = operands_of(staged)[: 1 if staged.gram else 2]
    operand_bytes = [staged.buffer_bytes(x.buffer) for x in operands]
    is_read_once = staged.chunks > 1 and staged.k_size <= scratch.held_depth(staged, device)
    cut = {
        "bytes": sum(operand_bytes) * (1 + tiling.parts / 2),
        "bytes across k": (not is_read_once)
        * sum(size for size, x in zip(operand_bytes, operands, strict=True) if not x.k_major),
        "lines": sum(x.lines * x.matrices for x in operands),
        "steps": staged.k_size,
    }
    product = {
        **loop.loads(tiling),
        "written bytes": staged.buffer_bytes("c"),
        "odd written bytes": staged.buffer_bytes("c") * (staged.n.size % 2),
    }
    return Work("split cut", cut), Work("split", product, doubt=1.1 if staged.scaling else 1)


@functools.lru_cache(maxsize=16)
def _chunk_counts(problem: Problem, device: Device) -> list[int]:
    """The likely fastest first: whole sums, enough chunks to fill the GPU, or to read them once."""
    staged, depth = with_one_summed_axis(problem)[0], problem.k_size
    if problem.reduces or problem.batch_invariant or depth < _LEAST_SHARED_SUM:
        return [1]
    rows, columns = (ceil_div(x.lines, _TILE_SIDE) for x in operands_of(staged))
    filling = device.multiprocessors // (staged.batch_size * rows * columns)
    held = ceil_div(depth, max(scratch.held_depth(staged, device), _LEAST_CHUNK))
    a, b, c = map(staged.buffer_bytes, BUFFERS)
    most = min(depth // _LEAST_CHUNK, int(_MOST_PARTIAL_SHARE * (a + b) / c))
    counts = {1, *(max(1, min(x, most)) for x in (filling, held) if filling > 1)}
    pace = pace_of(device, problem.dtype)
    return sorted(counts, key=lambda x: estimates.seconds(_work(problem, device, x), pace))


def configurations(problem: Problem, device: Device) -> list[Widths]:
    staged, loop = with_one_summed_axis(problem)[0], _loop_of(device)
    return [
        Widths(tiles, chunks=chunks)
        for chunks in _chunk_counts(problem, device)
        for tiles in loop.ranked(partial_sums.in_chunks(staged, chunks), device, slow=False)
    ]


def plan(problem: Problem, device: Device, widths: Widths) -> Plan:
    (whole, repacks), loop = with_one_summed_axis(problem), _loop_of(device)
    problem = partial_sums.in_chunks(whole, widths.chunks)
    fast = loop.tiling_of(problem, device, widths.fast, slow=False)
    launches = [scratch.cut(problem, device, slow=False), loop.launch(problem, fast, slow=False)]
    if problem.reduces:
        launches.append(_ieee_rows(problem, device, fast.slots))
    else:
        slow_tiles = widths.slow or loop.ranked(problem, device, slow=True)[0]
        slow = loop.tiling_of(problem, device, slow_tiles, slow=True)
        launches += scratch.cut(problem, device, slow=True), loop.launch(problem, slow, slow=True)
        launches.append(_ieee(problem, device))
    summary = f"{('one float16 part', 'two float16 parts')[problem.highest]}, {fast}"
    summary += f", each sum in {problem.chunks} parts" * (problem.chunks > 1)
    passes = Passes(tuple(launches), scratch.scratch_bytes(problem))
    passes = partial_sums.of_chunks(passes, whole, device, problem.chunks)
    return Plan(passes, summary, repacks, hermitian=True, slots=fast.slots)


def _ieee_rows(problem: Problem, device: Device, slots: int) -> Launch:
    tile = simt.plain_tile(problem, device)
    launch = simt.reducing_launch(problem, device, tile, "split/ieee_rows.cuh", slots)
    verdicts = Pointer(problem.signature.scratch), Words(scratch.strip_counts(problem))
    return dataclasses.replace(launch, arguments=(*launch.arguments, *verdicts))


def _ieee(problem: Problem, device: Device) -> Launch:
    a, b = operands_of(problem)
    tile = simt.plain_tile(problem, device)
    config = {"kLinesOfA": a.floats, "kLinesOfB": b.floats, "kBanksSums": a.floats + b.floats > 2}
    config["kChunked"] = problem.chunks > 1
    every_tile = simt.launch(problem, device, tile, "split/ieee.cuh", config)
    short = copied_batch.short_sums(problem, problem.batch_size)
    work = Words((every_tile.blocks, *scratch.strip_counts(problem), *short))
    return dataclasses.replace(
        every_tile,
        arguments=(*every_tile.arguments, Pointer(problem.signature.scratch), work),
        blocks=min(every_tile.blocks, tile.resident_blocks * device.multiprocessors),
    )


FAMILY = Family(
    "split",
    {
        Feature.SCALING,
        Feature.GRAM,
        Feature.EPILOGUE,
        Feature.REDUCTION,
        Feature.INVARIANCE,
        Feature.REAL_OPERAND,
    },
    refusal,
    plan,
    configurations,
    work,
)
