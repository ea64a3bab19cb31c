"""Turns the equations of a chain into its slots and stages."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax import lax
from jax.extend import core

from jax_gemm.lowering.arithmetic import is_highest, sum_type
from jax_gemm.lowering.views import row_major_strides
from jax_gemm.model.chain import Array, Chain, Factor, Slot, Stage
from jax_gemm.model.epilogue import Broadcast, Epilogue, Step, bare_epilogue
from jax_gemm.ops.product_primitive import product_p
from jax_gemm.rewriting.chains.batches import (
    Batches,
    is_a_step,
    is_a_view,
    long_axes,
    operand_type,
    size_along,
    small_axes,
)
from jax_gemm.rewriting.chains.formula import Along, Formula, Loop
from jax_gemm.rewriting.chains.merging import with_formulas_merged
from jax_gemm.rewriting.graph import Eqn
from jax_gemm.rewriting.patterns import aval_of, result_axes, roles_of

_LONGEST_SUM = 36  # one thread takes each sum, so a longer one is taken in two stages


def _as_slot(atom: Any, small: Sequence[int], dtype: str) -> Slot:
    return Slot(dtype, size_along(atom, small[:-1]), size_along(atom, small[-1:]))


def _as_array(atom: Any, batch: Along, slot: int) -> Array:
    shape = aval_of(atom).shape
    strides = row_major_strides(shape)
    axes = ((shape[x], strides[x]) for x in long_axes(atom) if x not in batch)
    return Array(slot, tuple(0 if x is None else strides[x] for x in batch), tuple(axes))


def _in_order(slot: Slot) -> Broadcast:
    return Broadcast(slot.dtype, ((slot.elements, 1),) if slot.elements > 1 else ())


def _in_the_order_of_memory(chain: Chain) -> Chain:
    """With its batch as most of its arrays have it, so that a block's members lie side by side."""
    arrays = (*chain.operands, *chain.results)
    order = sorted(
        range(len(chain.batch)), key=lambda axis: -sum(x.batch_strides[axis] for x in arrays)
    )
    operands, results = (
        tuple(
            x._replace(batch_strides=tuple(x.batch_strides[axis] for axis in order)) for x in each
        )
        for each in (chain.operands, chain.results)
    )
    batch = tuple(chain.batch[axis] for axis in order)
    return dataclasses.replace(chain, batch=batch, operands=operands, results=results)


