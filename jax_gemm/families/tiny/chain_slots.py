"""Lays out the slots of a chain in shared memory."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

from jax_gemm.families.tiny.runs import Run
from jax_gemm.model.chain import Array, Chain
from jax_gemm.model.elements import CHUNK_BYTES, STORED
from jax_gemm.model.problem import Axis, total_size


@dataclasses.dataclass(frozen=True)
class Settled(Run):
    """Several stages use it, so none of their tilings may choose its padding."""

    most_vector: int = CHUNK_BYTES  # elements

    @property
    def widest_vector(self) -> int:
        return min(super().widest_vector, self.most_vector)

    def paddings(self) -> Iterator[Self]:
        yield self


def runs_of(chain: Chain) -> list[Run]:
    """Each slot's, with no padding."""
    arrays = {x.slot: x for x in (*chain.operands, *chain.results)}
    runs = []
    for number, slot in enumerate(chain.slots):
        if array := arrays.get(number):
            sizes = chain.batch
        else:  # it never moves, so any layout will do
            own = ((slot.lines, slot.length), (slot.length, 1))
            sizes, array = (chain.members,), Array(number, (slot.elements,), own)
        batch = [Axis(x, y, 0, 0) for x, y in zip(sizes, array.batch_strides, strict=True)]
        axes = [Axis(size, stride, 0, 0) for size, stride in array.axes]
        cut = next(at for at in itertools.count() if total_size(axes[:at]) == slot.lines)
        runs.append(Run.along(batch, axes[:cut], axes[cut:], "a", STORED[slot.dtype].bytes))
    return runs


def padded(run: Run, level: int) -> Settled:
    """With no padding at level 0, and then with each denser one that it can have."""
    choices = list(run.paddings())
    return Settled(**dataclasses.asdict(choices[min(level, len(choices) - 1)]))


def placed(lifetimes: Mapping[int, range], sizes: Sequence[int]) -> list[range]:
    """The bytes of each slot: the first that no other slot has at the same time."""
    places: dict[int, range] = {}
    for slot in sorted(lifetimes, key=lambda x: -sizes[x]):
        life, start = lifetimes[slot], 0
        beside = (x for other, x in places.items() if _meet(lifetimes[other], life))
        for taken in sorted(beside, key=lambda x: x.start):
            if _meet(taken, range(start, start + sizes[slot])):
                start = taken.stop
        places[slot] = range(start, start + sizes[slot])
    return [places[slot] for slot in range(len(sizes))]


def _meet(one: range, other: range) -> bool:
    return one.start < other.stop and other.start < one.stop
