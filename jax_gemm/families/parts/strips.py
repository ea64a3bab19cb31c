"""The constants of ffi/kernels/loops/strip_writer.cuh."""

import math

from jax_gemm.families.parts.source import Fields
from jax_gemm.model.elements import ELEMENTS, REAL_PARTS
from jax_gemm.model.problem import Buffer, Problem


def config(problem: Problem, one_by_one: bool = False) -> Fields:
    """With `one_by_one`, neighbouring elements are never stored together."""

    def operand(buffer: Buffer) -> Fields:
        is_complex = problem.dtype_of(buffer) in REAL_PARTS
        return {"kComplex": is_complex, "kConjugated": problem.is_conjugated(buffer)}

    others = (problem.n.size, *(axis.c for axis in (problem.m, *problem.batch)))
    has_pairs = problem.n.c == 1 and math.gcd(*others) % 2 == 0
    return {
        "Element": ELEMENTS[problem.dtype].kernel_type,
        "kLoops": len(problem.batch_loops),
        "kAlignedPairs": has_pairs and not (one_by_one or problem.gram),
        "A": operand("a"),
        "B": operand("b"),
    }