class Stages:
    """Builds `chain`, whose operands are the `arrays`. `before` are steps that make operands."""

    def __init__(
        self,
        batches: Batches,
        members: Sequence[Eqn],
        before: Sequence[Eqn],
        results: Sequence[Any],
    ) -> None:
        self.arrays: list[Any] = []
        self._slots: list[Slot] = []
        self._operands: list[Array] = []
        self._stages: list[Stage] = []
        self._held: dict[tuple[int, Along], int] = {}
        self._filled: dict[Any, int] = {}
        self._steps = {x.outvars[0]: x for x in (*before, *members) if is_a_step(x)}

        factors = (x for eqn in members if eqn.primitive is product_p for x in eqn.invars)
        needed = {*map(id, results), *(id(self._viewed(x)) for x in factors)}
        for eqn in members:
            (var,), batch = eqn.outvars, batches.of[eqn.outvars[0]].axes
            if eqn.primitive is product_p:
                self._held[id(var), batch] = self._product(eqn, batch)
            elif eqn.primitive is lax.reduce_sum_p:
                self._held[id(var), batch] = self._sum(eqn, batch)
            elif id(var) in needed:
                self._held[id(var), batch] = self._value(var, batch)
                del self._steps[var]

        along = [batches.of[x].axes for x in results]
        stored = (
            _as_array(x, y, self._held[id(x), y]) for x, y in zip(results, along, strict=True)
        )
        sizes = tuple(aval_of(results[0]).shape[x] for x in along[0])
        parts = tuple(self._slots), tuple(self._operands), tuple(self._stages), tuple(stored)
        self.chain = _in_the_order_of_memory(with_formulas_merged(Chain(sizes, *parts)))

    def _viewed(self, atom: Any) -> Any:
        while isinstance(atom, core.Var) and (eqn := self._steps.get(atom)) and is_a_view(eqn):
            atom = eqn.invars[0]
        return atom

    def _slot_of(self, atom: Any, batch: Along) -> int:
        if (id(atom), batch) not in self._held:
            small = [x for x in long_axes(atom) if x not in batch]
            self._held[id(atom), batch] = len(self._slots)
            self._operands.append(_as_array(atom, batch, len(self._slots)))
            self._slots.append(_as_slot(atom, small, aval_of(atom).dtype.name))
            self.arrays.append(atom)
        return self._held[id(atom), batch]

    def _formula(self, atom: Any, loop: Loop, dtype: str) -> tuple[Epilogue, tuple[int, ...]]:
        formula = Formula(self._steps.values(), atom, loop, dtype, self._slot_of)
        return formula.epilogue, tuple(formula.sources)

    def _fill(self, slot: Slot, formula: Epilogue, sources: tuple[int, ...], **how: Any) -> int:
        self._stages.append(Stage(len(self._slots), formula, sources, **how))
        self._slots.append(slot)
        return len(self._slots) - 1

    def _value(self, var: Any, batch: tuple[int, ...]) -> int:
        small, dtype = small_axes(var, batch), aval_of(var).dtype.name
        formula = self._formula(var, Loop(batch, small), dtype)
        return self._fill(_as_slot(var, small, dtype), *formula)

    def _sum(self, eqn: Eqn, batch: tuple[int, ...]) -> int:
        (source,), (var,) = eqn.invars, eqn.outvars
        others = [x for x in range(aval_of(source).ndim) if x not in eqn.params["axes"]]
        kept = [others[x] for x in small_axes(var, batch)]
        summed = [x for x in long_axes(source) if x not in others]
        dtype, along = aval_of(var).dtype.name, tuple(others[x] for x in batch)
        slot, terms = _as_slot(source, kept, dtype), size_along(source, summed)
        if terms <= _LONGEST_SUM or len(summed) == 1:
            formula = self._formula(source, Loop(along, kept + summed), dtype)
            return self._fill(slot, *formula, terms=terms)
        *first, last = summed
        wide = sum_type(dtype).name
        columns = _as_slot(source, [*kept, last], wide)
        formula = self._formula(source, Loop(along, [*kept, last, *first]), wide)
        partial = self._fill(columns, *formula, terms=terms // columns.length)
        read = Epilogue((Step("operand", wide),), (_in_order(columns),), (0,))
        if wide != dtype:
            read = read._replace(steps=(*read.steps, Step("convert", dtype, (0,))), results=(1,))
        return self._fill(slot, read, (partial,), terms=columns.length)

    def _product(self, eqn: Eqn, batch: tuple[int, ...]) -> int:
        """Its rows are the outer axes of its result, whichever side they come from."""
        (var,), origins, dtype = eqn.outvars, result_axes(eqn), operand_type(eqn)
        assert dtype is not None
        small = [origins[x] for x in small_axes(var, batch)]
        factors, sizes = [], []
        for side in (1, 0) if small and small[-1].rhs is None else (0, 1):
            atom, along = eqn.invars[side], tuple(origins[x][side] for x in batch)
            outer = [axis for x in small if (axis := x[side]) is not None]
            summed = [x for x in roles_of(eqn, side).summed if x in long_axes(atom)]
            factors.append(self._factor(atom, along, outer, summed, dtype))
            sizes.append(size_along(atom, outer))
        out = aval_of(var).dtype.name
        return self._fill(
            Slot(out, *sizes),
            bare_epilogue(out),
            (),
            factors=tuple(factors),
            highest=is_highest(eqn.params["precision"]),
        )

    def _factor(
        self, atom: Any, batch: Along, outer: list[int], summed: list[int], dtype: str
    ) -> Factor:
        """A slot that holds it already, either way round and perhaps conjugated, or a new one."""
        ways = []
        for k_major, (line, element) in ((True, (outer, summed)), (False, (summed, outer))):
            slot = Slot(dtype, size_along(atom, line), size_along(atom, element))
            formula, sources = self._formula(atom, Loop(batch, line + element), dtype)
            operations = [x.operation for x in formula.steps]
            is_read = formula.operands == (_in_order(slot),) and self._slots[sources[0]] == slot
            if is_read and set(operations[1:]) <= {"conj"}:
                return Factor(sources[0], k_major, operations.count("conj") % 2 == 1)
            if (slot, formula, sources) in self._filled:
                return Factor(self._filled[slot, formula, sources], k_major, False)
            ways.append((slot, formula, sources))
        self._filled[ways[0]] = self._fill(*ways[0])
        return Factor(self._filled[ways[0]], True, False)
