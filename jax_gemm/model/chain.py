"""A chain: small products and the steps between them, taken in turn for each member of a batch."""

import dataclasses
import functools
import itertools
import math
from typing import NamedTuple

from jax_gemm.model.elements import STORED
from jax_gemm.model.epilogue import Epilogue

MAX_SIDE = 32  # of a product's result
MAX_DEPTH = 64  # of its sums
MAX_PRODUCTS = 16
_MAX_STAGES = 32
_MAX_BUFFERS = 24
_MAX_HELD_BYTES = 32 * 1024  # for one member, so that several blocks share a multiprocessor
_MAX_INSTRUCTIONS = 400  # of all the formulas, which keeps compilation to seconds
_FIRST_OVERWRITTEN = 2  # the handler lets no result lie over an earlier operand, as over a or b


class Slot(NamedTuple):
    """A small array that the kernel holds for each member of the batch, in row-major order."""

    dtype: str
    lines: int
    length: int

    @property
    def elements(self) -> int:
        return self.lines * self.length

    @property
    def bytes(self) -> int:
        return self.elements * STORED[self.dtype].bytes


class Array(NamedTuple):
    """An operand or a result: where the elements of a slot lie in a buffer of the call."""

    slot: int
    batch_strides: tuple[int, ...]  # 0 along an axis that it is broadcast over
    axes: tuple[tuple[int, int], ...]  # the size and the stride of each of the slot's own


class Factor(NamedTuple):
    """One side of a product."""

    slot: int
    k_major: bool  # a line runs along the sum
    conjugated: bool


class Stage(NamedTuple):
    """Fills a slot with a formula of a product, or with a formula alone, or with sums of one."""

    target: int
    formula: Epilogue  # its operands' walks start from `terms` times an offset in the target
    sources: tuple[int, ...]  # the slot of each of those operands
    factors: tuple[Factor, ...] = ()
    terms: int = 1  # consecutive values of the formula that are added up
    highest: bool = False  # XLA could not multiply the factors as TF32

    @property
    def reads(self) -> tuple[int, ...]:
        return (*(x.slot for x in self.factors), *self.sources)


@dataclasses.dataclass(frozen=True)
class Chain:
    batch: tuple[int, ...]
    slots: tuple[Slot, ...]
    operands: tuple[Array, ...]
    stages: tuple[Stage, ...]
    results: tuple[Array, ...]
    # Pairs of a result and the operand that it replaces in the next trip of a loop.
    carried: tuple[tuple[int, int], ...] = ()

    @property
    def members(self) -> int:
        return math.prod(self.batch)

    @property
    def products(self) -> list[Stage]:
        return [stage for stage in self.stages if stage.factors]

    @functools.cached_property
    def varies(self) -> dict[int, tuple[bool, ...]]:
        """For each slot, the axes of the batch that an array of its own would need."""
        found = {x.slot: tuple(map(bool, x.batch_strides)) for x in (*self.operands, *self.results)}
        for stage in self.stages:
            along = (any(found[x][axis] for x in stage.reads) for axis in range(len(self.batch)))
            found.setdefault(stage.target, tuple(bool(stage.factors) or x for x in along))
        return found

    def sizes(self, product: Stage) -> tuple[int, int, int]:
        """Its M, N and K."""
        target = self.slots[product.target]
        return (
            target.lines,
            target.length,
            self.slots[product.factors[0].slot].elements // target.lines,
        )

    def array_bytes(self, slot: int) -> int:
        return math.prod(itertools.compress(self.batch, self.varies[slot])) * self.slots[slot].bytes

    @property
    def moved_bytes(self) -> int:
        return sum(self.array_bytes(x.slot) for x in (*self.operands, *self.results))

    @functools.cached_property
    def lifetimes(self) -> dict[int, range]:
        """The stages during which each slot is in use. A result is stored during the next one."""
        first = {x.slot: 0 for x in self.operands}
        first |= {x.target: number for number, x in enumerate(self.stages)}
        last = first | {x.slot: first[x.slot] + 1 for x in self.results}
        for number, stage in enumerate(self.stages):
            last |= {slot: max(last[slot], number) for slot in stage.reads}
        return {slot: range(first[slot], last[slot] + 1) for slot in first}

    @functools.cached_property
    def overwritten(self) -> int | None:
        """The operand whose buffer the result takes, which spares a loop a copy."""
        if not self.carried or len(self.results) > 1 or len(self.operands) < 2:
            return None
        ((_, number),) = self.carried
        is_alike = self.operands[number]._replace(slot=self.results[0].slot) == self.results[0]
        return number if is_alike else None

    @functools.cached_property
    def passed(self) -> tuple[int, ...]:
        """The operands in the order of the call, which may repeat one to push another back."""
        others = [x for x in range(len(self.operands)) if x != self.overwritten]
        if self.overwritten is None:
            return tuple(others)
        return (*others, *others[:1] * (_FIRST_OVERWRITTEN - len(others)), self.overwritten)

    @property
    def is_within_budget(self) -> bool:
        held = (
            sum(self.slots[x].bytes for x, life in self.lifetimes.items() if number in life)
            for number in range(len(self.stages))
        )
        return (
            len(self.stages) <= _MAX_STAGES
            and len(self.operands) + len(self.results) <= _MAX_BUFFERS
            and max(held) <= _MAX_HELD_BYTES
            and all(x.formula.is_within_budget for x in self.stages)
            and sum(x.formula.definition(y).cost for x in self.stages for y in x.formula.work)
            <= _MAX_INSTRUCTIONS
        )
