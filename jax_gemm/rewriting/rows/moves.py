"""Recognises the equations that multiply ragged rows, and those that gather or scatter rows."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jax_gemm import _compat
from jax_gemm.ops.ragged_primitive import ragged_p
from jax_gemm.rewriting.graph import Eqn, Graph
from jax_gemm.rewriting.patterns import aval_of, is_zeros
from jax_gemm.rewriting.takes import body_of_take


def ragged_operands(eqn: Eqn) -> list[Any]:
    """Those operands of a ragged product that are matrices with a row for each ragged place."""
    if _compat.is_ragged_dot(eqn):
        numbers = eqn.params["ragged_dot_dimension_numbers"]
        (_, rhs_summed), (batch, _) = numbers.dot_dimension_numbers
        if batch or tuple(numbers.lhs_ragged_dimensions) != (0,):
            return []
        sums_groups = not numbers.rhs_group_dimensions and tuple(rhs_summed) == (0,)
    elif eqn.primitive is ragged_p and eqn.params["product"].request.regroups:
        sums_groups = aval_of(eqn.invars[1]).ndim == 2
    else:
        return []
    return [x for x in eqn.invars[: 1 + sums_groups] if holds_floats(x) and aval_of(x).ndim == 2]


def holds_floats(atom: Any) -> bool:
    """Whether it is a variable with some real floats of 16 bits or more, on one device."""
    aval = aval_of(atom)
    if not (isinstance(atom, core.Var) and _compat.is_plain([aval])) or _compat.has_split([aval]):
        return False
    return bool(aval.size and jnp.issubdtype(aval.dtype, jnp.floating) and aval.dtype.itemsize > 1)


class Move(NamedTuple):
    """`table[index]`, or `table.at[index].add(rows)`, or the same with `set`."""

    eqn: Eqn
    table: Any
    index: Any  # with a last axis of size 1
    rows: Any  # with the index's other axes, and then the table's last

    @property
    def is_gather(self) -> bool:
        return self.eqn.primitive is lax.gather_p

    @property
    def table_rows(self) -> int:
        return int(aval_of(self.table).shape[0])

    @property
    def moved_rows(self) -> int:
        return int(aval_of(self.index).size)

    def replaces_the_table(self, graph: Graph) -> bool:
        """Whether a scatter's result has nothing of the table's in the rows that it names."""
        return self.eqn.primitive is lax.scatter_p or is_zeros(graph.producer(self.table))


def move_of(eqn: Eqn | None) -> Move | None:
    if eqn is None or eqn.primitive not in (lax.gather_p, lax.scatter_add_p, lax.scatter_p):
        return None
    table, index, rows = (*eqn.invars, *eqn.outvars)[:3]
    if not (holds_floats(table) and holds_floats(rows) and isinstance(index, core.Var)):
        return None
    whole, at, moved = map(aval_of, (table, index, rows))
    numbers = tuple(map(tuple, eqn.params["dimension_numbers"]))
    moves_rows = (
        whole.ndim == 2
        and (*moved.shape, at.shape[-1]) == (*at.shape[:-1], whole.shape[1], 1)
        and numbers == ((moved.ndim - 1,), (0,), (0,), (), ())
        and eqn.params["mode"] != lax.GatherScatterMode.ONE_HOT
        and not _compat.has_split([at])
    )
    sets_plainly = eqn.primitive is not lax.scatter_p or eqn.params["update_jaxpr"] is None
    return Move(eqn, table, index, rows) if moves_rows and sets_plainly else None


def moves_in(graph: Graph, counts: set[int]) -> list[Move]:
    """Those that move as many rows as some ragged product has."""
    return [x for x in map(move_of, graph.ordered()) if x and x.moved_rows in counts]


def open_row_takes(graph: Graph, counts: set[int]) -> None:
    """Inlines each `jnp.take`, or its gradient, that moves so many rows."""
    for eqn in graph.ordered():
        body = body_of_take(eqn)
        if body is not None and moves_in(Graph(body, body.eqns), counts):
            graph.inline(eqn, body)
