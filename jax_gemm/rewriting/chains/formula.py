"""Translates the steps that lead to one value of a chain into a formula over its slots."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from jax import lax
from jax.extend import core

from jax_gemm.lowering.views import row_major_strides
from jax_gemm.model.epilogue import Broadcast
from jax_gemm.model.problem import Axis, walk
from jax_gemm.rewriting.chains.batches import long_axes
from jax_gemm.rewriting.graph import Eqn
from jax_gemm.rewriting.patterns import aval_of
from jax_gemm.rewriting.translation import Places, Scope, Translation

# For each axis of the batch, the axis of a value that runs along it, or None if it has none.
Along = tuple[int | None, ...]


class Loop(NamedTuple):
    """The order in which a stage goes through a value: the batch, and then its small axes."""

    batch: Along
    small: Sequence[int]


class Formula(Translation):
    """`slot_of` gives the slot of each value that none of `eqns` makes. The result has `dtype`."""

    def __init__(
        self,
        eqns: Iterable[Eqn],
        atom: Any,
        loop: Loop,
        dtype: str,
        slot_of: Callable[[Any, Along], int],
    ) -> None:
        self._loop, self._dtype, self._slot_of = loop, dtype, slot_of
        self._small_sizes = [aval_of(atom).shape[x] for x in loop.small]
        self.sources: list[int] = []
        super().__init__([core.Var(atom.aval)], list(eqns), [atom])  # it has no product

    def _result(self, atom: Any, /) -> int:
        """A place here is the number of an axis of the loop, from 1, or else 0."""
        numbers = {x: at for at, x in enumerate((*self._loop.batch, *self._loop.small), 1)}
        places = tuple(numbers.get(axis, 0) for axis in range(aval_of(atom).ndim))
        value = self._value(atom, places, self._top)
        is_converted = aval_of(atom).dtype.name != self._dtype
        return self._step("convert", self._dtype, value) if is_converted else value

    def _translated(self, atom: Any, places: Places, scope: Scope) -> int:
        eqn = scope.producers.get(atom) if isinstance(atom, core.Var) else None
        if eqn is None or eqn.primitive is not lax.transpose_p:
            return super()._translated(atom, places, scope)
        before = (x for _, x in sorted(zip(eqn.params["permutation"], places, strict=True)))
        return self._value(eqn.invars[0], tuple(before), scope)

    def _operand(self, atom: Any, places: Places) -> int:
        aval, count = aval_of(atom), len(self._loop.batch)
        axes = {places[x]: x for x in long_axes(atom)}
        slot = self._slot_of(atom, tuple(axes.get(at) for at in range(1, count + 1)))
        small = [x for x in long_axes(atom) if places[x] > count]
        strides = row_major_strides([aval.shape[x] for x in small])
        by_place = {places[x]: stride for x, stride in zip(small, strides, strict=True)}
        sizes = enumerate(self._small_sizes, count + 1)
        steps = walk((Axis(size, by_place.get(at, 0), 0, 0) for at, size in sizes), "a")
        key = (slot, Broadcast(aval.dtype.name, tuple(steps)))
        if key not in self._operands:
            self._operands[key] = len(self.sources)
            self.sources.append(slot)
        return self._step("operand", aval.dtype.name, number=self._operands[key])
