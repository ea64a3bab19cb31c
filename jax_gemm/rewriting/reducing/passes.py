"""Plans the passes over a product that give all its reductions, and runs a piece by them.

A pass computes the product anew. A second one is needed for rows that run the other way, or for
terms that depend on what an earlier pass found.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad

from jax_gemm import _compat
from jax_gemm.lowering.views import row_major_strides
from jax_gemm.model.epilogue import MAX_WEIGHTED_SUMS, kind_of
from jax_gemm.ops.fused_primitive import fused_product
from jax_gemm.ops.product_primitive import product_p
from jax_gemm.rewriting.graph import Eqn, variables
from jax_gemm.rewriting.patterns import aval_of
from jax_gemm.rewriting.reducing.formula import RowFormula, Term
from jax_gemm.rewriting.reducing.rows import IrreducibleError, Rows, outermost_first
from jax_gemm.rewriting.reducing.spelling import run
from jax_gemm.rewriting.translation import Places, is_translatable, only_adds_or_drops_axes
from jax_gemm.routing.request import Request

REDUCTIONS = {
    **{f"reduce_{x}": x for x in ("sum", "max", "min")},
    **{x: x for x in ("argmax", "argmin")},
    **{"reduce_or": "max", "reduce_and": "min"},
}
_MOST_PASSES = 3


class _Pass(NamedTuple):
    rows: Rows
    after: int  # the passes, one after another, that its terms need


class _Reduction(NamedTuple):
    term: Term
    during: _Pass
    shift: Any = None  # if it sums exp(term - shift)


class Passes:
    """For a piece as `spelled` gives it. Raises `IrreducibleError` if it has no such plan."""

    def __init__(self, closed: Any) -> None:
        self._closed, eqns = closed, closed.jaxpr.eqns
        self._product = next(x for x in eqns if x.primitive is product_p)
        source = self._product.outvars[0]
        self._size = source.aval.size
        self._producers = {var: eqn for eqn in eqns for var in eqn.outvars}
        # For each value that is as large as the product and comes from it, its axes' strides there.
        self._places: dict[Any, Places] = {source: tuple(row_major_strides(source.aval.shape))}
        self._after: dict[Any, int] = {}
        self._reductions: dict[Eqn, _Reduction] = {}
        for eqn in eqns:
            self._note(eqn)
        if any(x in self._places for x in variables(closed.jaxpr.outvars)):
            raise IrreducibleError

        self._terms: dict[_Pass, dict[Term, None]] = {}
        wanted = {x[:2] for x in self._reductions.values()}
        for term, during, _ in self._reductions.values():
            if not (term.reducer == "max" and (Term(term.var, "logsumexp"), during) in wanted):
                self._terms.setdefault(during, {})[term] = None
        steps = [x for x in eqns if self._is_a_step(x)]
        self._formulas = {
            x: RowFormula(x.rows, steps, [*y], self._places) for x, y in self._terms.items()
        }
        are_short = all(x.epilogue.is_within_budget for x in self._formulas.values())
        if not (0 < len(self._formulas) <= _MOST_PASSES and are_short):
            raise IrreducibleError

    def _is_a_step(self, eqn: Eqn) -> bool:
        if any(getattr(x.aval, "size", 0) != self._size for x in eqn.outvars):
            return False
        may_lie_otherwise = eqn.primitive is lax.reshape_p and eqn.outvars[0] not in self._places
        if may_lie_otherwise and not only_adds_or_drops_axes(eqn):
            return False
        return eqn.primitive is lax.transpose_p or is_translatable(eqn, on_words=True)

    def _passes_before(self, atom: Any) -> int:
        return self._after.get(atom, 0) if isinstance(atom, core.Var) else 0

    def _note(self, eqn: Eqn) -> None:
        after = max(map(self._passes_before, eqn.invars), default=0)
        whole = [x for x in variables(eqn.invars) if x in self._places]
        if whole and eqn.primitive.name in REDUCTIONS:
            found = self._reductions[eqn] = self._reduction(eqn)
            after = max(after, found.during.after + 1)
        elif whole:
            self._places[eqn.outvars[0]] = self._places_after(eqn, whole)
            if not self._is_a_step(eqn):
                raise IrreducibleError
        self._after.update(dict.fromkeys(eqn.outvars, after))

    def _places_after(self, eqn: Eqn, whole: Sequence[Any]) -> Places:
        places = self._places[whole[0]]
        if eqn.primitive is lax.transpose_p:
            return tuple(places[x] for x in eqn.params["permutation"])
        long, *others = (
            [y for size, y in zip(x.aval.shape, self._places[x], strict=True) if size > 1]
            for x in whole
        )
        shape = getattr(eqn.outvars[0].aval, "shape", ()) if eqn.outvars else ()
        if math.prod(shape) != self._size or any(x != long for x in others):
            raise IrreducibleError
        if [x for x in shape if x > 1] == [x for x in whole[0].aval.shape if x > 1]:
            return tuple(long.pop(0) if size > 1 else 0 for size in shape)
        if long != sorted(long, reverse=True):
            raise IrreducibleError
        return tuple(row_major_strides(shape))

    def _reduction(self, eqn: Eqn) -> _Reduction:
        var, axes = eqn.invars[0], eqn.params["axes"]
        aval, reducer = aval_of(var), REDUCTIONS[eqn.primitive.name]
        if eqn.primitive.name in ("reduce_or", "reduce_and") and kind_of(aval.dtype.name) != "b":
            raise IrreducibleError
        for rows in sorted((Rows(self._product, x) for x in (1, 0)), key=lambda x: -x.length):
            pieces = rows.pieces(aval.shape, self._places[var])
            reduced = [x for x in pieces if x.axis in axes]
            along = [x for x in pieces if x.place < rows.length]
            if rows.length <= MAX_WEIGHTED_SUMS or not {*along} <= {*reduced}:
                continue
            if reducer.startswith("arg") and reduced != outermost_first(along):
                continue
            if reducer == "sum" and reduced == along and (found := self._exponentials(eqn, rows)):
                return found
            return _Reduction(Term(var, reducer), _Pass(rows, self._passes_before(var)))
        raise IrreducibleError

    def _exponentials(self, total: Eqn, rows: Rows) -> _Reduction | None:
        """A sum of exp(term - shift) need not wait for a shift that a whole row shares."""
        eqn = self._producers[total.invars[0]]
        while eqn.primitive is lax.convert_element_type_p and _is_real(eqn.outvars[0]):
            eqn = self._producers[eqn.invars[0]]
        if eqn.primitive is not lax.exp_p or not _is_real(eqn.outvars[0]):
            return None
        if (eqn := self._producers[eqn.invars[0]]).primitive is not lax.sub_p:
            return None
        var, shift = eqn.invars
        after, shape = self._passes_before(var), aval_of(shift).shape
        is_shared = not shape or all(shape[x] == 1 for x in total.params["axes"])
        if not is_shared or self._passes_before(shift) <= after:
            return None
        return _Reduction(Term(var, "logsumexp"), _Pass(rows, after), shift)

    def __call__(self, request: Request, *inputs: Any) -> list[jax.Array]:
        jaxpr = self._closed.jaxpr
        given = (*jaxpr.constvars, *jaxpr.invars), (*self._closed.consts, *inputs)
        values = dict(zip(*given, strict=True))
        found: dict[_Pass, dict[Term, jax.Array]] = {}

        def value_of(atom: Any) -> Any:
            if isinstance(atom, core.Literal):
                return atom.val
            if atom not in values:
                eqn = self._producers[atom]
                if reduction := self._reductions.get(eqn):
                    values[atom] = self._finished(eqn, results_of(reduction.during), value_of)
                else:
                    results = run(eqn, [*map(value_of, eqn.invars)])
                    values.update(zip(eqn.outvars, results, strict=True))
            return values[atom]

        def results_of(during: _Pass) -> dict[Term, jax.Array]:
            if during not in found:
                formula = self._formulas[during]
                arrays = [*map(value_of, during.rows.operands), *formula.operands(value_of)]
                factors = during.rows.factors._replace(request=request, passes=len(self._formulas))
                results = fused_product(factors, formula.epilogue, arrays)
                found[during] = dict(zip(self._terms[during], results, strict=True))
            return found[during]

        return [*map(value_of, jaxpr.outvars)]

    def _finished(self, eqn: Eqn, results: dict[Term, jax.Array], value_of: Any) -> jax.Array:
        term, during, shift = self._reductions[eqn]
        aval, out = aval_of(term.var), aval_of(eqn.outvars[0])

        def spread(rows: jax.Array) -> jax.Array:
            return during.rows.spread(rows, aval.shape, self._places[term.var])

        result = results[term] if term in results else results[Term(term.var, "logsumexp")][0]
        if shift is not None:
            largest, total = map(spread, result)
            scale = jnp.exp(largest - value_of(shift).astype(largest.dtype))
            result = jnp.where(jnp.isfinite(largest), total * scale, scale)
        elif term.reducer.startswith("arg"):
            result = spread(result)
        else:  # the equation may also reduce across the rows
            result = spread(result.astype(bool) if aval.dtype == bool else result)
            (result,) = run(eqn, [result])
        # In a shard_map, an operand of the epilogue may vary where the product does not.
        result, _ = _compat.vary_together(result, ad.zeros_like_aval(out))
        return result.astype(out.dtype).reshape(out.shape)


def _is_real(var: Any) -> bool:
    return kind_of(var.aval.dtype.name) == "f"
