"""Traces a ragged product's operand back to the array whose rows it repeats, perhaps scaled."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jax_gemm.lowering.gathered import SCALED_TYPES, Rows, mark_gathered
from jax_gemm.lowering.indexed_rows import inverted, rows_at
from jax_gemm.ops.operands import as_int32
from jax_gemm.ops.product_primitive import product_p
from jax_gemm.ops.shortcut import Shortcut, Withdrawn
from jax_gemm.rewriting.graph import Eqn, Graph, variables
from jax_gemm.rewriting.patterns import aval_of, result_axes, roles_of
from jax_gemm.rewriting.rows.indices import Indices
from jax_gemm.rewriting.rows.moves import Move, holds_floats, move_of, ragged_operands
from jax_gemm.routing.request import Request

_IDENTITIES = ("copy", "name", "pvary")
_MOST_STEPS = 16

Given = Mapping[Any, jax.Array]
Places = tuple[int, ...]  # for each axis of an equation's operand, its axis in the result


class _Trace(NamedTuple):
    """An array with one axis along its rows. `rows` has an index of the same shape, but 1 there."""

    rows: Callable[[Given], Rows]
    inputs: tuple[Any, ...]  # the source, and then the other atoms that `rows` is given
    dtypes: frozenset[str]  # that its values pass through
    is_scaled: bool = False
    is_indexed: bool = False

    @property
    def source_size(self) -> int:
        return int(aval_of(self.inputs[0]).size)

    def then(self, step: Callable[[Rows, Given], Rows], *inputs: Any, **changes: Any) -> "_Trace":
        def rows(given: Given) -> Rows:
            return step(self.rows(given), given)

        return self._replace(rows=rows, inputs=(*self.inputs, *inputs), **changes)


def _moved(rows: Rows, move: Callable[[jax.Array], jax.Array]) -> Rows:
    return Rows(rows.source, move(rows.chosen), None if rows.scales is None else move(rows.scales))


def _thin(atom: Any, axis: int) -> tuple[int, ...]:
    shape = aval_of(atom).shape
    return (*shape[:axis], 1, *shape[axis + 1 :])


def _spread(array: jax.Array, places: Places, shape: tuple[int, ...]) -> jax.Array:
    ordered = lax.transpose(array, np.argsort(places).tolist())
    return lax.broadcast_in_dim(ordered, shape, sorted(places))


def _value(given: Given, atom: Any) -> jax.Array:
    return given[atom] if isinstance(atom, core.Var) else jnp.asarray(atom.val)


def _places(eqn: Eqn) -> list[Places] | None:
    """Of each operand, if the equation spreads them over its result, and multiplies any two."""
    name, params = eqn.primitive.name, eqn.params
    if name == "transpose":
        return [tuple(np.argsort(params["permutation"]).tolist())]
    if name == "broadcast_in_dim":
        return [tuple(params["broadcast_dimensions"])]
    if name in ("mul", *_IDENTITIES):
        return [tuple(range(aval_of(x).ndim)) for x in eqn.invars]
    if eqn.primitive is not product_p or roles_of(eqn, 0).summed:
        return None
    sources = zip(*result_axes(eqn), strict=True)
    return [
        tuple(map(own.index, range(aval_of(x).ndim)))
        for x, own in zip(eqn.invars, sources, strict=True)
    ]


class _Tracer:
    def __init__(self, graph: Graph, indices: Indices, operand: Any) -> None:
        self._graph, self._indices = graph, indices
        self._size, self._width = aval_of(operand).size, aval_of(operand).shape[1]

    def trace(self, atom: Any, axis: int, steps: int = _MOST_STEPS) -> _Trace | None:
        """`axis` runs along the rows. It stops at the first array with fewer than the operand."""
        if not holds_floats(atom):
            return None
        aval, eqn = aval_of(atom), self._graph.producer(atom)
        deeper = (
            self._through(eqn, axis, steps - 1)
            if eqn and steps and aval.size >= self._size
            else None
        )
        if deeper and (deeper.is_indexed or deeper.source_size < aval.size or axis < aval.ndim - 1):
            return deeper._replace(dtypes=deeper.dtypes | {aval.dtype.name})
        return self._whole(atom) if axis == aval.ndim - 1 else None

    def _whole(self, atom: Any) -> _Trace:
        def rows(given: Given) -> Rows:
            source = given[atom].reshape(-1, self._width)
            return Rows(source, lax.iota("int32", len(source)).reshape(*given[atom].shape[:-1], 1))

        return _Trace(rows, (atom,), frozenset([aval_of(atom).dtype.name]))

    def _through(self, eqn: Eqn, axis: int, steps: int) -> _Trace | None:
        name, out = eqn.primitive.name, aval_of(eqn.outvars[0])
        if places := _places(eqn):
            return self._through_spreading(eqn, places, axis, steps)
        if name == "convert_element_type":
            before = self.trace(eqn.invars[0], axis, steps)
            return before and before.then(
                lambda x, _: x._replace(source=x.source.astype(out.dtype))
            )
        if axis != getattr(out, "ndim", 0) - 1:
            return None
        if name == "squeeze" or (name == "reshape" and not eqn.params["dimensions"]):
            shape, thin = aval_of(eqn.invars[0]).shape, _thin(eqn.outvars[0], axis)
            keeps_rows = shape[-1:] == (self._width,)
            before = self.trace(eqn.invars[0], len(shape) - 1, steps) if keeps_rows else None
            return before and before.then(lambda x, _: _moved(x, lambda y: y.reshape(thin)))
        if (move := move_of(eqn)) is None:
            return None
        return (self._through_gather if move.is_gather else self._through_scatter)(move, steps)

    def _through_spreading(
        self, eqn: Eqn, places: Sequence[Places], axis: int, steps: int
    ) -> _Trace | None:
        sides = list(zip(eqn.invars, places, strict=True))
        varying = [at for at, side in enumerate(sides) if self._varies(*side, axis)]
        if len(varying) != 1:
            return None
        (atom, own), thin = sides.pop(varying[0]), _thin(eqn.outvars[0], axis)
        if (before := self.trace(atom, own.index(axis), steps)) is None:
            return None
        spread = before.then(lambda x, _: _moved(x, lambda y: _spread(y, own, thin)))
        if not sides:
            return spread
        ((factor, its_places),) = sides
        if not jnp.issubdtype(aval_of(factor).dtype, jnp.floating):
            return None

        def scale(rows: Rows, given: Given) -> Rows:
            scales = _value(given, factor).astype("float32")
            if axis in its_places:
                scales = lax.slice_in_dim(scales, 0, 1, axis=its_places.index(axis))
            scales = _spread(scales, its_places, thin)
            return rows._replace(scales=scales if rows.scales is None else rows.scales * scales)

        return spread.then(scale, factor, is_scaled=True)

    def _varies(self, atom: Any, places: Places, axis: int) -> bool:
        """Whether an operand may change along this axis of the result."""
        while axis in places and aval_of(atom).shape[places.index(axis)] > 1:
            eqn, axis = self._graph.producer(atom), places.index(axis)
            if eqn is None or eqn.primitive is not lax.broadcast_in_dim_p:
                return True
            atom, places = eqn.invars[0], tuple(eqn.params["broadcast_dimensions"])
        return False

    def _through_gather(self, move: Move, steps: int) -> _Trace | None:
        mode, count = move.eqn.params["mode"], move.table_rows
        may_fill = mode == lax.GatherScatterMode.FILL_OR_DROP
        fills = may_fill and self._indices.counts(move.index, count) is None
        if fills and 2 * count > move.moved_rows:  # a copy with one more row would spare too little
            return None
        before = self._whole(move.table) if fills else self.trace(move.table, 1, steps)

        def gather(rows: Rows, given: Given) -> Rows:
            index = as_int32(given[move.index])[..., 0]
            if not fills:
                return _moved(rows, lambda x: rows_at(x, jnp.clip(index, 0, count - 1)))
            filling = jnp.full_like(rows.source[:1], move.eqn.params["fill_value"])
            index = jnp.where((index >= 0) & (index < count), index, count)
            return Rows(jnp.concatenate([rows.source, filling]), index[..., None])

        return before and before.then(gather, move.index, is_indexed=True)

    def _through_scatter(self, move: Move, steps: int) -> _Trace | None:
        is_permutation = self._indices.repeats(move.index, move.table_rows) == 1
        if not (is_permutation and move.replaces_the_table(self._graph)):
            return None

        def scatter(rows: Rows, given: Given) -> Rows:
            order = inverted(given[move.index].ravel())
            return _moved(rows, lambda x: rows_at(x.reshape(-1, 1), order))

        before = self.trace(move.rows, aval_of(move.rows).ndim - 1, steps)
        return before and before.then(scatter, move.index, is_indexed=True)


@dataclasses.dataclass(frozen=True, eq=False)
class _Marked(Shortcut):
    """Gives its first input back, with a mark that says which rows it holds."""

    trace: _Trace
    inputs: tuple[Any, ...]
    has_rules = False

    def __call__(self, *values: Any) -> list[jax.Array]:
        rows = _moved(self.trace.rows(dict(zip(self.inputs, values, strict=True))), jnp.ravel)
        source = rows.source.astype(values[0].dtype)
        return [mark_gathered(values[0], rows._replace(source=source))]

    def on_a_mesh(self) -> Shortcut:
        """An index may name another device's rows, so XLA gathers them."""
        return Withdrawn()

    def inside(self, outer: Request) -> Shortcut:
        return self if outer.regroups else Withdrawn()


def mark_operands(graph: Graph, indices: Indices) -> None:
    """Marks each array of gathered rows that only ragged products use."""
    for operand in dict.fromkeys(x for eqn in graph.ordered() for x in ragged_operands(eqn)):
        users = graph.ordered(graph.users(operand))
        is_row_operand = functools.partial(_is_only_a_row_operand, operand)
        if graph.is_returned(operand) or not all(map(is_row_operand, users)):
            continue
        trace = _Tracer(graph, indices, operand).trace(operand, 1)
        if not (trace and trace.is_indexed) or (trace.is_scaled and trace.dtypes - SCALED_TYPES):
            continue
        inputs = list(dict.fromkeys([operand, *variables(trace.inputs)]))
        marked, maker = core.Var(operand.aval), graph.producer(operand)
        assert maker is not None
        graph.redirect(operand, marked, lambda _: True)
        plain = graph.piece(inputs, [], [operand])
        shortcut = graph.shortcut(maker, plain, _Marked(trace, tuple(inputs)), [marked])
        graph.add_after(shortcut, maker)


def _is_only_a_row_operand(atom: Any, eqn: Eqn) -> bool:
    return sum(x is atom for x in ragged_operands(eqn)) == sum(x is atom for x in eqn.invars)
