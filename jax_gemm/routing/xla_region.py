"""Estimates XLA's time for a whole region: the product, and the passes that it cannot fuse."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from jax_gemm.families.parts import estimates
from jax_gemm.families.parts.estimates import Work
from jax_gemm.families.parts.pace import Pace, pace_of
from jax_gemm.model.device import Device
from jax_gemm.model.elements import HALF_FLOATS, REAL_PARTS, is_exact
from jax_gemm.model.epilogue import FOLDED_BY_XLA
from jax_gemm.model.problem import BUFFERS, Axis, Buffer, Problem, total_size
from jax_gemm.model.region import Fate, Origin, Region
from jax_gemm.routing import xla_speed

# The most instructions counted for one epilogue step. The rest are slow paths, seldom taken.
_MOST_INSTRUCTIONS = 16
_LONG_ROW = 32  # XLA gives a shorter sum to a single thread
_SHORT_ATOMICS_EFFORT = 6  # how much slower its scatter adds rows of 16-bit floats
_WIDENING_EFFORT = 1.35  # how much harder a kernel of XLA's works if it also widens codes


class XlaRun(NamedTuple):
    """How XLA would run a region. Where it is unclear whether XLA fuses, this assumes it does."""

    seconds: float
    product_seconds: float  # of one plain product, with none of the passes around it
    fused_operands: tuple[bool, bool]  # XLA would compute a or b as it goes, and never store it
    fuses_users: bool  # XLA would fuse the result's users, and never store the result


def run_of(region: Region, unfused: Problem, device: Device) -> XlaRun:
    """`unfused` is the problem before any epilogue."""
    problem, plain = region.problem, _plain(unfused.with_promoted_operands())
    is_loop, pace = xla_speed.is_a_loop(plain), pace_of(device, plain.dtype)
    folds = is_loop or plain.dtype not in REAL_PARTS
    a, b = (is_loop or (folds and _folds_operand(region, unfused, x)) for x in (0, 1))
    # Even in a complex product, cuBLAS takes a factor and an addend as its alpha and beta.
    fuses_users = region.fate <= Fate.MAPPED if is_loop else region.fate == Fate.SCALED
    fuses_users &= not problem.reduces  # they then use only what its rows reduce to

    # A copy costs XLA nothing if it can join an elementwise pass that is made in any case.
    has_pass = (*(x.is_computed for x in region.origins), region.fate <= Fate.MAPPED)
    copied = [x for x, is_free in zip(BUFFERS, has_pass, strict=True) if not is_free]
    launches = _gathered_loop(unfused, plain) if is_loop and problem.indexing else None
    if launches is None:
        launches = xla_speed.work(plain, device, copied)
    product_seconds = xla_speed.seconds(xla_speed.work(plain, device, copied=()), pace)
    seconds = _launch_seconds(launches, region, plain, (a, b), pace)
    seconds = min(seconds, _narrowed_seconds(plain, region.origins, device))
    if problem.sums_pairs:  # XLA's scatter adds straight into the array that ours is added to
        fuses_users = region.is_recognised and region.fate == Fate.SCALED
    if problem.grouping:
        seconds = _in_tiles_of_rows(unfused, seconds, pace)
        a = b = fuses_users = False
    passes = [*_gathers(unfused, is_loop), *_after(region, plain, is_loop)]
    if problem.reduces and is_loop and not is_exact(plain.dtype):  # it need not store it either
        seconds = estimates.seconds([estimates.elementwise(0, problem.bytes)], pace)
    seconds = seconds * products_of(region) + estimates.seconds(passes, pace)
    return XlaRun(seconds, product_seconds, (a, b), fuses_users)


def products_of(region: Region) -> float:
    """The plain products that it takes to leave the region's epilogue to XLA."""
    return (1 + region.problem.is_gated) / region.passes


def _folds_operand(region: Region, unfused: Problem, side: int) -> bool:
    """Whether XLA's tiled kernel would compute an operand as it loads it."""
    narrow, origin = region.narrows[side], region.origins[side]
    if narrow and (narrow.has_blocks or origin.is_stretched):
        return False  # it takes only scales that are broadcast as they are stored, with no reshape
    return origin.read_bytes <= 1.1 * unfused.buffer_bytes(BUFFERS[side])


