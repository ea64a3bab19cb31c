"""The equations of one jaxpr, as a graph that can be edited."""

import collections
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from jax.extend import core

from jax_gemm import _compat
from jax_gemm.ops.shortcut import Shortcut, shortcut_p

Eqn = core.JaxprEqn


def variables(atoms: Iterable[Any]) -> list[Any]:
    return [atom for atom in atoms if isinstance(atom, core.Var)]


def free_variables(eqns: Sequence[Eqn]) -> list[Any]:
    made = {var for eqn in eqns for var in eqn.outvars}
    return list(dict.fromkeys(x for eqn in eqns for x in variables(eqn.invars) if x not in made))


def can_be_inlined(body: core.Jaxpr) -> bool:
    """Whether it has no constants, and makes each of its results once."""
    made = {var for eqn in body.eqns for var in eqn.outvars}
    results = made.intersection(variables(body.outvars))
    return not body.constvars and len(results) == len(body.outvars)


class Graph:
    def __init__(self, like: core.Jaxpr, eqns: Iterable[Eqn], outvars: Any = None) -> None:
        self.like = like
        self.outvars = list(like.outvars if outvars is None else outvars)
        self._returned = collections.Counter(variables(self.outvars))
        self.place: dict[Eqn, float] = {}
        self._producers: dict[Any, Eqn] = {}
        self._users: dict[Any, dict[Eqn, None]] = collections.defaultdict(dict)
        for place, eqn in enumerate(eqns):
            self.add(eqn, place)

    def ordered(self, eqns: Iterable[Eqn] | None = None) -> list[Eqn]:
        return sorted(self.place if eqns is None else eqns, key=self.place.__getitem__)

    def producer(self, atom: Any) -> Eqn | None:
        return self._producers.get(atom) if isinstance(atom, core.Var) else None

    def users(self, var: Any) -> list[Eqn]:
        return list(self._users[var])

    def only_user(self, var: Any) -> Eqn | None:
        """The one equation that uses a value, unless it has others or is returned."""
        users = self.users(var)
        return users[0] if len(users) == 1 and not self.is_returned(var) else None

    def is_wanted_beyond(self, var: Any, eqns: Container[Eqn]) -> bool:
        return self.is_returned(var) or any(x not in eqns for x in self.users(var))

    def is_returned(self, var: Any) -> bool:
        return isinstance(var, core.Var) and self._returned[var] > 0

    def add(self, eqn: Eqn, place: float) -> None:
        self.place[eqn] = place
        self._producers.update(dict.fromkeys(eqn.outvars, eqn))
        for var in variables(eqn.invars):
            self._users[var][eqn] = None

    def add_after(self, eqn: Eqn, earlier: Eqn) -> None:
        self.add(eqn, self.place[earlier])
        self.postpone([eqn], self.place[earlier])

    def _remove(self, eqn: Eqn) -> float:
        for var in eqn.outvars:
            del self._producers[var]
        for var in variables(eqn.invars):
            self._users[var].pop(eqn, None)
        return self.place.pop(eqn)

    def substitute(self, old: Eqn, new: Eqn) -> None:
        self.add(new, self._remove(old))

    def redirect(self, old: Any, new: Any, is_chosen: Callable[[Eqn], bool]) -> None:
        """Has the chosen users of `old`, and the jaxpr's results, take `new` instead."""
        for eqn in filter(is_chosen, self.users(old)):
            self.substitute(eqn, eqn.replace(invars=[new if x is old else x for x in eqn.invars]))
        if self.is_returned(old):
            self.outvars = [new if x is old else x for x in self.outvars]
            self._returned[new] += self._returned.pop(old)

    def inline(self, call: Eqn, body: core.Jaxpr) -> None:
        """Puts the equations of a call in its place, if its body `can_be_inlined`."""
        names: dict[Any, Any] = dict(
            zip((*body.invars, *body.outvars), (*call.invars, *call.outvars), strict=True)
        )
        place = self._remove(call)
        for number, eqn in enumerate(body.eqns):
            invars = [names[x] if isinstance(x, core.Var) else x for x in eqn.invars]
            outvars = [names.setdefault(x, core.Var(x.aval)) for x in eqn.outvars]
            moved = eqn.replace(invars=invars, outvars=outvars, source_info=call.source_info)
            self.add(moved, place + number / (4 * len(body.eqns)))

    def hoist(self, atom: Any, before: Eqn) -> None:
        """Has `atom` made before an equation, unless it needs that one or one with effects."""
        late: set[Eqn] = set()
        waiting, end = [atom], self.place[before]
        start = end - 1
        while waiting:
            if (eqn := self.producer(waiting.pop())) is None or eqn in late:
                continue
            if eqn is before or (self.place[eqn] >= end and _compat.has_side_effects(eqn)):
                return
            if self.place[eqn] < end:
                start = max(start, self.place[eqn])
            else:
                late.add(eqn)
                waiting += eqn.invars
        for number, eqn in enumerate(self.ordered(late), 1):
            self.place[eqn] = start + (end - start) * number / (len(late) + 1)

    def postpone(self, eqns: Iterable[Eqn], place: float) -> None:
        """Puts these earlier equations, in their order, just after that place."""
        moved = self.ordered(eqns)
        end = min((x for x in self.place.values() if x > place), default=place + 1) if moved else 0
        for number, eqn in enumerate(moved, 1):
            self.place[eqn] = place + (end - place) * number / (len(moved) + 1)

    def prune(self, atoms: Iterable[Any]) -> None:
        """Removes the equations that made these, and then their inputs, unless they are in use."""
        waiting = list(atoms)
        while waiting:
            eqn = self.producer(waiting.pop())
            if eqn is None or _compat.has_side_effects(eqn):
                continue
            if not any(self._users[var] or self.is_returned(var) for var in eqn.outvars):
                self._remove(eqn)
                waiting += eqn.invars

    def piece(self, invars: Sequence[Any], eqns: Sequence[Eqn], outvars: Any) -> core.Jaxpr:
        return _compat.new_jaxpr(self.like, invars, eqns, outvars)

    def shortcut(self, product: Eqn, plain: core.Jaxpr, fast: Shortcut, outvars: Any) -> Eqn:
        return product.replace(
            primitive=shortcut_p,
            invars=list(plain.invars),
            outvars=list(outvars),
            params={"plain": plain, "fast": fast},
        )
