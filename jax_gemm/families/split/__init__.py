"""float32 and complex64 on the 16-bit tensor cores. docs/accuracy.md has its contract."""

import dataclasses
import functools
from types import ModuleType
from typing import NamedTuple

from jax_gemm.families import simt
from jax_gemm.families.family import Family
from jax_gemm.families.mma_loop.tiling import Tiles
from jax_gemm.families.parts import arguments, estimates, staging
from jax_gemm.families.parts.estimates import Work
from jax_gemm.families.split import on_mma, on_wgmma, scratch
from jax_gemm.families.split.scratch import operands_of
from jax_gemm.model.device import Device, gpu_refusal
from jax_gemm.model.plan import Launch, Passes, Plan, Pointer, Repack, Words
from jax_gemm.model.problem import Feature, Problem

_MAX_EXTENT = 2**29


class Widths(NamedTuple):
    """The tiles of each route, as the GPU's main loop describes them."""

    fast: on_wgmma.Width | Tiles
    slow: on_wgmma.Width | Tiles | None = None  # for the likely fastest


def _loop_of(device: Device) -> ModuleType:
    return on_wgmma if device.is_hopper else on_mma


def refusal(problem: Problem, device: Device) -> str | None:
    if cause := gpu_refusal(device):
        return cause
    if problem.dtype not in ("float32", "complex64"):
        return f"it takes float32 and complex64, not {problem.dtype}"
    if problem.epilogue and problem.position("c") in _stage(problem)[1]:
        return "its result would be copied after the epilogue"
    if problem.reduces and problem.dtype != "float32":
        return "it reduces only real products"
    if problem.reduces and (cause := simt.refusal(_stage(problem)[0], device)):
        return cause
    longest = max(problem.m.size, problem.n.size, problem.k_size)
    tiles = arguments.tile_count(problem, 8, problem.n.size if problem.reduces else 32)
    if max(longest, tiles) > _MAX_EXTENT:
        return f"M, N, K and the number of tiles must each be at most {_MAX_EXTENT}"
    return None


def work(problem: Problem, device: Device) -> list[Work]:
    """The fast route's, and the slow one's too if the guard is likely to ask for it."""
    staged, repacks = _stage(problem)
    cut, product = _route_work(staged, device, slow=False)
    launches = [cut._replace(temporary_bytes=sum(scratch.scratch_bytes(staged))), product]
    ranges_widely = problem.a.ranges_widely or problem.b.ranges_widely
    if not problem.reduces:
        launches += _route_work(staged, device, slow=True) if ranges_widely else ()
        launches += estimates.epilogue(problem)
    elif ranges_widely or not problem.highest:  # beside TF32, refused data would cost too much
        launches += simt.work(staged, device)
    return [*estimates.copies(staged, repacks), *launches]


def _route_work(staged: Problem, device: Device, slow: bool) -> tuple[Work, Work]:
    loop = _loop_of(device)
    tiling = loop.tiling_of(staged, device, loop.ranked(staged, device, slow)[0], slow)
    operands = operands_of(staged)[: 1 if staged.gram else 2]
    operand_bytes = [staged.buffer_bytes(x.buffer) for x in operands]
    cut = {
        "bytes": sum(operand_bytes) * (1 + tiling.parts / 2),
        "bytes across k": sum(
            size for size, x in zip(operand_bytes, operands, strict=True) if not x.k_major
        ),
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
def _stage(problem: Problem) -> tuple[Problem, dict[int, Repack]]:
    """The pass that cuts the operands takes any strides, but one summed axis."""
    return staging.stage(problem, lambda *_: True)


def configurations(problem: Problem, device: Device) -> list[Widths]:
    return [Widths(x) for x in _loop_of(device).ranked(_stage(problem)[0], device, slow=False)]


def plan(problem: Problem, device: Device, widths: Widths) -> Plan:
    (problem, repacks), loop = _stage(problem), _loop_of(device)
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
    passes = Passes(tuple(launches), scratch.scratch_bytes(problem))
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
    every_tile = simt.launch(problem, device, tile, "split/ieee.cuh", config)
    work = Words((every_tile.blocks, *scratch.strip_counts(problem)))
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
