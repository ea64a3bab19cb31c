"""Finds the equation that makes a value, even inside a `jit`, and adds equations to a jaxpr."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend import core

from jax_gemm import _compat
from jax_gemm.rewriting.calls import Constants, body_of, constants_of
from jax_gemm.rewriting.graph import Eqn, Graph, variables
from jax_gemm.rewriting.parts import Part, is_current


def _renamed(like: Eqn, body: core.Jaxpr, inputs: Sequence[Any]) -> tuple[list[Eqn], list[Any]]:
    """The equations and results of `body`, with new variables. Its constants come first."""
    names = dict(zip((*body.constvars, *body.invars), inputs, strict=True))

    def name_of(atom: Any) -> Any:
        return names[atom] if isinstance(atom, core.Var) else atom

    eqns = []
    for eqn in body.eqns:
        invars, outvars = list(map(name_of, eqn.invars)), [core.Var(x.aval) for x in eqn.outvars]
        names.update(zip(eqn.outvars, outvars, strict=True))
        source = eqn.source_info.replace(
            name_stack=like.source_info.name_stack + eqn.source_info.name_stack
        )
        eqns.append(eqn.replace(invars=invars, outvars=outvars, source_info=source))
    return eqns, list(map(name_of, body.outvars))


def _is_plain_call(eqn: Eqn) -> bool:
    """Whether it is a `jit` that means no more than its equations."""
    if eqn.primitive.name != "jit" or _compat.has_side_effects(eqn):
        return False
    params = eqn.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    is_placed = any(type(x).__name__ != "UnspecifiedValue" for x in shardings)
    has_layouts = any((*params["in_layouts"], *params["out_layouts"]))
    return not (is_placed or has_layouts)


class Makers:
    """A graph seen with its `jit`s inlined. `edited` inlines only those that it has to."""

    def __init__(self, graph: Graph, constants: Constants) -> None:
        self._graph = graph
        self._constants = dict(constants)
        self._bodies: dict[Eqn, tuple[list[Eqn], list[Any]]] = {}
        self._inner: dict[Any, Eqn] = {}  # the maker of each value inside a call
        self._calls: dict[Any, Eqn] = {}  # the call that each such value lies in
        self._inlined: set[Eqn] = set()

    def _nearest(self, atom: Any) -> Eqn | None:
        is_variable = isinstance(atom, core.Var)
        return self._inner.get(atom) or self._graph.producer(atom) if is_variable else None

    def _open(self, call: Eqn) -> None:
        body = body_of(call)
        held = {var: core.Var(var.aval) for var in body.constvars}
        self._constants.update((held[var], x) for var, x in constants_of(call.params["jaxpr"]))
        eqns, _ = self._bodies[call] = _renamed(call, body, [*held.values(), *call.invars])
        made = {var: eqn for eqn in eqns for var in eqn.outvars}
        self._inner.update(made)
        self._calls.update(dict.fromkeys((*made, *held.values()), call))

    def source(self, atom: Any) -> Any:
        """The same value, where it is first made."""
        while (call := self._nearest(atom)) is not None and _is_plain_call(call):
            if call not in self._bodies:
                self._open(call)
            atom = self._bodies[call][1][call.outvars.index(atom)]
        return atom

    def of(self, atom: Any) -> Eqn | None:
        return self._nearest(self.source(atom))

    def constant(self, atom: Any) -> np.ndarray | None:
        """Its elements, if it is a literal or one of the known constants."""
        if isinstance(atom := self.source(atom), core.Literal):
            return np.asarray(atom.val)
        elements = self._constants.get(atom)
        return None if elements is None else np.reshape(elements, atom.aval.shape)

    def expose(self, atoms: Iterable[Any]) -> bool:
        """Has `edited` inline the calls in which these are made, unless one holds constants."""
        calls = set()
        for var in variables(atoms):
            while var in self._calls:
                calls.add(call := self._calls[var])
                var = call.outvars[0]
        if any(body_of(x).constvars for x in calls):
            return False
        self._inlined |= calls
        return True

    def computed(
        self, like: Eqn, parts: Sequence[Part], finish: Callable[..., Any]
    ) -> tuple[list[Eqn], list[Any]] | None:
        """Equations to put before `like` that apply `finish` to the parts, and their results."""
        inputs = list(dict.fromkeys(x for part in parts for x in part.atoms()))

        def function(*arrays: Any) -> Any:
            given = dict(zip(inputs, arrays, strict=True))
            return finish(*(x.computed(given) for x in parts))

        try:
            with _compat.context_of(like):
                if not all(is_current(x.aval.sharding.mesh) for x in inputs):
                    return None
                closed = _compat.traced_for_lowering(function, [x.aval for x in inputs])
        except _compat.ShardingTypeError:  # the parts cannot be split as their array is
            return None
        if not self.expose(inputs):
            return None
        eqns, results = _renamed(like, closed.jaxpr, inputs)
        return [eqn.replace(source_info=like.source_info) for eqn in eqns], results

    def edited(self, replacements: Mapping[Eqn, Sequence[Eqn]]) -> Graph:
        eqns = self._flattened(self._graph.ordered(), replacements)
        return Graph(self._graph.like, eqns, self._graph.outvars)

    def _flattened(
        self, eqns: Iterable[Eqn], replacements: Mapping[Eqn, Sequence[Eqn]]
    ) -> Iterator[Eqn]:
        for eqn in eqns:
            if eqn not in self._inlined:
                yield from replacements.get(eqn, [eqn])
                continue
            body, results = self._bodies[eqn]
            yield from self._flattened(body, {})
            for result, var in zip(results, eqn.outvars, strict=True):
                yield eqn.replace(
                    primitive=lax.copy_p, invars=[result], outvars=[var], params={}, effects=set()
                )
