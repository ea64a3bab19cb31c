"""Narrow operands on the Hopper main loop: which it takes, and the boxes that they add to a stage.

A lone one is widened in registers. Two have their codes multiplied, and the sums scaled.
"""

from collections.abc import Iterator

from jax_gemm.families.parts import arguments, widening
from jax_gemm.families.wgmma_loop import layout
from jax_gemm.families.wgmma_loop.layout import BOX_SIDE
from jax_gemm.model.elements import FP8_RESULTS
from jax_gemm.model.integers import ceil_div, round_up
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
    cause = _pair_refusal(problem, sides) if problem.multiplies_codes else None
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


def pair_slowdown(problem: Problem, scales_by_box: bool) -> float:
    """How much longer a product of codes was timed to take than its tiling's cycles say."""
    is_fp8 = any(x.narrow and x.narrow.code.exponent_bits for x in (problem.a, problem.b))
    # Integer sums are converted first, and a column's own scale takes a further product.
    return 1.25 if is_fp8 and scales_by_box else 1.75


def scale_bytes(problem: Problem, tile_m: int, tile_n: int) -> int:
    """As ScaleBoxes has them."""
    scales = (tile_m + BOX_SIDE * problem.groups_rows, round_up(tile_n, BOX_SIDE))
    sides = zip((problem.a.narrow, problem.b.narrow), scales, strict=True)
    return sum(x.factors * x.factor_bytes * count for x, count in sides if x)


def map_of_codes(problem: Problem, width: int, depth: int) -> TensorMap:
    """Of a b that is widened, as bytes."""
    each = 8 // problem.stored_bits("b")
    along, across = (depth, width) if layout.is_k_major(problem, "b") else (width, depth)
    pitch = min(along // each, layout.SWIZZLE_BYTES)
    length, outer = layout.lines(problem, "b")
    outer = [(count, stride // each) for count, stride in outer]
    codes = layout.plain_map(
        problem.position("b"), 1, ceil_div(length, each), outer, (pitch, across)
    )
    return codes._replace(swizzle_bytes=pitch)


def factor_maps(problem: Problem, width: int, depth: int) -> Iterator[TensorMap]:
    """Each box is a part of one line."""
    call = problem.signature
    sides: dict[Buffer, tuple[int, ...]] = {
        "a": call.a_factors,
        "b": (*call.b_factors, *arguments.gate_factors(problem)),
    }
    for buffer, positions in sides.items():
        if narrow := problem.narrow(buffer):
            lines, pitch, strides = widening.factor_matrices(problem, buffer)
            batch = [(axis.size, x) for axis, x in zip(problem.batch, strides, strict=True)]
            widened = width if narrow.groups_k else depth
            box = BOX_SIDE if problem.multiplies_codes else widened, 1
            outer, size = [(lines, pitch), *reversed(batch)], narrow.factor_bytes
            yield from (layout.plain_map(x, size, pitch, outer, box) for x in positions)