def _launch_seconds(
    launches: list[Work], region: Region, plain: Problem, fused: Sequence[bool], pace: Pace | None
) -> float:
    """XLA's time for the product, but for storing the operands that it cannot fuse.

    Its own kernels can widen codes as they load them, and then read less but work harder.
    """
    sides = zip(BUFFERS, region.origins, region.narrows, fused, strict=False)
    inside = [(x, origin) for x, origin, narrow, is_fused in sides if narrow and is_fused]
    if not inside:
        return xla_speed.seconds(launches, pace)

    spared = sum(plain.buffer_bytes(x) - origin.read_bytes for x, origin in inside)
    weights = dict.fromkeys(("bytes", "bytes across k"), 1 - spared / plain.bytes)

    def on_codes(launch: Work) -> Work:
        if not launch.kind.startswith(("xla tiles", "xla reduction")):
            return launch
        # Timed, unaligned codes slow it far less than unaligned floats do.
        aligned = {name: x for name, x in launch.loads.items() if "odd" not in name}
        loads = {name: x * weights.get(name, _WIDENING_EFFORT) for name, x in aligned.items()}
        return launch._replace(loads=loads)

    storing = [estimates.widening(plain, x, origin.read_bytes) for x, origin in inside]
    ways = [*storing, *launches], [*map(on_codes, launches)]
    return min(xla_speed.seconds(way, pace) for way in ways)


def epilogue_pass(problem: Problem, product_bytes: int) -> Work:
    """XLA's pass that applies the epilogue to stored products of `product_bytes` an element."""
    read = (1 + problem.is_gated) * problem.outputs * product_bytes
    moved = read + problem.buffer_bytes("c") + estimates.epilogue_bytes(problem)
    costs = problem.epilogue.costs if problem.epilogue else []
    instructions = sum(min(cost, _MOST_INSTRUCTIONS) for cost in costs)
    if problem.epilogue and problem.reduces:
        # It finds a row's largest term before it sums the exponentials.
        moved += read * ("logsumexp" in problem.epilogue.reducers)
        return Work(
            "row reduction", {"bytes": moved, "instructions": problem.outputs * instructions}
        )
    return estimates.elementwise(problem.outputs, moved, instructions)


def _plain(problem: Problem) -> Problem:
    """The plain `dot_general` that XLA would run, with no groups, indices, scaling or symmetry."""
    axes = list(problem.axes)
    if problem.grouping:  # the groups together are as much work as one matrix
        axes = [problem.m, problem.n, *problem.k]
    elif problem.indexing:
        (pair,) = problem.batch_loops
        a, b = (pair.stride(x) * (_stack_size(problem, x) > 1) for x in BUFFERS[:2])
        # A stack of one matrix is shared by all the pairs, unless both stacks have only one.
        axes = [
            Axis(problem.pairs, a if a or b else pair.a, b, pair.c),
            *axes[len(problem.batch) :],
        ]
    is_widened = problem.scaling and problem.out_dtype in HALF_FLOATS  # so that it rounds only once
    plain = dataclasses.replace(problem, gram=False, scaling=None, indexing=None, grouping=None)
    if is_widened:
        plain = dataclasses.replace(plain, out_dtype="float32")
    return plain.regrouped(axes) if problem.grouping or problem.indexing else plain


def _stack_size(problem: Problem, buffer: Buffer) -> int:
    return total_size(axis for axis in problem.batch if axis.stride(buffer))


