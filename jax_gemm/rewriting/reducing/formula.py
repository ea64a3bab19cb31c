"""Translates the terms of some reductions into one epilogue."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend import core

from jax_gemm.model.elements import HALF_FLOATS
from jax_gemm.model.epilogue import SIGNED_WORDS, kind_of
from jax_gemm.rewriting.graph import Eqn
from jax_gemm.rewriting.reducing.rows import IrreducibleError, Piece, Rows, outermost_first
from jax_gemm.rewriting.translation import Places, Scope, Translation

_TERM_TYPES = {
    **{x: x for x in ("float32", "float64", *SIGNED_WORDS)},
    **dict.fromkeys(HALF_FLOATS, "float32"),
    **dict.fromkeys(("bool", "int8", "uint8", "int16", "uint16"), "int32"),
}
_POWERS_OF_TWO = {2.0**x for x in range(-126, 127)}


class Term(NamedTuple):
    var: Any  # as large as the product
    reducer: str


class _Arranged(NamedTuple):
    """An operand of the epilogue, which is read with its pieces in the order of the rows."""

    atom: Any
    pieces: tuple[Piece, ...]

    @property
    def aval(self) -> Any:
        shape = [x.size for x in outermost_first(self.pieces)]
        return jax.ShapeDtypeStruct(shape, self.atom.aval.dtype)

    def of(self, array: jax.Array) -> jax.Array:
        order = [*map(self.pieces.index, outermost_first(self.pieces))]
        return lax.transpose(lax.reshape(array, [x.size for x in self.pieces]), order)


class RowFormula(Translation):
    """`places` has the strides in the product of each term's axes."""

    def __init__(
        self, rows: Rows, eqns: Sequence[Eqn], terms: Sequence[Term], places: Mapping[Any, Places]
    ) -> None:
        self._rows, self._places = rows, places
        self._arranged: dict[tuple[int, Places], _Arranged] = {}
        super().__init__(rows.product.outvars, eqns, terms)
        reducers = tuple(x.reducer for x in terms)
        self.epilogue = self.epilogue._replace(reducers=reducers, row_length=rows.length)

    def operands(self, value_of: Callable[[Any], jax.Array]) -> list[jax.Array]:
        return [x.of(value_of(x.atom)) for x in self.arrays]

    def _result(self, term: Term) -> int:
        dtype = term.var.aval.dtype.name
        if dtype not in _TERM_TYPES:
            raise IrreducibleError
        step = self._value(term.var, self._places[term.var], self._top)
        if dtype in HALF_FLOATS and term.reducer.startswith("arg"):
            step = self._step("convert", dtype, step)  # it rounds, so that the same terms tie
        return (
            step if _TERM_TYPES[dtype] == dtype else self._step("convert", _TERM_TYPES[dtype], step)
        )

    def _translated(self, atom: Any, places: Places, scope: Scope) -> int:
        eqn = scope.producers.get(atom) if isinstance(atom, core.Var) else None
        if eqn is None or eqn.primitive is not lax.transpose_p:
            return super()._translated(atom, places, scope)
        before = tuple(places[at] for at in np.argsort(eqn.params["permutation"]))
        return self._value(eqn.invars[0], before, scope)

    def _applied(self, eqn: Eqn, dtype: str, inputs: list[int]) -> int:
        """A division by a power of two becomes a product, which can fuse with a sum."""
        last = [*self._steps][inputs[-1]]
        is_by_constant = eqn.primitive is lax.div_p and last.operation == "constant"
        if is_by_constant and dtype == "float32" and abs(last.value) in _POWERS_OF_TWO:
            return self._step("mul", dtype, inputs[0], self._constant(1 / last.value, dtype))
        return super()._applied(eqn, dtype, inputs)

    def _constant(self, value: Any, dtype: str) -> int:
        if kind_of(dtype) == "i" and float(value) != int(value):  # a step holds a float64
            raise IrreducibleError
        return super()._constant(value, dtype)

    def _operand(self, atom: Any, places: Places) -> int:
        pieces = self._rows.pieces(atom.aval.shape, places)
        ordered = outermost_first(pieces)
        if ordered != pieces and atom.aval.size == self._size:  # a copy as large as the product
            raise IrreducibleError
        arranged = self._arranged.setdefault((id(atom), places), _Arranged(atom, tuple(pieces)))
        return super()._operand(arranged, tuple(x.place for x in ordered))
