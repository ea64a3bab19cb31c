"""The buffers of a custom call, by name. Their order is written here and nowhere else."""

import itertools
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Signature(NamedTuple, Generic[T]):
    """Holds a call's arrays in the lowering, and their positions in a planner."""

    a: T
    b: T
    a_indices: T | None = None
    b_indices: T | None = None  # or, where ragged rows are permuted, those of the result
    starts: T | None = None  # where each run of pairs or ragged group starts, then the last end
    gate: T | None = None  # a second b, laid out as b is
    a_factors: tuple[T, ...] = ()  # a narrow operand's scales and zero points, or rows' scales
    b_factors: tuple[T, ...] = ()
    gate_factors: tuple[T, ...] = ()
    broadcasts: tuple[T, ...] = ()  # an epilogue's operands. gemm's are alpha, beta and any addend
    results: tuple[T, ...] = ()

    def operands(self) -> list[T]:
        singles = (self.a, self.b, self.a_indices, self.b_indices, self.starts, self.gate)
        factors = (*self.a_factors, *self.b_factors, *self.gate_factors)
        return [*(x for x in singles if x is not None), *factors, *self.broadcasts]

    def swapped(self) -> "Signature[T]":
        """With the roles of a and b exchanged."""
        return self._replace(
            a=self.b,
            b=self.a,
            a_indices=self.b_indices,
            b_indices=self.a_indices,
            a_factors=self.b_factors,
            b_factors=self.a_factors,
        )

    @property
    def scratch(self) -> int:
        """The position of the first scratch buffer, which follows the results."""
        return len(self.operands()) + len(self.results)


def numbered(
    a_indices: bool,
    b_indices: bool,
    starts: bool,
    gate: bool,
    factors: Sequence[int],
    broadcasts: int,
    results: int,
) -> Signature[int]:
    """The position of each buffer, for a call that has these optional ones."""
    positions = itertools.count(2)
    optional = [next(positions) if has else None for has in (a_indices, b_indices, starts, gate)]
    counts = (*factors, gate * factors[1], broadcasts, results)
    lists = [tuple(itertools.islice(positions, count)) for count in counts]
    return Signature._make((0, 1, *optional, *lists))
