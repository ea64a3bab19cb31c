"""16-bit floats, 8-bit integers, bools and some TF32 products on Hopper's tensor cores."""

import dataclasses
import functools

from jax_gemm.families.family import Family
from jax_gemm.families.parts import arguments, estimates, loop_product, reducing
from jax_gemm.families.parts.estimates import Work
from jax_gemm.families.parts.source import kernel_source
from jax_gemm.families.parts.tile_grid import WARP_ROWS
from jax_gemm.families.wgmma_loop import layout, narrow
from jax_gemm.families.wgmma_loop import loop as hopper_loop
from jax_gemm.families.wgmma_loop.layout import BOX_SIDE
from jax_gemm.families.wgmma_loop.search import fastest, has_a_tiling, ranked, tiling_of
from jax_gemm.families.wgmma_loop.tiling import COOL_CYCLES, Tiles, Tiling
from jax_gemm.families.wgmma_loop.widening_tiling import WideningTiling
from jax_gemm.model.device import Device
from jax_gemm.model.elements import BYTE_TYPES, HALF_FLOATS
from jax_gemm.model.plan import Argument, Launch, Plan, Pointer, TensorMap, Words
from jax_gemm.model.problem import BUFFERS, Buffer, Problem

_FP8_RESULT_DOUBT = 1.25  # such an epilogue was timed to hide less well than its steps say
_MANY_REDUCERS_DOUBT = 1.3
_CHOSEN_ROWS_COST = 0.12  # of a full tile's time, if threads move its rows and not the copy engine
_LONG_SUM = 1024  # beside which storing the product takes little time


def refusal(problem: Problem, device: Device) -> str | None:
    if cause := hopper_loop.refusal(device):
        return cause
    if problem.has_narrow_operand:
        if cause := narrow.refusal(problem):
            return cause
    elif problem.dtype not in (*HALF_FLOATS, *BYTE_TYPES) and not _is_worth_tf32(problem):
        return f"it takes 16-bit floats, 8-bit integers and bools, not {problem.dtype}"
    if problem.sums_groups and (problem.dtype not in HALF_FLOATS or problem.k_size < 2 * BOX_SIDE):
        return f"it sums ragged groups of 16-bit floats, with at least {2 * BOX_SIDE} rows in all"
    if problem.gather and (problem.multiplies_codes or problem.dtype in BYTE_TYPES):
        return "it gathers only rows of floats"
    staged, repacks = layout.stage(problem)
    has_one_type = len(set(problem.result_dtypes)) == 1
    if not (has_one_type or problem.widens_codes or layout.has_aligned_result(staged)):
        return "results with unaligned rows must have one type"
    if cause := loop_product.refusal(staged, repacks, least_depth=32):
        return cause
    return None if has_a_tiling(staged, device) else "no tile that it can store fits its registers"


def _is_worth_tf32(problem: Problem) -> bool:
    """Dense products are no faster than XLA's, but these need no second pass."""
    is_special = problem.gram or problem.groups_rows or problem.reduces
    return is_special and problem.dtype == "float32" and not problem.highest


def _best_tiling(problem: Problem, device: Device) -> Tiling:
    return fastest(layout.stage(problem)[0], device)[1]


def _plain_pace(problem: Problem) -> float | None:
    """Timings show where it keeps in step with XLA: on aligned floats that it reads in place."""
    if problem.reduces:
        is_as_plain = problem.dtype in HALF_FLOATS and problem.k_size >= _LONG_SUM
        is_as_plain &= reducing.is_light(problem)
        return _plain_pace(dataclasses.replace(problem, epilogue=None)) if is_as_plain else None
    staged, repacks = layout.stage(problem)
    few, many = sorted((staged.m.size, staged.n.size))
    is_dense = not (problem.indexing or problem.grouping or problem.dtype in BYTE_TYPES)
    is_dense &= not problem.has_narrow_operand
    if repacks or not is_dense or few < 8 or not layout.has_aligned_result(staged):
        return None
    is_long = min(many, problem.k_size) >= 2048 and many * problem.k_size >= 2**25
    if few <= BOX_SIDE and is_long and not problem.batch:
        # Past 32 rows, XLA reads the large operand below the speed of memory.
        return 0.9 if few > 32 else 1.03
    if min(few, problem.k_size) > BOX_SIDE or (problem.gram and few > 32):
        shares_an_operand = any(not (axis.a and axis.b) for axis in staged.batch)
        return 1.3 if shares_an_operand else 1.03  # of which XLA makes one tall product
    return None


def least_beside_xla(problem: Problem, device: Device) -> float | None:
    if refusal(problem, device) or (pace := _plain_pace(problem)) is None:
        return None
    return 0 if problem.gram or problem.last_steps else pace


def _beside_xla(problem: Problem, device: Device) -> float | None:
    if (pace := _plain_pace(problem)) is None:
        return None
    plain = dataclasses.replace(problem, gram=False, scaling=None, epilogue=None)
    return pace * _best_tiling(problem, device).cycles / _best_tiling(plain, device).cycles


