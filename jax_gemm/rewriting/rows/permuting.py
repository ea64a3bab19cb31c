"""Has a ragged product store its rows where a permutation after it would put them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from jax_gemm.lowering.indexed_rows import inverted
from jax_gemm.ops.shortcut import Shortcut, Withdrawn
from jax_gemm.rewriting.fused_shortcut import Fused, as_fused
from jax_gemm.rewriting.graph import Graph, free_variables
from jax_gemm.rewriting.patterns import aval_of
from jax_gemm.rewriting.ragged import reroute_ragged
from jax_gemm.rewriting.rows.indices import Indices
from jax_gemm.rewriting.rows.moves import Move
from jax_gemm.rewriting.rows.sums import gather_instead
from jax_gemm.routing.request import Request


@dataclasses.dataclass(frozen=True, eq=False)
class _Permuted(Shortcut):
    fused: Fused
    operands: tuple[Any, ...]  # of `fused`
    move: Move
    inputs: tuple[Any, ...]
    has_rules = False

    def __call__(self, *values: Any) -> Sequence[jax.Array]:
        given = dict(zip(self.inputs, values, strict=True))
        index = given[self.move.index].ravel()
        places = inverted(index) if self.move.is_gather else index.astype("int32")
        (rows,) = self.fused.results([given[x] for x in self.operands], places)
        return [rows.reshape(aval_of(self.move.eqn.outvars[0]).shape)]

    def on_a_mesh(self) -> Shortcut:
        return Withdrawn()

    def inside(self, outer: Request) -> Shortcut:
        fused = self.fused.inside(outer)
        return dataclasses.replace(self, fused=fused) if isinstance(fused, Fused) else fused


def store_in_place_of(graph: Graph, indices: Indices, move: Move, request: Request) -> bool:
    """Joins a permutation with the product that makes its rows, if it is their only use."""
    made = move.table if move.is_gather else move.rows
    product = graph.producer(made)
    is_only_use = graph.only_user(made) is move.eqn
    if not (product and is_only_use and (fused := as_fused(graph, product, request))):
        return False
    is_whole = move.is_gather or (move.replaces_the_table(graph) and move.table is not made)
    if not is_whole or indices.repeats(move.index, move.table_rows) != 1:
        return False
    if not all(isinstance(x, core.Var) for x in product.invars):
        return False

    inputs, results = free_variables([product, move.eqn]), move.eqn.outvars
    apart = Graph(graph.like, [product, move.eqn], results)
    reroute_ragged(apart, request)
    if not move.is_gather:
        gather_instead(apart, indices, move, request, is_replaced=True)
    fast = _Permuted(fused, tuple(product.invars), move, tuple(inputs))
    piece = graph.piece(inputs, apart.ordered(), results)
    graph.substitute(move.eqn, graph.shortcut(product, piece, fast, results))
    graph.prune([made])
    return True
