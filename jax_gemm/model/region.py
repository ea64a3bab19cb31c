"""A product together with what the program does just before and after it."""

import enum
from typing import NamedTuple

from jax_gemm.model.narrow import Narrow
from jax_gemm.model.problem import Gather, Problem


class Origin(NamedTuple):
    """How the program makes an operand."""

    read_bytes: int  # the size of its source arrays, which are in memory in any case
    is_computed: bool = False  # it is computed from its sources, and not only rearranged
    narrow_dtype: str | None = None  # the sources' type, if it is only those widened and scaled
    ranges_widely: bool = False  # its values span many magnitudes, as an exponential's do
    is_stretched: bool = False  # a step stretches a source along an axis that is stored with size 1


class Fate(enum.IntEnum):
    """What the program does with a result. Of several uses, the latest in this list counts."""

    REDUCED = 0  # reduced to something smaller, perhaps after elementwise steps
    SCALED = 1  # scaled, shifted, cast or rectified, which XLA can fold into any product
    MAPPED = 2  # passed through other elementwise steps
    MULTIPLIED = 3
    STORED = 4


class Neighbours(NamedTuple):
    """The origin of each operand of an equation, and the fate of each result."""

    origins: tuple[Origin, ...]
    fates: tuple[Fate, ...]


class Region(NamedTuple):
    problem: Problem
    origins: tuple[Origin, Origin]  # of a and b
    fate: Fate = Fate.STORED
    is_recognised: bool = False  # `accelerate` found it in plain JAX, which XLA runs as written
    narrows: tuple[Narrow | None, Narrow | None] = (None, None)  # what a and b are widened from
    passes: int = 1  # that each compute the product anew to reduce it, where one could store it
    gather: Gather | None = None  # an operand that is stored only if no kernel gathers it
    around_chain: Neighbours | None = None  # of all the operands and results of a chain

    @classmethod
    def alone(cls, problem: Problem) -> "Region":
        return cls(problem, (Origin(problem.buffer_bytes("a")), Origin(problem.buffer_bytes("b"))))
