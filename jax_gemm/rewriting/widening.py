"""Marks each operand of a product that is widened from narrow values."""

import weakref
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core

from jax_gemm import _compat
from jax_gemm.ops.product_primitive import product_p
from jax_gemm.ops.ragged_primitive import ragged_p
from jax_gemm.ops.widened_primitive import mark_widened
from jax_gemm.rewriting.formulas import Formulas, is_narrow, is_wide
from jax_gemm.rewriting.graph import Eqn, Graph, variables
from jax_gemm.rewriting.makers import Makers, traced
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
        masks = [x.val for x in eqn.invars if isinstance(x, core.Literal) and not x.aval.shape]
        if any(int(x) in MASKS for x in masks):
            return True
    return (
        eqn.primitive is lax.shift_right_arithmetic_p
        or any(is_narrow(getattr(x.aval, "dtype", None)) for x in eqn.invars)
        or any(map(may_widen, core.jaxprs_in_params(eqn.params)))
    )


def _is_product(eqn: Eqn) -> bool:
    return eqn.primitive in (product_p, ragged_p) or _compat.is_ragged_dot(eqn)


def with_operands_marked(graph: Graph) -> Graph:
    marking = _Marking(graph)
    replacements = {eqn: marking.marked(eqn) for eqn in filter(_is_product, graph.ordered())}
    changed = [eqns[-1] for eqn, eqns in replacements.items() if eqns[-1] is not eqn]
    if not changed:
        return graph
    graph = marking.makers.edited(replacements)
    for eqn in changed:
        _make_weights_early(graph, eqn)
    graph.prune(x for eqn in replacements for x in eqn.invars)
    return graph


class _Marking:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.makers = Makers(graph)
        self._formulas = Formulas(self.makers)
        self._marked: dict[Any, Any] = {}  # so that a gated pair still shares its operand
        self._added: list[Eqn] = []

    def marked(self, product: Eqn) -> list[Eqn]:
        """The product with its operands marked, after the equations that this takes."""
        self._added, invars = [], list(product.invars)
        for side in (0, 1):
            own, other = (aval_of(product.invars[x]).dtype for x in (side, 1 - side))
            if is_wide(own):
                invars[side] = self._operand(product, invars[side], own)
            elif is_narrow(own) and is_wide(other) and _keeps_its_type(product, other):
                invars[side] = self._operand(product, invars[side], other)
        is_same = all(x is y for x, y in zip(invars, product.invars, strict=True))
        return [product] if is_same else [*self._added, product.replace(invars=invars)]

    def _operand(self, product: Eqn, atom: Any, dtype: Any) -> Any:
        if not isinstance(atom, core.Var):
            return atom
        if (atom, dtype) not in self._marked:
            self._marked[atom, dtype] = self._newly_marked(product, atom, dtype)
        return self._marked[atom, dtype]

    def _newly_marked(self, product: Eqn, var: Any, dtype: Any) -> Any:
        view = self._graph.producer(var)
        if view is not None and view.primitive in _VIEWS and len(view.invars) == 1:
            if (source := self._operand(product, view.invars[0], dtype)) is view.invars[0]:
                return var
            viewed = core.Var(var.aval.update(dtype=dtype))
            self._added.append(view.replace(invars=[source], outvars=[viewed]))
            return viewed
        formula = self._formulas.of(var)
        if formula is None or not var.aval.ndim:
            return var
        return self._marker(product, [Part.of(var).astype(dtype), *formula.parts()]) or var

    def _marker(self, product: Eqn, parts: Sequence[Part]) -> Any:
        inputs = list(dict.fromkeys(x for part in parts for x in part.atoms()))

        def mark(*arrays: jax.Array) -> jax.Array:
            given = dict(zip(inputs, arrays, strict=True))
            return mark_widened(*(x.computed(given) for x in parts))

        try:
            eqns, (result,) = traced(product, mark, inputs)
        except _compat.ShardingTypeError:  # the parts cannot be split as the array is
            return None
        self.makers.expose(inputs)
        self._added += eqns
        return result


def _keeps_its_type(product: Eqn, dtype: Any) -> bool:
    """Whether a product of mixed types is the same once both operands have this one."""
    is_given = product.params.get("preferred_element_type") is not None
    return is_given or aval_of(product.outvars[0]).dtype == dtype


def _make_weights_early(graph: Graph, product: Eqn) -> None:
    """Makes its second operand before the earlier products of the same first, for a gated pair."""
    users = [x for var in variables(product.invars[:1]) for x in graph.users(var)]
    start = min(graph.place[x] for x in (*users, product) if _is_product(x))
    moved: set[Eqn] = set()
    waiting = [product.invars[1]]
    while waiting:
        eqn = graph.producer(waiting.pop())
        if eqn is None or eqn in moved or graph.place[eqn] < start:
            continue
        if _is_product(eqn) or _compat.has_side_effects(eqn):
            return
        moved.add(eqn)
        waiting += eqn.invars
    if moved:
        order = sorted(graph.ordered(), key=lambda x: graph.place[x] >= start and x not in moved)
        graph.place.update({eqn: place for place, eqn in enumerate(order)})
