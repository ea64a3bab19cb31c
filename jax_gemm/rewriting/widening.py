"""Marks each operand of a product that is widened from narrow values."""

import weakref
from typing import Any

from jax import lax
from jax.extend import core

from jax_gemm import _compat
from jax_gemm.lowering.widened import mark_widened, widened_p
from jax_gemm.ops.product_primitive import product_p
from jax_gemm.ops.ragged_primitive import ragged_p
from jax_gemm.rewriting.calls import Constants
from jax_gemm.rewriting.formulas import Formulas, is_narrow, is_wide
from jax_gemm.rewriting.graph import Eqn, Graph
from jax_gemm.rewriting.makers import Makers
from jax_gemm.rewriting.packing import MASKS
from jax_gemm.rewriting.parts import Part
from jax_gemm.rewriting.patterns import aval_of

# A product sees through these, so they stay after the marker and the values are not copied.
_VIEWS = (lax.transpose_p, lax.broadcast_in_dim_p)

_has_narrow: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def may_widen(jaxpr: core.Jaxpr) -> bool:
    """A quick test for narrow or packed values, in it or in a nested jaxpr."""
    if (found := _has_narrow.get(jaxpr)) is None:
        found = _has_narrow[jaxpr] = any(map(_may_widen, jaxpr.eqns))
    return found


def _may_widen(eqn: Eqn) -> bool:
    if eqn.primitive is lax.and_p:
        masks = [x.val for x in eqn.invars if isinstance(x, core.Literal) and not aval_of(x).ndim]
        if any(int(x) in MASKS for x in masks):
            return True
    return (
        eqn.primitive is lax.shift_right_arithmetic_p
        or any(is_narrow(getattr(x.aval, "dtype", None)) for x in eqn.invars)
        or any(map(may_widen, core.jaxprs_in_params(eqn.params)))
    )


def has_markable_operands(eqn: Eqn) -> bool:
    return eqn.primitive in (product_p, ragged_p) or _compat.is_ragged_dot(eqn)


def with_operands_marked(graph: Graph, constants: Constants) -> Graph:
    marking = _Marking(graph, constants)
    replacements = {x: marking.marked(x) for x in filter(has_markable_operands, graph.ordered())}
    if all(eqns[-1] is eqn for eqn, eqns in replacements.items()):
        return graph
    graph = marking.makers.edited(replacements)
    graph.prune(x for eqn in replacements for x in eqn.invars)
    return graph


class _Marking:
    def __init__(self, graph: Graph, constants: Constants) -> None:
        self._graph = graph
        self.makers = Makers(graph, constants)
        self._formulas = Formulas(self.makers)
        self._marked: dict[Any, Any] = {}  # so that a gated pair still shares its operand
        self._added: list[Eqn] = []

    def marked(self, product: Eqn) -> list[Eqn]:
        """The product with its operands marked, after the equations that this takes."""
        self._added, invars = [], list(product.invars)
        invars[:2] = (self._operand(product, x) for x in invars[:2])
        is_same = all(x is y for x, y in zip(invars, product.invars, strict=True))
        return [product] if is_same else [*self._added, product.replace(invars=invars)]

    def _operand(self, product: Eqn, atom: Any) -> Any:
        # The lowering needs no marker on codes that the product takes as they are.
        if not (isinstance(atom, core.Var) and is_wide(aval_of(atom).dtype)):
            return atom
        if atom not in self._marked:
            self._marked[atom] = self._newly_marked(product, atom)
        return self._marked[atom]

    def _newly_marked(self, product: Eqn, var: Any) -> Any:
        view = self._graph.producer(var)
        if view is not None and view.primitive in _VIEWS and len(view.invars) == 1:
            if (source := self._operand(product, view.invars[0])) is view.invars[0]:
                return var
            viewed = core.Var(var.aval)
            self._added.append(view.replace(invars=[source], outvars=[viewed]))
            return viewed
        is_marked = view is not None and view.primitive is widened_p
        if is_marked or not var.aval.ndim or (formula := self._formulas.of(var)) is None:
            return var
        parts = [Part.of(var), *formula.parts()]
        eqns, (marked,) = self.makers.computed(product, parts, mark_widened) or ([], [var])
        self._added += eqns
        return marked
