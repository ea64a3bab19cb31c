"""What the product of the parts is on either main loop: see ffi/kernels/split/product_parts.cuh."""

import dataclasses
import functools
import math

from jax_gemm.families.parts import arguments
from jax_gemm.families.parts.source import Fields
from jax_gemm.families.parts.tile_grid import WARP_ROWS
from jax_gemm.families.split import scratch
from jax_gemm.families.split.scratch import CutOperand, operands_of
from jax_gemm.model.elements import ELEMENTS
from jax_gemm.model.plan import Argument, Pointers, Words
from jax_gemm.model.problem import Axis, Problem, operands_of_type


@functools.lru_cache(maxsize=16)
def of_one_part(problem: Problem, slow: bool) -> Problem:
    """The real product of one part of each operand, with one batch axis."""
    a, b = operands_of(problem)
    (a_line, a_k), (b_line, b_k) = ((x.pitch, 1) if x.k_major else (1, x.pitch) for x in (a, b))
    batch = Axis(problem.batch_size, a.matrices > 1, b.matrices > 1, 1)
    m, n = Axis(a.lines, a_line, 0, b.lines), Axis(b.lines, 0, b_line, 1)
    k = Axis(problem.k_size, a_k, b_k, 0)
    sides = operands_of_type(scratch.part_dtype(slow))
    real = Problem((batch,), m, n, (k,), *sides, "float32", problem.highest, gram=problem.gram)
    epilogue = problem.epilogue if problem.reduces else None  # which changes the tiles' order
    return dataclasses.replace(real, epilogue=epilogue, batch_invariant=problem.batch_invariant)


def warp_bytes(columns: int) -> int:
    """The scratch of a warp that holds this many columns."""
    return (WARP_ROWS + columns) * scratch.LINE_BYTES


def _operand_config(operand: CutOperand) -> Fields:
    conjugated = operand.problem.is_conjugated(operand.buffer)
    return {"kComplex": operand.floats == 2, "kConjugated": conjugated}


def config(problem: Problem, slow: bool) -> Fields:
    a, b = operands_of(problem)
    one_by_one = problem.gram or (slow and problem.batch_invariant)
    others = (problem.n.size, *(axis.c for axis in (problem.m, *problem.batch)))
    return {
        "In": ELEMENTS[scratch.part_dtype(slow)].kernel_type,
        "Element": ELEMENTS[problem.dtype].kernel_type,
        "kSlow": slow,
        "kLoops": len(problem.batch_loops),
        "kAlignedPairs": problem.n.c == 1 and math.gcd(*others) % 2 == 0 and not one_by_one,
        "kEvenColumns": problem.n.size % 2 == 0,
        "A": _operand_config(a),
        "B": _operand_config(b),
    }


def result_arguments(problem: Problem) -> tuple[Argument, ...]:
    """The kernel's arguments between its operands and its grid."""
    a, b = operands_of(problem)
    strides = zip(problem.batch_loops, a.matrix_strides(), b.matrix_strides(), strict=True)
    batch = [axis._replace(a=a_stride, b=b_stride) for axis, a_stride, b_stride in strides]
    layout = (
        *(a.lines, b.lines, problem.k_size, *scratch.strip_counts(problem)),
        *arguments.axis_words([problem.m, problem.n, *batch]),
    )
    buffers = (a.positions[1], b.positions[1], problem.signature.scratch, problem.position("c"))
    return Pointers(buffers), Words(layout), arguments.epilogue_buffers(problem)
