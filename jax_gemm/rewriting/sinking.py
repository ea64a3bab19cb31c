"""Hands the parts of a widened operand to the `jit` or `scan` that multiplies by it.

That is how a backward pass gets its weights: the forward pass leaves them widened.
"""

import weakref
from collections.abc import Sequence
from typing import Any

from jax.extend import core

from jax_gemm import _compat
from jax_gemm.lowering.widened import widened_p
from jax_gemm.rewriting.calls import Constants, Passed, body_of, passed_by
from jax_gemm.rewriting.formulas import Formulas, is_wide
from jax_gemm.rewriting.graph import Eqn, Graph, variables
from jax_gemm.rewriting.makers import Makers
from jax_gemm.rewriting.parts import Part
from jax_gemm.rewriting.widening import has_markable_operands

_STEPS = ("transpose", "reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "mul")

# So that a function which is called twice stays one.
_bodies: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def _is_multiplied(body: core.Jaxpr, var: Any) -> bool:
    reached = {var}
    for eqn in body.eqns:
        if reached.isdisjoint(variables(eqn.invars)):
            continue
        if eqn.primitive.name == "dot_general" or has_markable_operands(eqn):
            return True
        given = (x for x in passed_by(eqn) if reached.intersection(variables([x.outside])))
        if any(_is_multiplied(body_of(eqn), x.inside) for x in given):
            return True
        if eqn.primitive.name in _STEPS:
            reached.update(eqn.outvars)
    return False


def with_parts_passed(jaxpr: core.Jaxpr, constants: Constants) -> list[Eqn]:
    """Its equations, where each such call takes the parts too, and starts with their marker."""
    calls = [x for x in jaxpr.eqns if x.primitive.name in ("jit", "scan")]
    if not calls:
        return jaxpr.eqns
    makers = Makers(Graph(jaxpr, jaxpr.eqns), constants)
    formulas, replacements = Formulas(makers), {}
    for call in calls:
        eqns = [call]
        for passed in [] if _compat.has_side_effects(call) else passed_by(call):
            is_float = is_wide(getattr(passed.inside.aval, "dtype", None))
            formula = formulas.of(passed.outside) if is_float else None
            if formula and passed.inside.aval.ndim and _is_multiplied(body_of(call), passed.inside):
                # Earlier operands may have been given their parts, but the body keeps its names.
                eqns[-1:] = _with_parts(makers, eqns[-1], passed, formula.parts())
        if eqns != [call]:
            replacements[call] = eqns
    return makers.edited(replacements).ordered() if replacements else jaxpr.eqns


def _with_parts(makers: Makers, call: Eqn, passed: Passed, parts: Sequence[Part]) -> list[Eqn]:
    if passed.is_stacked:
        parts = [x.repeated((parts[0].shape[0], *x.shape[1:])) for x in parts]
    made = makers.computed(call, parts, lambda *arrays: arrays)
    if made is None:
        return [call]
    eqns, atoms = made
    avals = tuple(_compat.entry_type(x.aval) if passed.is_stacked else x.aval for x in atoms)
    if None in avals:
        return [call]
    # A scan takes its stacked operands last, and those that stay the same first.
    is_last = passed.is_stacked or call.primitive.name == "jit"
    versions, key = _bodies.setdefault(call.params["jaxpr"], {}), (passed.inside, avals)
    if key not in versions:
        versions[key] = _compat.edited(
            call.params["jaxpr"], lambda body: _marked(call, body, passed.inside, avals, is_last)
        )
    return [*eqns, _compat.with_more_operands(call, versions[key], atoms, is_last)]


def _marked(call: Eqn, body: core.Jaxpr, wide: Any, avals: Any, is_last: bool) -> core.Jaxpr:
    parts, marked = [core.Var(x) for x in avals], core.Var(wide.aval)

    def reading_marked(eqn: Eqn) -> Eqn:
        invars = [marked if x is wide else x for x in eqn.invars]
        return eqn.replace(invars=invars) if marked in invars else eqn

    marker = call.replace(
        primitive=widened_p, invars=[wide, *parts], outvars=[marked], params={}, effects=set()
    )
    return body.replace(
        invars=[*body.invars, *parts] if is_last else [*parts, *body.invars],
        eqns=[marker, *map(reading_marked, body.eqns)],
        debug_info=body.debug_info.with_unknown_names(),
    )