def _narrowed_seconds(plain: Problem, origins: tuple[Origin, Origin], device: Device) -> float:
    """XLA's time if it can multiply two widened operands as they were stored, or else infinity."""
    stored = [origin.narrow_dtype for origin in origins]
    has_16_bits = any(str(dtype).endswith("16") for dtype in stored)
    if is_exact(plain.dtype):
        is_narrowed = stored == ["int8", "int8"] and plain.dtype == "int32"
    else:
        is_wider = plain.dtype == "float32" or (plain.dtype in HALF_FLOATS and not has_16_bits)
        is_narrowed = all(stored) and is_wider
    if not is_narrowed:
        return math.inf
    a, b = (side._replace(dtype="bfloat16") for side in (plain.a, plain.b))
    launches = xla_speed.work(dataclasses.replace(plain, a=a, b=b, out_dtype="bfloat16"), device)
    return xla_speed.seconds(launches, pace_of(device, "bfloat16")) / (1 if has_16_bits else 2)


def _in_tiles_of_rows(problem: Problem, seconds: float, pace: Pace | None) -> float:
    """The time of `ragged_portable.py`: three loop steps a group, each on half a mean group."""
    matrices = problem.buffer_bytes("c" if problem.sums_groups else "b")
    passes = [
        Work("loop steps", {"steps": 3 * problem.groups}),
        estimates.elementwise(0, 12 * matrices),
    ]
    return 1.5 * seconds + estimates.seconds(passes, pace)


def _gathered_loop(problem: Problem, plain: Problem) -> list[Work] | None:
    """The work of XLA's loop with the gathers fused in, or None if they change it little."""
    if problem.sums_pairs:  # XLA computes outer products inside the scatter's own loop
        return [] if problem.k_size == 1 and problem.batch_size > 1 else None
    larger: Buffer = "a" if problem.m.size > problem.n.size else "b"
    side = problem.a if larger == "a" else problem.b
    is_gathered = side.is_indexed and _stack_size(problem, larger) > 1
    along_k, is_short = estimates.runs_along_k(problem, larger), problem.k_size < _LONG_ROW
    if min(problem.m.size, problem.n.size) > 1 or not is_gathered or (is_short and along_k):
        return None
    if is_short:  # neighbouring threads read neighbouring elements, which is as fast as can be
        return [Work("gathered reduction", {"bytes": 0.7 * estimates.moved_bytes(problem)})]
    loads = {
        "bytes": estimates.moved_bytes(problem),
        "rows": along_k * plain.outputs,
        "products across k": (not along_k) * plain.outputs * problem.k_size,
    }
    return [Work("gathered reduction", loads)]


def _gathers(problem: Problem, is_loop: bool) -> list[Work]:
    """XLA's copies of the matrices that indices choose. It makes none if the product is a loop."""
    sides = zip((problem.a, problem.b), BUFFERS, problem.matrix_bytes, strict=False)
    sizes = [
        problem.pairs * matrix_bytes
        for side, buffer, matrix_bytes in sides
        if side.is_indexed and _stack_size(problem, buffer) > 1 and not is_loop
    ]
    size = problem.element_bytes("a")
    return [Work("gather", {"bytes": x, "elements": x / size}) for x in sizes]


def _after(region: Region, plain: Problem, is_loop: bool) -> list[Work]:
    problem, size = region.problem, plain.element_bytes("c")
    if problem.sums_pairs and problem.batch_size > 1:  # a single sum is one long product
        # The scatter adds into an array of zeros, which in our own fallback has at least 32 bits.
        is_widened = size < 4 and not region.is_recognised
        around = estimates.elementwise(0, problem.outputs * (size + 8 * is_widened))
        adds_short_floats = size == 2 and not is_widened and problem.m.size * problem.k_size == 1
        added = plain.outputs * (_SHORT_ATOMICS_EFFORT if adds_short_floats else 1)
        loads = {"elements": added, "read elements": plain.outputs * (not is_loop)}
        return [Work("scatter", loads), around]
    if problem.gram:
        return [estimates.copy(problem.outputs, size, transposes=True)] * (not region.is_recognised)
    if problem.scaling:
        is_folded = problem.scaling.xla_can_fold and plain.out_dtype == problem.out_dtype
    elif epilogue := problem.epilogue:
        is_simple = {step.operation for step in epilogue.work} <= FOLDED_BY_XLA
        is_folded = is_simple and not (epilogue.is_gated or problem.grouping or problem.reduces)
    else:
        return []
    return [] if is_loop or is_folded else [epilogue_pass(problem, size)]
