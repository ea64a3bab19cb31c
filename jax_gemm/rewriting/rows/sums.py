"""Turns a scatter of rows into a gather and a sum, which needs no atomics."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_gemm.lowering.arithmetic import sum_type
from jax_gemm.lowering.indexed_rows import rows_at, unpermuted
from jax_gemm.ops.bilinear import ProductOptions
from jax_gemm.ops.indexed_primitive import indexed_product
from jax_gemm.ops.shortcut import Shortcut, Withdrawn
from jax_gemm.rewriting.graph import Eqn, Graph, free_variables, variables
from jax_gemm.rewriting.patterns import aval_of, is_zeros
from jax_gemm.rewriting.rows.indices import Indices
from jax_gemm.rewriting.rows.moves import Move
from jax_gemm.rewriting.scatters import targets_of
from jax_gemm.routing.request import Request


@dataclasses.dataclass(frozen=True, eq=False)
class _Summed(Shortcut):
    move: Move
    inputs: tuple[Any, ...]
    factors: tuple[Any, ...]  # any scales, and then the rows
    repeats: int | None  # of every row in the index, if that is known
    replaces_the_table: bool
    request: Request
    has_rules = False

    def __call__(self, *values: Any) -> list[jax.Array]:
        given, move = dict(zip(self.inputs, values, strict=True)), self.move
        index = given[move.index].ravel()
        *scales, rows = (given[x].reshape(len(index), -1) for x in self.factors)
        sum_runs = self._in_equal_runs if self.repeats else self._in_any_runs
        sums = sum_runs(rows, index, *scales)
        if not self.replaces_the_table:
            sums += given[move.table].astype(sums.dtype)
        return [sums.astype(rows.dtype)]

    def _in_equal_runs(self, rows: jax.Array, index: jax.Array) -> jax.Array:
        """XLA makes one loop of the gather and the sum."""
        if self.repeats == 1:
            return unpermuted(rows, index)
        order = jnp.argsort(index.astype("int32"), dtype="int32").reshape(-1, self.repeats)
        return rows_at(rows, order).sum(1, sum_type(rows.dtype))

    def _in_any_runs(self, rows: jax.Array, index: jax.Array, scales: Any = 1) -> jax.Array:
        """As products of a number and a row. The caller did not write them, so names no family."""
        count, request = self.move.table_rows, Request(self.request.name and "native")
        options = ProductOptions(
            rows.dtype, (lax.Precision.HIGHEST,) * 2, request._replace(recognised=True)
        )
        targets = {"c": targets_of(self.move.eqn, index, count)}
        scales = jnp.full((len(rows), 1), scales, rows.dtype)
        return indexed_product(options, scales[:, None], rows[:, None], targets, count)[:, 0]

    def on_a_mesh(self) -> Shortcut:
        return Withdrawn()

    def inside(self, outer: Request) -> Shortcut:
        request = self.request.filled_by(outer)
        return dataclasses.replace(self, request=request) if request.regroups else Withdrawn()


def gather_instead(
    graph: Graph, indices: Indices, move: Move, request: Request, is_replaced: bool
) -> None:
    """`is_replaced` says that the scatter `replaces_the_table`."""
    eqn, repeats = move.eqn, indices.repeats(move.index, move.table_rows)
    # With few rows for a large table, XLA updates just those in place.
    if move.moved_rows < move.table_rows or (eqn.primitive is lax.scatter_p and repeats != 1):
        return
    scaling = [] if repeats else _scaling(graph, move)
    factors = sorted(scaling[0].invars, key=lambda x: aval_of(x).size) if scaling else [move.rows]
    zeros = [x for x in [graph.producer(move.table)] if x and is_zeros(x)]
    plain = [*zeros * (move.table not in factors), *scaling, eqn]
    inputs = free_variables(plain)
    fast = _Summed(move, tuple(inputs), tuple(factors), repeats, is_replaced, request)
    piece = graph.piece(inputs, plain, eqn.outvars)
    graph.substitute(eqn, graph.shortcut(eqn, piece, fast, eqn.outvars))
    graph.prune(eqn.invars)


def _scaling(graph: Graph, move: Move) -> list[Eqn]:
    """The multiplication of each row by a number, if that makes the rows for this scatter alone."""
    eqn, rows = graph.producer(move.rows), aval_of(move.rows)
    is_only_use = graph.only_user(move.rows) is move.eqn
    if eqn is None or eqn.primitive is not lax.mul_p or not is_only_use:
        return []
    types = sorted((aval_of(x).shape, aval_of(x).dtype) for x in variables(eqn.invars))
    return [eqn] * (types == [((*rows.shape[:-1], 1), rows.dtype), (rows.shape, rows.dtype)])
