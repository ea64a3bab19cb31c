"""The two passes: one before products are fused with their epilogues, and one after."""

from jax_gemm.rewriting.graph import Graph
from jax_gemm.rewriting.patterns import aval_of
from jax_gemm.rewriting.rows.indices import Indices
from jax_gemm.rewriting.rows.moves import moves_in, open_row_takes, ragged_operands
from jax_gemm.rewriting.rows.permuting import store_in_place_of
from jax_gemm.rewriting.rows.sources import mark_operands
from jax_gemm.rewriting.rows.sums import gather_instead
from jax_gemm.routing.request import Request


def find_gathered_operands(graph: Graph, indices: Indices) -> set[int]:
    """Returns the numbers of rows that the ragged products have."""
    counts = {aval_of(x).shape[0] for eqn in graph.ordered() for x in ragged_operands(eqn)}
    if counts:
        open_row_takes(graph, counts)
        mark_operands(graph, indices)
    return counts


def find_moved_results(graph: Graph, indices: Indices, counts: set[int], request: Request) -> None:
    for move in moves_in(graph, counts) if counts else ():
        if not store_in_place_of(graph, indices, move, request) and not move.is_gather:
            gather_instead(graph, indices, move, request, move.replaces_the_table(graph))
