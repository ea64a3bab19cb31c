"""Lowers a batch of products whose matrices are chosen by indices on the device."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gemm.lowering import native
from jax_gemm.lowering.arithmetic import Arithmetic
from jax_gemm.lowering.indexed_rows import permuted, unpermuted
from jax_gemm.lowering.native import Native
from jax_gemm.lowering.routes import Route
from jax_gemm.lowering.site import Site
from jax_gemm.lowering.views import view_of
from jax_gemm.model.problem import BUFFERS, Axis, Buffer, Indexing, Operand, Problem, or_unit
from jax_gemm.model.signature import Signature
from jax_gemm.model.sorted_pairs import indexed_buffers
from jax_gemm.routing.request import Request


def position_read(index: jax.Array) -> jax.Array:
    """The position to read. An index that was out of range is held as `~nearest_in_range`."""
    return jnp.where(index < 0, ~index, index)


def decide_indexed(
    site: Site,
    operands: Sequence[Any],
    request: Request,
    meaning: Callable[..., jax.Array],
    indexed: str,
    precision: Any,
) -> Route:
    """The operands are a, b, and the indices of each of a, b and c that `indexed` names."""
    lhs, rhs, some_indices, *_ = site.avals_in
    (out,) = site.avals_out
    (pairs,) = some_indices.shape

    def as_native(arithmetic: Arithmetic) -> Native:
        views = [view_of(operands[0], lhs.shape, ()), view_of(operands[1], rhs.shape, ())]
        (a_matrix, a_row, a_k), (b_matrix, b_k, b_column) = (view.strides for view in views)
        count, rows, columns = out.shape
        m, n = or_unit(Axis(rows, a_row, 0, columns)), or_unit(Axis(columns, 0, b_column, 1))
        k = or_unit(Axis(lhs.shape[2], a_k, b_k, 0))
        batch = (
            Axis(lhs.shape[0], a_matrix, 0, 0),
            Axis(rhs.shape[0], 0, b_matrix, 0),
            Axis(count, 0, 0, rows * columns),
        )
        a, b = (
            Operand(at, arithmetic.operands, is_indexed=x in indexed) for at, x in enumerate("ab")
        )
        problem = Problem(
            batch, m, n, (k,), a, b, arithmetic.result, indexing=Indexing(pairs, "c" in indexed)
        )
        arrays = functools.partial(_indexed_arrays, indexed, count)
        as_ragged = functools.partial(_in_sorted_order, problem)
        return Native(problem, views, arrays, in_sorted_order=as_ragged)

    return native.decide(site, operands, request, meaning, precision, as_native)


def _indexed_arrays(
    indexed: str, count: int, a: jax.Array, b: jax.Array, *indices: jax.Array
) -> Signature[jax.Array]:
    given, pairs = dict(zip(indexed, indices, strict=True)), len(indices[0])
    reads = [
        position_read(given[name]) if name in given else lax.iota("int32", pairs) for name in "ab"
    ]
    if "c" not in given:
        return Signature(a, b, reads[0], reads[1])
    # Sorted, the pairs of each matrix are a run that one block sums, in order and without atomics.
    # Pairs to drop have negative targets, and so come before the first run.
    starts, a_reads, b_reads = _in_runs(given["c"], count, *reads)
    return Signature(a, b, a_reads, b_reads, starts)


def _in_runs(keys: jax.Array, count: int, *values: jax.Array) -> list[jax.Array]:
    """Where the run of each key up to `count` starts, and the values in that order."""
    keys, *ordered = lax.sort((keys, *values), num_keys=1, is_stable=True)
    starts = jnp.searchsorted(keys, lax.iota("int32", count + 1), method="scan_unrolled")
    return [starts.astype("int32"), *ordered]


def _in_sorted_order(
    problem: Problem,
    multiply: Callable[[Signature[jax.Array], Sequence[int]], jax.Array],
    a: jax.Array,
    b: jax.Array,
    index: jax.Array,
) -> jax.Array:
    """Arranges the buffers as `sorted_pairs.as_ragged` describes them."""
    (stack,) = indexed_buffers(problem)
    m, n, (k,), count = problem.m, problem.n, problem.k, problem.batch[BUFFERS.index(stack)].size
    keys = index if stack == "c" else position_read(index)
    starts, order = _in_runs(keys, count, lax.iota("int32", len(index)))

    def sorted_rows(array: jax.Array, buffer: Buffer, down: Axis, across: Axis) -> jax.Array:
        axes = (problem.batch[BUFFERS.index(buffer)], down, across)
        stored = sorted(range(3), key=lambda at: -axes[at].stride(buffer))
        array = array.reshape([axes[at].size for at in stored]).transpose(np.argsort(stored))
        return lax.collapse(permuted(array, order), 0, 2)

    if stack == "c":
        a, b = sorted_rows(a, "a", k, m), sorted_rows(b, "b", k, n)
        return multiply(Signature(a, b, starts=starts * k.size), (count, m.size, n.size))
    if stack == "a":
        a, b, m, n = sorted_rows(b, "b", n, k), a, n, m
    else:
        a = sorted_rows(a, "a", m, k)
    rows = multiply(Signature(a, b, starts=starts * m.size), (len(a), n.size))
    result = unpermuted(rows.reshape(len(index), m.size, n.size), order)
    return result.mT if stack == "a" else result
