"""How the mma main loop reads a problem's operands, and which of them XLA must copy first."""

import functools
import math

from jax_gemm.families.parts import loop_product, staging, widening
from jax_gemm.families.parts.tile_grid import MAX_BATCH_AXES, innermost_first
from jax_gemm.model.elements import BYTE_TYPES, CHUNK_BYTES
from jax_gemm.model.plan import Repack
from jax_gemm.model.problem import Axis, Buffer, Problem


def _must_be_k_major(problem: Problem, buffer: Buffer) -> bool | None:
    """As `staging.stage` asks. ldmatrix cannot transpose bytes."""
    if problem.dtype in BYTE_TYPES:
        return True
    return staging.ragged_orientation(problem, buffer)


def is_k_major(problem: Problem, buffer: Buffer) -> bool:
    needed = _must_be_k_major(problem, buffer)
    return staging.lies_k_major(problem, buffer) if needed is None else needed


def _along_and_across(problem: Problem, buffer: Buffer) -> tuple[Axis, Axis]:
    return staging.matrix_axes(problem, buffer, is_k_major(problem, buffer))


def alignment(problem: Problem, buffer: Buffer) -> int:
    """The bytes, up to a chunk, that every line of an operand starts on a multiple of, or 0."""
    axes = (_along_and_across(problem, buffer)[1], *problem.batch)
    bits = problem.stored_bits(buffer)
    return math.gcd(8 * CHUNK_BYTES, *(x.stride(buffer) * bits for x in axes if x.size > 1)) // 8


def has_whole_pieces(problem: Problem, buffer: Buffer) -> bool:
    """Lines end on their alignment, or were padded to it with zeros. A lone line may not."""
    along, across = _along_and_across(problem, buffer)
    is_alone = not any(axis.size > 1 and axis.stride(buffer) for axis in (across, *problem.batch))
    return not is_alone or along.size * problem.element_bytes(buffer) % CHUNK_BYTES == 0


def operand_words(problem: Problem, buffer: Buffer) -> tuple[int, ...]:
    """As OperandLayout has them."""
    pitch = _along_and_across(problem, buffer)[1].stride(buffer)
    if problem.gathers(buffer):  # a lone row has no stride, but its source has
        pitch, _ = loop_product.gathered_rows(problem)
    batch = innermost_first([axis.stride(buffer) for axis in problem.batch], 0)
    bits = problem.stored_bits(buffer)
    outer = problem.m.size if buffer == "a" else problem.spread * problem.n.size
    return outer, *(stride * bits // 8 for stride in (pitch, 0, *batch))


def factor_words(problem: Problem) -> tuple[int, ...]:
    """The OperandLayout of a narrow b's factors."""
    assert problem.b.narrow is not None
    _, pitch, batch = widening.factor_matrices(problem.with_whole_b(), "b")
    strides = (pitch, 0, *innermost_first(batch, 0))
    columns = problem.spread * problem.n.size
    return columns, *(stride * problem.b.narrow.factor_bytes for stride in strides)


def _is_usable(problem: Problem, buffer: Buffer, in_place: bool) -> bool:
    if buffer == "c":
        return problem.n.c <= 1
    along, _ = _along_and_across(problem, buffer)
    is_contiguous = along.size == 1 or along.stride(buffer) == 1
    return is_contiguous and alignment(problem, buffer) >= (1 if in_place else CHUNK_BYTES)


@functools.lru_cache(maxsize=16)
def stage(problem: Problem, in_place: bool) -> tuple[Problem, dict[int, Repack]]:
    """The problem and its copies. Unless `in_place`, lines that are not aligned are padded."""
    is_usable = functools.partial(_is_usable, in_place=in_place)
    return staging.stage(problem, is_usable, _must_be_k_major, MAX_BATCH_AXES)
