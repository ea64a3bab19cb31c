"""Decides which equations after a product its kernel takes, and which of their values it stores.

A value is wanted whole if it is returned, or used by something that XLA cannot fuse a loop into.
Those are stored. The rest, such as all that an activation keeps for its gradient, is computed again
from one earlier value, by XLA or by a later epilogue.
"""

import heapq
from collections.abc import Iterable, Sequence
from typing import Any

from jax_gemm import _compat
from jax_gemm.lowering.loop_fusion import is_ours
from jax_gemm.model.elements import FLOATS, FP8_RESULTS
from jax_gemm.model.epilogue import MAX_RESULTS
from jax_gemm.rewriting.graph import Eqn, Graph, variables
from jax_gemm.rewriting.patterns import aval_of
from jax_gemm.rewriting.translation import (
    can_follow,
    is_translatable,
    only_rearranges,
    rounds_to_fp8,
)

# These primitives may be moved before the product, so that an epilogue's operand is ready in time.
_MOVABLE = ("slice", "dynamic_slice", "transpose", "iota", "gather", "concatenate", "pad")
_MOST_FOR_AN_OPERAND = 24  # equations


def _size(var: Any) -> int:
    return int(var.aval.size)


def _is_storable(var: Any) -> bool:
    return var.aval.dtype.name in FLOATS or var.aval.dtype.name in FP8_RESULTS


def _is_loop(eqn: Eqn) -> bool:
    return is_translatable(eqn) or eqn.primitive.name in ("reduce_sum", "reduce_max", "reduce_min")


