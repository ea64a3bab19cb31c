"""Finds the equation that makes a value, even inside a `jit`, and adds equations to a jaxpr."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jax import lax
from jax.extend import core

from jax_gemm import _compat
from jax_gemm.rewriting.graph import Eqn, Graph, variables


def renamed(like: Eqn, body: core.Jaxpr, inputs: Sequence[Any]) -> tuple[list[Eqn], list[Any]]:
    """The equations and results of `body`, applied to `inputs`, with new variables."""
    names = dict(zip(body.invars, inputs, strict=True))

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


def traced(like: Eqn, function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """The equations and results of `function`, as if it were called beside `like`."""
    with _compat.context_of(like):
        closed = _compat.traced_for_lowering(function, [x.aval for x in inputs])
    eqns, results = renamed(like, closed.jaxpr, inputs)
    return [eqn.replace(source_info=like.source_info) for eqn in eqns], results


def _is_plain_call(eqn: Eqn) -> bool:
    """Whether it is a `jit` that means no more than its equations."""
    if eqn.primitive.name != "jit" or _compat.has_side_effects(eqn):
        return False
    params, body = eqn.params, eqn.params["jaxpr"].jaxpr
    shardings = (*params["in_shardings"], *params["out_shardings"])
    is_placed = any(type(x).__name__ != "UnspecifiedValue" for x in shardings)
    has_layouts = any((*params["in_layouts"], *params["out_layouts"]))
    is_set_apart = eqn.ctx.compute_type or eqn.ctx.xla_metadata
    return not (body.constvars or is_placed or has_layouts or is_set_apart)


class Makers:
    """A graph seen with its `jit`s inlined. `edited` inlines only those that it has to."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._bodies: dict[Eqn, tuple[list[Eqn], list[Any]]] = {}
        self._inner: dict[Any, Eqn] = {}  # the maker of each value inside a call
        self._callers: dict[Eqn, Eqn] = {}
        self._inlined: set[Eqn] = set()

    def _nearest(self, atom: Any) -> Eqn | None:
        is_variable = isinstance(atom, core.Var)
        return self._inner.get(atom) or self._graph.producer(atom) if is_variable else None

    def source(self, atom: Any) -> Any:
        """The same value, where it is first made."""
        while (call := self._nearest(atom)) is not None and _is_plain_call(call):
            if call not in self._bodies:
                self._bodies[call] = renamed(call, call.params["jaxpr"].jaxpr, call.invars)
                for eqn in self._bodies[call][0]:
                    self._callers[eqn] = call
                    self._inner.update(dict.fromkeys(eqn.outvars, eqn))
            atom = self._bodies[call][1][call.outvars.index(atom)]
        return atom

    def of(self, atom: Any) -> Eqn | None:
        return self._nearest(self.source(atom))

    def expose(self, atoms: Iterable[Any]) -> None:
        """Has `edited` inline the calls in which these are made."""
        for var in variables(atoms):
            eqn = self._inner.get(var)
            while eqn in self._callers:
                self._inlined.add(eqn := self._callers[eqn])

    def edited(self, replacements: dict[Eqn, list[Eqn]]) -> Graph:
        eqns = (x for eqn in self._graph.ordered() for x in replacements.get(eqn, [eqn]))
        return Graph(self._graph.like, self._flattened(eqns), self._graph.outvars)

    def _flattened(self, eqns: Iterable[Eqn]) -> Iterator[Eqn]:
        for eqn in eqns:
            if eqn not in self._inlined:
                yield eqn
                continue
            body, results = self._bodies[eqn]
            yield from self._flattened(body)
            for result, var in zip(results, eqn.outvars, strict=True):
                yield eqn.replace(
                    primitive=lax.copy_p, invars=[result], outvars=[var], params={}, effects=set()
                )