def main_work(staged: Problem, tiling: Tiling) -> Work:
    if isinstance(tiling, WideningTiling):
        return Work("hopper widening", {**tiling.loads, "bytes": estimates.moved_bytes(staged)})
    waves, is_odd = tiling.waves, not tiling.aligned_result
    run = staged.pairs / staged.batch_size
    cycles = tiling.cycles + (run - 1) * waves * tiling.k_blocks * tiling.multiplying_cycles
    if staged.gather or staged.permutes:
        filled = staged.m.size / (tiling.rows * tiling.tile_m * tiling.cluster_m)
        cycles *= 1 + _CHOSEN_ROWS_COST * filled
    if staged.multiplies_codes:
        cycles *= narrow.pair_slowdown(staged, tiling.scales_by_box)
    loads = {
        "cycles": cycles,
        "cycles at the power limit": max(0, cycles - COOL_CYCLES),
        "bytes": estimates.moved_bytes(staged),
        "waves": tiling.storing_waves,
        "steps": waves * tiling.k_blocks * run,
        "odd written bytes": is_odd * staged.buffer_bytes("c"),
        "odd rows": is_odd * waves * tiling.tile_m,
    }
    if staged.reduces and not reducing.is_light(staged):
        return Work("hopper", loads, doubt=_MANY_REDUCERS_DOUBT)
    return Work("hopper", loads, doubt=_FP8_RESULT_DOUBT if staged.stores_fp8 else 1)


def _rounding(problem: Problem) -> list[Work]:
    """wgmma would truncate float32, and gathered rows miss the copy engine, which rounds it."""
    if problem.gather is None or problem.dtype != "float32":
        return []
    elements = problem.gather.source_rows * problem.k_size
    size = elements * problem.element_bytes("a")
    return [estimates.elementwise(elements, 2 * size)._replace(temporary_bytes=size)]


def work(problem: Problem, device: Device) -> list[Work]:
    staged, repacks = layout.stage(problem)
    tiling = _best_tiling(problem, device)
    launches = [main_work(staged, tiling), *estimates.partial_sums(staged, tiling.splits)]
    if (beside_xla := _beside_xla(problem, device)) is not None:
        beside_xla *= launches[0].doubt
        launches = [x._replace(beside_xla=0 if at else beside_xla) for at, x in enumerate(launches)]
    return [
        *loop_product.copies(staged, repacks),
        *_rounding(problem),
        *launches,
        *loop_product.epilogue_traffic(problem),
    ]


def configurations(problem: Problem, device: Device) -> list[Tiles]:
    return list(ranked(layout.stage(problem)[0], device))


def first_configuration(problem: Problem, device: Device) -> Tiles:
    return fastest(layout.stage(problem)[0], device)[0]


def plan(problem: Problem, device: Device, tiles: Tiles) -> Plan:
    problem, repacks = layout.stage(problem)
    tiling = tiling_of(problem, device, tiles)
    call = loop_product.call(problem, device, tiling.splits, functools.partial(launch, tiling))
    rounded = problem.position("a") if _rounding(problem) else None
    return Plan(call, str(tiling), repacks, hermitian=True, slots=tiling.slots, rounded=rounded)


def launch(tiling: Tiling, target: int) -> Launch:
    """`target` is the position of the buffer that it stores to."""
    problem = tiling.problem
    result_maps = [
        layout.tensor_map(each, "c", WARP_ROWS)._replace(buffer=target + number)
        for number, each in enumerate(layout.each_result(problem) if tiling.stores_boxes else ())
    ]
    is_staged = problem.widens_codes or problem.permutes
    config = {
        **hopper_loop.config(tiling),
        "kAlignedRows": tiling.aligned_result,
        **(loop_product.staged_store_config(problem) if is_staged else {}),
        "kEvenColumns": problem.n.size % 2 == 0,
    }
    factor_maps = list(narrow.factor_maps(problem.with_whole_b(), tiling.b_columns, tiling.depth))
    counts = {
        "RESULT_MAPS": len(result_maps),
        "FACTOR_MAPS": len(factor_maps),
        "GATED": problem.is_gated,
        "GATHERS": bool(problem.gather),
    }
    preamble = "".join(f"#define {name} {count:d}\n" for name, count in counts.items())
    maps = _operand_maps(tiling)
    if (gate := arguments.gate_position(problem)) is not None:
        maps.append(maps[1]._replace(buffer=gate))
    return hopper_loop.launch(
        tiling,
        kernel_source("hopper.cuh", problem, config, preamble + hopper_loop.preamble(tiling)),
        (
            *maps,
            *_gather_arguments(problem),
            *factor_maps,
            *result_maps,
            *loop_product.result_arguments(problem, target),
        ),
    )


def _operand_maps(tiling: Tiling) -> list[TensorMap]:
    problem = tiling.problem.with_whole_b()

    def of(buffer: Buffer) -> TensorMap:
        if not problem.widens_codes:
            operand_map = layout.window_map if problem.sums_groups else layout.tensor_map
            return operand_map(problem, buffer, BOX_SIDE)
        if buffer == "a":
            return layout.tensor_map(problem, buffer, tiling.tile_m)
        return narrow.map_of_codes(problem, tiling.b_columns, tiling.depth)

    # A gathered operand has no map, so the other's fills its place.
    mapped = [of(x) for x in BUFFERS[:2] if not problem.gathers(x)]
    return [mapped[0], mapped[-1]]


def _gather_arguments(problem: Problem) -> tuple[Argument, ...]:
    if problem.gather is None:
        return ()
    length, pitch = loop_product.gathered_rows(problem)
    return Pointer(problem.position(problem.gather.buffer)), Words((pitch, length))


FAMILY = Family(
    "hopper",
    loop_product.FEATURES,
    refusal,
    plan,
    configurations,
    work,
    least_beside_xla,
    first_configuration=first_configuration,
)