class Tail:
    """The elementwise equations after a product or a gated pair, which runs where its first is."""

    def __init__(
        self, graph: Graph, first: Eqn, sources: Sequence[Any], most: int, stores_fp8: bool
    ) -> None:
        self._graph = graph
        self._stores_fp8 = stores_fp8
        self._start = graph.place[first]
        self._sources = list(sources)
        self._size = _size(self._sources[0])
        self._values: dict[Any, None] = dict.fromkeys(self._sources)
        self._eqns: dict[Eqn, None] = {}
        self.constraint: Eqn | None = None
        self._grow(most)

        whole = [x for x in self._values if self._is_wanted_whole(x)]
        others = [x for x in self._values if x not in whole and graph.is_returned(x)]
        others += [x for x in self._values if any(self._is_other_use(x, y) for y in graph.users(x))]
        kept = self._bottlenecks(others)
        # Store at most one value for each product and one more, or MAX_RESULTS if all are whole.
        if len({*whole, *kept}) > (len(sources) + 1 if kept else MAX_RESULTS):
            whole, kept = [], self._bottlenecks([*whole, *others])
        # These results replace only the uses that need them whole. The others replace every use.
        self.whole = [x for x in whole if x not in kept]
        self.results = [*reversed(self.whole), *reversed(kept)]
        self.is_storable = bool(self.results) and all(map(_is_storable, self.results))
        self.saves_a_pass = any(x not in self._sources and x in whole for x in self.results)

    def takes_whole(self, eqn: Eqn) -> bool:
        return not (eqn in self._eqns or _is_loop(eqn))

    def _can_take(self, eqn: Eqn) -> bool:
        ends_it = self._stores_fp8 and rounds_to_fp8(eqn)
        return ends_it or is_translatable(eqn) or self._takes_constraint(eqn)

    def _is_wanted_whole(self, var: Any) -> bool:
        is_wanted = self._graph.is_returned(var) or any(
            map(self.takes_whole, self._graph.users(var))
        )
        return is_wanted and _is_storable(var)

    def _is_other_use(self, var: Any, eqn: Eqn) -> bool:
        return eqn not in self._eqns and (_is_loop(eqn) or not _is_storable(var))

    def _grow(self, most: int) -> None:
        graph = self._graph
        waiting = [(graph.place[x], id(x), x) for var in self._sources for x in graph.users(var)]
        heapq.heapify(waiting)
        while waiting and len(self._eqns) < most:
            *_, eqn = heapq.heappop(waiting)
            if eqn in self._eqns or not self._can_take(eqn):
                continue
            sides = [x for x in variables(eqn.invars) if x not in self._values]
            if (
                all(map(self._lies_as_the_product, eqn.outvars))
                and self.made_early(sides) is not None
            ):
                self._eqns[eqn] = None
                self._values.update(dict.fromkeys(eqn.outvars))
                for user in (x for var in eqn.outvars for x in graph.users(var)):
                    heapq.heappush(waiting, (graph.place[user], id(user), user))

    def _takes_constraint(self, eqn: Eqn) -> bool:
        """Whether it constrains a product itself, which is then noted, or repeats that one."""
        if eqn.primitive.name != "sharding_constraint" or eqn.params["layout"] is not None:
            return False
        is_offloaded = eqn.params["sharding"].memory_kind == "pinned_host"
        if is_offloaded or aval_of(eqn.outvars[0]).shape != aval_of(self._sources[0]).shape:
            return False
        if self.constraint is None and any(eqn.invars[0] is x for x in self._sources):
            self.constraint = eqn
        return self.constraint is not None and eqn.params == self.constraint.params

    def _lies_as_the_product(self, var: Any) -> bool:
        own, product = aval_of(var), aval_of(self._sources[0])
        if _compat.has_split((own, product)):
            return bool((own.shape, own.sharding) == (product.shape, product.sharding))
        return _size(var) == self._size

    def made_early(self, atoms: Iterable[Any]) -> set[Eqn] | None:
        """The equations to move before the product to have `atoms` there. None if some cannot."""
        found: set[Eqn] = set()
        waiting = list(atoms)
        while waiting:
            eqn = self._graph.producer(waiting.pop())
            if eqn is None or eqn in found or self._graph.place[eqn] < self._start:
                continue
            if not (is_translatable(eqn) or eqn.primitive.name in _MOVABLE):
                return None
            found.add(eqn)
            waiting += eqn.invars
        return found if len(found) <= _MOST_FOR_AN_OPERAND else None

    def _reached(self, source: Any, without: Any = None) -> set[Any]:
        reached = {source} - {without}
        for eqn in self._eqns:
            if any(x in reached for x in variables(eqn.invars)):
                reached.update(x for x in eqn.outvars if x is not without)
        return reached

    def _bottlenecks(self, wanted: Sequence[Any]) -> list[Any]:
        """For each product, the last value on every path from it to the `wanted` values."""
        reached = {source: self._reached(source) for source in self._sources}

        def cuts_off(var: Any, source: Any) -> bool:
            is_mixed = any(var in x for other, x in reached.items() if other is not source)
            is_usable = var.aval.dtype.name in FLOATS and (not is_mixed or len(set(wanted)) == 1)
            return (
                is_usable
                and var in reached[source]
                and self._reached(source, var).isdisjoint(wanted)
            )

        kept = (
            next((x for x in reversed(self._values) if cuts_off(x, source)), source)
            for source in self._sources
            if not reached[source].isdisjoint(wanted)
        )
        return list(dict.fromkeys(kept))

    def translated(self) -> list[Eqn]:
        """The equations that the kernel carries out, some of which make its operands."""
        needed: set[Eqn] = set()
        sides: list[Any] = []
        waiting = list(self.results)
        while waiting:
            var = waiting.pop()
            eqn = self._graph.producer(var)
            if var not in self._values:
                sides.append(var)
            elif eqn in self._eqns and eqn not in needed:
                needed.add(eqn)
                waiting += variables(eqn.invars)
        return self._graph.ordered(needed.union(*map(self._recomputed, sides)))

    def _recomputed(self, var: Any) -> set[Eqn]:
        """The equations that the kernel repeats to make the operand `var`.

        Arithmetic is repeated only if it reads at most one large array, which is in memory anyway.
        """
        found, large = self._cone(var, through_loops=True)
        if len(large) <= 1 and all(map(self._is_in_memory, large)):
            return found
        return self._cone(var, through_loops=False)[0]

    def _is_in_memory(self, var: Any) -> bool:
        eqn = self._graph.producer(var)
        return eqn is None or is_ours(eqn) or self._is_wanted_whole(var)

    def _cone(self, var: Any, through_loops: bool) -> tuple[set[Eqn], set[Any]]:
        found: set[Eqn] = set()
        large, waiting = set(), [var]
        while waiting:
            var = waiting.pop()
            eqn = self._graph.producer(var)
            is_large = _size(var) == self._size
            if eqn in found:
                continue
            if eqn is not None and is_translatable(eqn) and can_follow(eqn, self._size):
                is_recomputed = through_loops and is_large and not self._is_in_memory(var)
                is_short = len(found) < _MOST_FOR_AN_OPERAND
                if is_short and (
                    is_recomputed or only_rearranges(eqn) or _is_small_cast(eqn, self._size)
                ):
                    found.add(eqn)
                    waiting += variables(eqn.invars)
                    continue
            if is_large:
                large.add(var)
        return found, large


def _is_small_cast(eqn: Eqn, size: int) -> bool:
    """Whether it casts a small array such as a bias, which would otherwise take its own launch."""
    source: Any = eqn.invars[0].aval
    is_cast = eqn.primitive.name == "convert_element_type"
    return is_cast and source.size < size and source.dtype.itemsize <= 4
