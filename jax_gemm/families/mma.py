"""16-bit floats, TF32, float64, 8-bit integers and bools on the tensor cores, from sm_80 on."""

import functools
from collections.abc import Sequence

from jax_gemm.families.family import Family
from jax_gemm.families.mma_loop import layout, loop
from jax_gemm.families.mma_loop.tiling import (
    DEPTHS,
    Tiles,
    Tiling,
    options,
    tiling_of,
)
from jax_gemm.families.parts import arguments, estimates, loop_product, widening
from jax_gemm.families.parts.estimates import Work
from jax_gemm.families.parts.pace import pace_of
from jax_gemm.families.parts.source import kernel_source
from jax_gemm.model.device import Device, gpu_refusal
from jax_gemm.model.elements import BYTE_TYPES, HALF_FLOATS
from jax_gemm.model.plan import Launch, Plan, Pointers, Words
from jax_gemm.model.problem import Feature, Problem

_GATHERED_SUM_SLOWDOWN = 1.11  # timed: each K block has indices of its own


def refusal(problem: Problem, device: Device) -> str | None:
    if cause := gpu_refusal(device) or _type_refusal(problem, device):
        return cause
    if problem.has_narrow_operand and (cause := _narrow_refusal(problem)):
        return cause
    return _layout_refusal(problem, in_place=True)


def _type_refusal(problem: Problem, device: Device) -> str | None:
    if problem.dtype not in (*HALF_FLOATS, *BYTE_TYPES, "float32", "float64"):
        return f"it takes real floats, 8-bit integers and bools, not {problem.dtype}"
    if problem.dtype == "float32" and problem.highest:
        return "it multiplies float32 as TF32, which this precision forbids"
    if problem.dtype == "float64" and not device.card.has_float64_units:
        return f"{device.name} has no fast float64 tensor cores"
    if problem.sums_groups and problem.dtype in BYTE_TYPES:
        return "it sums ragged groups only of floats"
    return None


def _narrow_refusal(problem: Problem) -> str | None:
    if problem.multiplies_codes:
        return "it takes the codes of only one operand"
    return widening.refusal(problem)


def _layout_refusal(problem: Problem, in_place: bool) -> str | None:
    least_depth = DEPTHS[0] // problem.element_bytes("a")
    return loop_product.refusal(*layout.stage(problem, in_place), least_depth)


def _work(problem: Problem, tiles: Tiles, tiling: Tiling) -> list[Work]:
    staged, repacks = layout.stage(problem, tiles.in_place)
    slowdown = _GATHERED_SUM_SLOWDOWN if problem.gather and problem.sums_groups else 1
    loads = {"mma cycles": slowdown * tiling.cycles, "bytes": estimates.moved_bytes(staged)}
    return [
        *loop_product.copies(staged, repacks),
        Work("mma", loads),
        *estimates.partial_sums(staged, tiling.splits),
        *loop_product.epilogue_traffic(problem),
    ]


@functools.lru_cache(maxsize=16)
def _ranked(problem: Problem, device: Device) -> dict[Tiles, list[Work]]:
    """Each legal configuration with its launches, the likely fastest first."""
    is_unaligned = layout.stage(problem, False) != layout.stage(problem, True)
    readings = (False, True) if is_unaligned else (False,)
    listed = [
        (tiles, _work(problem, tiles, tiling))
        for in_place in readings
        if not _layout_refusal(problem, in_place)
        for tiles, tiling in options(problem, device, in_place)
    ]
    pace = pace_of(device, problem.dtype)
    return dict(sorted(listed, key=lambda option: estimates.seconds(option[1], pace)))


def work(problem: Problem, device: Device) -> list[Work]:
    return next(iter(_ranked(problem, device).values()))


def configurations(problem: Problem, device: Device) -> list[Tiles]:
    return list(_ranked(problem, device))


def plan(problem: Problem, device: Device, tiles: Tiles) -> Plan:
    staged, repacks = layout.stage(problem, tiles.in_place)
    tiling = tiling_of(problem, device, tiles)
    call = loop_product.call(staged, device, tiling.splits, functools.partial(_launch, tiling))
    summary = f"{tiling}, unaligned lines read in place" if tiles.in_place else str(tiling)
    return Plan(call, summary, repacks, hermitian=True, slots=tiling.slots)


def _launch(tiling: Tiling, target: int) -> Launch:
    problem = tiling.problem
    config = {
        **loop.config(tiling),
        **loop_product.staged_store_config(problem),
        "kEvenColumns": problem.n.size % 2 == 0,
    }
    a, b = (layout.operand_words(problem, x) for x in ("a", "b"))
    preamble = f"{loop.PREAMBLE}\n#define NARROW {problem.has_narrow_operand:d}"
    return loop.launch(
        tiling,
        kernel_source("mma.cuh", problem, config, preamble),
        (
            Pointers(
                (problem.position("a"), problem.position("b"), arguments.gate_position(problem))
            ),
            Words((problem.k_size, *a, *b)),
            *(_factor_arguments(problem) if problem.b.narrow else ()),
            *loop_product.result_arguments(problem, target),
        ),
    )


def _factor_arguments(problem: Problem) -> tuple[Pointers, Words]:
    of_b, of_gate = (
        (*x, None, None)[:2] for x in (problem.signature.b_factors, arguments.gate_factors(problem))
    )
    return Pointers((*of_b, *of_gate)), Words(layout.factor_words(problem))


def _is_costed_on(device: Device, features: Sequence[Feature]) -> bool:
    """`hopper` has the faster instruction, but few rows of codes need little of that."""
    return not device.is_hopper or Feature.NARROW_OPERAND in features


FAMILY = Family(
    "mma",
    loop_product.FEATURES,
    refusal,
    plan,
    configurations,
    work,
    is_costed_on=_is_costed_on,
)
