"""The forms of a product in which a kernel reads the codes of an operand, and not its values."""

import dataclasses

from jax_gemm.model.problem import Problem
from jax_gemm.model.region import Region


def forms(problem: Problem, region: Region) -> list[Problem]:
    """`problem` with both or either of its narrow operands as stored, the fewest bytes first."""
    if not any(region.narrows):
        return []
    a, b = (
        x._replace(narrow=y) for x, y in zip((problem.a, problem.b), region.narrows, strict=True)
    )
    pairs = dict.fromkeys([(a, b), (problem.a, b), (a, problem.b)])
    each = (dataclasses.replace(problem, a=x, b=y) for x, y in pairs if x.narrow or y.narrow)
    return sorted(each, key=lambda x: x.bytes)


def narrow_sides(problem: Problem | None) -> str:
    """Names the operands that are read as codes: "", "a", "b" or "ab"."""
    return "a" * bool(problem.a.narrow) + "b" * bool(problem.b.narrow) if problem else ""
