"""Indexed products that run as ragged ones, against JAX's own indexing."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    assert_same_trees,
    each_implementation,
    gaussian,
    integers,
    on_cpu,
    spec,
    usual_dtype,
)

import jax_gemm
from jax_gemm.lowering import indexed
from jax_gemm.routing import tuning_file, tunings
from jax_gemm.routing.request import Pinned
from jax_gemm.routing.tuning_file import Tuning

PAIRS = 150
# For a stack of 5: both ends are overrun, and matrix 2 is never chosen.
INDEX = np.random.default_rng(0).choice(np.int32([0, 1, 3, 4, -1, -5, 5, -6, 2**31 - 1]), PAIRS)


def sorting(implementation):
    way = Pinned(implementation, sorts_pairs=True)
    return functools.partial(jax_gemm.gather_matmul, implementation=way)


def indexing(a, b, lhs, rhs):
    return (a if lhs is None else a[lhs]) @ (b if rhs is None else b[rhs])


def with_gradients(product, a, b, *indices):
    result, pull_back = jax.vjp(lambda a, b: product(a, b, *indices), a, b)
    return result, pull_back(jnp.asarray(integers(result.shape, result.dtype, 7)))


def sorted_ones(function, *operands):
    return ["pairs sorted" in x.details for x in jax_gemm.explain(function)(*operands).products]


def check(implementation, side, sizes, dtype, edit=lambda function: function):
    m, n, k = sizes
    counts, indices = ((5, PAIRS), (INDEX, None)) if side == "a" else ((PAIRS, 5), (None, INDEX))
    a, b = integers((counts[0], m, k), dtype, 0), integers((counts[1], k, n), dtype, 1)
    ours = functools.partial(with_gradients, edit(sorting(implementation)))
    assert sorted_ones(ours, a, b, *indices) == [True] * 3
    wide = (x.astype(jnp.promote_types(dtype, "float32")) for x in (a, b))
    expected = on_cpu(functools.partial(with_gradients, edit(indexing)), *wide, *indices)
    actual = jax.jit(ours)(a, b, *indices)
    assert_same_trees(actual, jax.tree.map(lambda x: x.astype(dtype), expected))


@each_implementation(("host", "simt", "hopper", "mma"))
@pytest.mark.parametrize("side", "ab")
@pytest.mark.parametrize("sizes", [(1, 24, 40), (24, 1, 40), (9, 7, 1), (3, 72, 17)], ids=str)
def test_values_and_gradients(implementation, side, sizes):
    check(implementation, side, sizes, usual_dtype(implementation))


@each_implementation(("host", "simt"))
@pytest.mark.parametrize("side", "ab")
@pytest.mark.parametrize("order", [(0, 2, 1), (1, 0, 2), (2, 0, 1), (1, 2, 0)], ids=str)
def test_transposed_conjugated_and_real_operands(implementation, side, order):
    def stored(x):
        return jax.lax.optimization_barrier(x.transpose(order)).transpose(np.argsort(order))

    def edit(function):
        return lambda a, b, *rest: function(stored(a).conj(), stored(b.real), *rest)

    check(implementation, side, (3, 4, 6), "complex64", edit)


@each_implementation(("host", "simt", "hopper", "mma"))
def test_nan_reaches_only_the_pairs_that_have_it(implementation):
    dtype = usual_dtype(implementation)
    a, b = integers((PAIRS, 1, 16), dtype), integers((5, 16, 24), dtype)
    a[INDEX == 5], b[2] = np.nan, np.nan  # pairs that the gradient drops, and an idle matrix
    ours = jax.jit(functools.partial(with_gradients, sorting(implementation)))
    result, (da, db) = jax.device_get(ours(a, b, None, INDEX))
    assert np.isnan(result).any(axis=(1, 2)).tolist() == (INDEX == 5).tolist()
    assert np.isfinite(da).all() and np.isfinite(db).all()
    assert not db[2].any()


def looked_up(table, x, index):
    return jnp.einsum("bij,bj->bi", jnp.take(table, index, axis=0), x)


def lookup_specs(count, side, pairs, dtype="float32"):
    return spec(dtype, count, side, side), spec(dtype, pairs, side), spec("int32", pairs)


@pytest.mark.parametrize(
    ("sizes", "is_sorted"),
    [
        ((1000, 64, 2**18), True),
        ((64, 1024, 4096, "bfloat16"), True),
        ((64, 64, 1024), False),  # over before a sort would be
        ((1000, 3, 2**22), False),  # the copies are as large as the matrices
        ((2**16, 64, 2**16), False),
    ],
    ids=str,
)
def test_the_default_sorts_where_matrices_repeat_enough(target, sizes, is_sorted):
    assert sorted_ones(jax_gemm.accelerate(looked_up), *lookup_specs(*sizes)) == [is_sorted]


def test_explain_counts_the_sorted_copies(target):
    (product,) = jax_gemm.explain(jax_gemm.accelerate(looked_up))(
        *lookup_specs(1000, 64, 2**18)
    ).products
    assert product.copied_bytes == 2 * 2**18 * 64 * 4


def test_a_tuning_tells_sorted_from_unsorted(target, monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_GEMM_TUNING_FILE", str(tmp_path / "tuning.json"))
    operands = (spec("float32", 2**16, 1, 64), spec("float32", 100, 64, 64), None)
    operands += (spec("int32", 2**16),)
    with tunings.surveying({}) as survey:
        jax_gemm.explain(jax_gemm.gather_matmul)(*operands)
    ((key, met),) = survey.met.items()
    for sorts in (False, True):
        tuning_file.store(met.device.name, {key: Tuning("simt", False, None, sorted=sorts)})
        (product,) = jax_gemm.explain(jax_gemm.gather_matmul)(*operands).products
        assert (product.implementation, "pairs sorted" in product.details) == ("simt", sorts)


@pytest.mark.gpu
def test_a_lookup_in_a_loop_keeps_float32_accuracy_and_the_fill():
    count, side, pairs = 50, 96, 2**16
    table, x = gaussian((count, side, side)) / 10, gaussian((2, pairs, side))
    index = np.random.default_rng(0).integers(0, count + 1, pairs, "int32")

    def two_steps(table, x, index):
        return jax.lax.fori_loop(0, 2, lambda _, x: x.at[1].set(looked_up(table, x[1], index)), x)

    ours = jax_gemm.accelerate(two_steps)
    assert sorted_ones(ours, table, x, index) == [True]
    actual = np.asarray(jax.jit(ours, donate_argnums=1)(table, jnp.array(x), index))
    expected = np.full((pairs, side), np.nan)
    for number, matrix in enumerate(table.astype("float64")):
        expected[index == number] = x[1, index == number] @ matrix.T @ matrix.T
    np.testing.assert_array_equal(actual[0], x[0])
    np.testing.assert_allclose(actual[1], expected, rtol=0, atol=2e-5)


def test_explain_measures_the_sorted_route_and_not_the_plain_one(monkeypatch):
    sorted_calls, arrange = [], indexed._in_sorted_order
    monkeypatch.setattr(
        indexed, "_in_sorted_order", lambda *x: sorted_calls.append(x) or arrange(*x)
    )
    operands = integers((PAIRS, 1, 8), "float32"), integers((5, 8, 8), "float32"), None, INDEX
    (product,) = jax_gemm.explain(sorting("host"), measure=True)(*operands).products
    assert set(product.measured_seconds) == {"xla", "host"}
    assert len(sorted_calls) == 2  # in the whole function, and alone
