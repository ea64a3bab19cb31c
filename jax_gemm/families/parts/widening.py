"""What both main loops can do with narrow operands, how they are told so, and what that costs."""

import math
from collections.abc import Iterator

from jax_gemm.families.parts import estimates
from jax_gemm.families.parts.estimates import Work
from jax_gemm.families.parts.source import Fields
from jax_gemm.families.parts.tile_grid import MAX_BATCH_AXES
from jax_gemm.model.elements import ELEMENTS
from jax_gemm.model.narrow import Narrow
from jax_gemm.model.problem import BUFFERS, Buffer, Problem, total_size

_DEEPEST_BLOCK = 128


def refusal(problem: Problem) -> str | None:
    """For a problem with a narrow operand."""
    if problem.gram or problem.batch_invariant or problem.sums_groups:
        return "it takes no codes in a Gram product, a batch-invariant one or a sum of groups"
    if not problem.b.narrow and (problem.grouping or problem.is_gated):
        return "it widens only the weights of a ragged or gated product"
    if 1 in (problem.k_size, *(problem.outer(x).size for x in BUFFERS if problem.narrow(x))):
        return "it takes no vector of codes"
    if problem.widens_codes and problem.dtype == "float32":
        if problem.highest:
            return "it multiplies float32 as TF32, which this precision forbids"
        if 1 in (problem.m.size, problem.n.size):
            return "it would multiply a vector as TF32, which XLA never does"
    if padding_may_overflow(problem) and problem.k_size % _DEEPEST_BLOCK:
        return "the codes that pad its last block, less a zero point, could overflow float16"
    columns = problem.b.narrow.group if problem.b.narrow and not problem.b.narrow.groups_k else 0
    if problem.pairing == "halves" and columns and problem.n.size % columns:
        return "the halves of its b would cut through a group of codes"
    if len(problem.batch) > MAX_BATCH_AXES:
        return f"it takes codes only in a batch of at most {MAX_BATCH_AXES} axes"
    return None


def padding_may_overflow(problem: Problem) -> bool:
    """Past the end of K, a group's scales are zeros, but those of the whole axis are not."""
    sides = filter(None, (problem.a.narrow, problem.b.narrow))
    has_one_group = any(x.factors > 1 and x.groups_k and not x.group for x in sides)
    return has_one_group and problem.dtype == "float16"


def stage_bytes(problem: Problem, width: int, depth: int) -> int:
    """Of the codes and factors of b and any gate, as StagePanels has them."""
    narrow = problem.b.narrow
    assert narrow is not None
    weights = (1 + problem.is_gated) * width * depth
    sharing = math.gcd(narrow.group, depth if narrow.groups_k else problem.spread * width)
    return (
        weights * narrow.code.bits // 8 + narrow.factors * weights // sharing * narrow.factor_bytes
    )


def config(problem: Problem) -> Fields:
    """As ffi/kernels/loops/widening.cuh asks."""
    return {"ANarrow": _fields(problem, "a"), "BNarrow": _fields(problem, "b")}


def _fields(problem: Problem, buffer: Buffer) -> Fields:
    narrow = problem.narrow(buffer) or Narrow("int8")
    return {
        "kBits": narrow.code.bits if problem.narrow(buffer) else 0,
        "kSigned": narrow.code.is_signed,
        "kExponentBits": narrow.code.exponent_bits,
        "kFirstSpecial": narrow.code.first_special,
        "kFactors": narrow.factors,
        "Factor": ELEMENTS[narrow.factor_dtype if narrow.factors else problem.dtype].kernel_type,
        "kGroup": narrow.group,
        "kGroupsK": narrow.groups_k,
    }


def factor_matrices(problem: Problem, buffer: Buffer) -> tuple[int, int, list[int]]:
    """The lines of a matrix of factors, their pitch, and the stride along each batch axis."""
    narrow = problem.narrow(buffer)
    assert narrow is not None
    outer, k = problem.outer(buffer).size, problem.k_size
    grouped, other = (k, outer) if narrow.groups_k else (outer, k)
    lines, pitch = grouped // (narrow.group or grouped), narrow.factor_pitch(other)
    sizes = [axis.size if axis.stride(buffer) else 1 for axis in problem.batch]
    batch = [lines * pitch * math.prod(sizes[at + 1 :]) * (x > 1) for at, x in enumerate(sizes)]
    return lines, pitch, batch


def factor_copies(problem: Problem) -> Iterator[Work]:
    """XLA's passes that lay out the factors. Scales need none if they are given as wanted."""
    for buffer in BUFFERS:
        if not (narrow := problem.narrow(buffer)) or not narrow.factors:
            continue
        is_transposed = narrow.group > 0 and narrow.groups_k == estimates.runs_along_k(
            problem, buffer
        )
        is_copied = is_transposed or narrow.repeats != 1
        lines, pitch, _ = factor_matrices(problem, buffer)
        count = lines * pitch * total_size(x for x in problem.batch if x.stride(buffer))
        copies = narrow.factors - (not is_copied)
        yield from [estimates.copy(count, narrow.factor_bytes, is_transposed)] * copies


def instructions(narrow: Narrow, dtype: str) -> float:
    """To widen one code to `dtype`. They are counted from the kernel's source."""
    code = narrow.code
    decoding = 1.5 + bool(code.exponent_bits or code.bits > 4) + 0.5 * bool(code.first_special)
    is_in_pairs = dtype != "float32" and (narrow.factor_dtype == dtype or not narrow.factors)
    return decoding + (narrow.factors / 2 if is_in_pairs else 1.5 + narrow.factors)
