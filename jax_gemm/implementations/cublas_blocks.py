"""The blocks of a result that one cuBLAS call computes."""

from collections.abc import Iterator
from typing import NamedTuple

from jax_gemm.problem import Buffer, Problem, power_of_two_at_most

# Smaller blocks of a Gram product save less than their calls cost.
_MOST_DIAGONAL_BLOCKS = 8
_LEAST_SIDE = 256
_LEAST_SAVED_PRODUCTS = {2: 2**32, 4: 2**31, 8: 2**28, 16: 2**26}  # by the bytes of an element


class Block(NamedTuple):
    rows: range
    columns: range
    repeats: int = 1  # down the diagonal, as one batch
    step: int = 0  # between them

    def start(self, problem: Problem, buffer: Buffer) -> int:
        """In elements."""
        return self.rows.start * problem.m.stride(buffer) + self.columns.start * problem.n.stride(
            buffer
        )

    def stride(self, problem: Problem, buffer: Buffer) -> int:
        """Between the matrices of its call."""
        if self.repeats == 1:
            return problem.batch_loops[0].stride(buffer)
        return self.step * (problem.m.stride(buffer) + problem.n.stride(buffer))


def bands(problem: Problem, height: int) -> Iterator[Block]:
    for first in range(0, problem.m.size, height):
        yield Block(range(first, min(first + height, problem.m.size)), range(problem.n.size))


def lower_triangle(problem: Problem) -> Iterator[Block]:
    """Squares on the diagonal, and ever larger ones below it, so that each call fills the GPU."""
    size = problem.m.size
    count = min(_MOST_DIAGONAL_BLOCKS, power_of_two_at_most(size / _LEAST_SIDE))
    products = problem.batch_size * size * size * problem.k_size
    while count > 1 and products // (2 * count) < _LEAST_SAVED_PRODUCTS[problem.element_bytes("a")]:
        count //= 2
    side = size // count // 8 * 8 if count > 1 else size  # which keeps every block aligned
    covered = side * count
    yield from _down_the_diagonal(problem, 0, side, count, side)
    while side < covered:
        yield from _down_the_diagonal(problem, side, side, covered // (2 * side), 2 * side)
        side *= 2
    if covered < size:
        yield Block(range(covered, size), range(size))


def _down_the_diagonal(
    problem: Problem, top: int, side: int, count: int, step: int
) -> Iterator[Block]:
    """A call has one batch axis, so a product that needs it takes a call for each square."""
    calls, repeats = (count, 1) if problem.batch else (1, count)
    for left in range(0, calls * step, step):
        yield Block(range(top + left, top + left + side), range(left, left + side), repeats, step)
