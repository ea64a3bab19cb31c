"""Narrow operands on the Hopper main loop: which it takes, and the boxes that they add to a stage.

A lone one is widened into shared memory. Two have their codes multiplied, and the sums scaled.
"""

import math
from collections.abc import Iterator

from jax_gemm.families.parts import widening
from jax_gemm.families.wgmma_loop.layout import BOX_SIDE, plain_map
from jax_gemm.model.elements import FP8_RESULTS, HALF_FLOATS
from jax_gemm.model.integers import ceil_div
from jax_gemm.model.narrow import Narrow
from jax_gemm.model.plan import TensorMap
from jax_gemm.model.problem import Buffer, Problem

_CODES_A_BLOCK = 128
# Storing one of these rounds off far more than the tensor cores do as they sum fp8.
_COARSE_RESULTS = {"bfloat16", *FP8_RESULTS}
_KEEPING_THE_ERROR = {
    "product",
    "operand",
    "constant",
    "convert",
    "mul",
    "div",
    "neg",
    "max",
    "min",
}


def refusal(problem: Problem) -> str | None:
    sides = [x.narrow for x in (problem.a, problem.b) if x.narrow]
    if problem.multiplies_codes:
        cause = _pair_refusal(problem, sides)
    elif problem.dtype not in HALF_FLOATS:
        cause = "it widens codes only to 16 bits"
    else:
        fits = sides[0].group % BOX_SIDE == 0 or BOX_SIDE % sides[0].group == 0
        cause = None if fits else f"its groups must divide {BOX_SIDE}, or be a multiple of that"
    return cause or widening.refusal(problem)


def _pair_refusal(problem: Problem, sides: list[Narrow]) -> str | None:
    are_floats = {bool(x.code.exponent_bits) for x in sides}
    if len(are_floats) > 1 or any(x.code.bits < 8 or x.factors > 1 for x in sides):
        return "it multiplies codes only if both are fp8, or 8-bit integers, with no zero points"
    if any(not x.groups_k or x.group % _CODES_A_BLOCK for x in sides):
        return f"it multiplies codes only if runs of {_CODES_A_BLOCK} terms share their scales"
    if any(are_floats) and (problem.highest or not _is_rounded_coarsely(problem)):
        return "its sums of fp8 keep about 14 bits, too few for this result"
    return None


def _is_rounded_coarsely(problem: Problem) -> bool:
    """Whether the program rounds the sums so before any step could magnify their error."""
    steps = problem.last_steps.steps if problem.last_steps else ()
    are_rounded_first = all(x.dtype == "bfloat16" for x in steps if x.operation == "product")
    is_only_scaled = all(x.operation in _KEEPING_THE_ERROR for x in steps)
    return set(problem.result_dtypes) <= _COARSE_RESULTS and (are_rounded_first or is_only_scaled)


def _factor_lines(narrow: Narrow) -> int:
    """In one box."""
    return BOX_SIDE // math.gcd(narrow.group, BOX_SIDE)


def _factor_box_bytes(narrow: Narrow | None) -> int:
    return narrow.factors * _factor_lines(narrow) * BOX_SIDE * narrow.factor_bytes if narrow else 0


def stage_bytes(problem: Problem, tile_m: int, tile_n: int) -> int:
    """As NarrowBoxes has them."""
    of_b = _factor_box_bytes(problem.b.narrow)
    if not problem.multiplies_codes:
        of_b += BOX_SIDE**2 * problem.stored_bits("b") // 8
    a_boxes = tile_m // BOX_SIDE + problem.groups_rows
    return a_boxes * _factor_box_bytes(problem.a.narrow) + ceil_div(tile_n, BOX_SIDE) * of_b


def factor_maps(problem: Problem) -> Iterator[TensorMap]:
    call = problem.signature
    sides: dict[Buffer, tuple[int, ...]] = {
        "a": call.a_factors,
        "b": (*call.b_factors, *call.gate_factors),
    }
    for buffer, positions in sides.items():
        if narrow := problem.narrow(buffer):
            lines, pitch, strides = widening.factor_matrices(problem, buffer)
            batch = [(axis.size, x) for axis, x in zip(problem.batch, strides, strict=True)]
            outer, box = [(lines, pitch), *reversed(batch)], (BOX_SIDE, _factor_lines(narrow))
            yield from (plain_map(x, narrow.factor_bytes, pitch, outer, box) for x in positions)
