"""Ragged products that read their rows through an index, store them through one, or share a b.

All are held to NumPy exactly. The turns take each kernel through tilings of every kind.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accelerate_support import details, native
from expert_support import GATED, GATHERS, PERMUTES
from jax import lax
from ragged_support import SUM_OVER_ROWS, row_loop, sum_loop
from support import (
    MARKS,
    assert_same,
    each_implementation,
    in_turn,
    integers,
    run_poisoned,
    sparse,
    widened,
)

import jax_gemm

LOOPS = ("host", "hopper", "mma")
# A short first group, an idle one, a whole tile, and 20 rows in none.
SIZES, ROWS, TOKENS = np.array([21, 0, 256, 1, 333, 69], "int32"), 700, 90
INDEX = np.random.default_rng(0).integers(TOKENS, size=ROWS, dtype="int32")
KEYS = np.random.default_rng(1).random(ROWS, "float32")


def each_turn(count):
    cases = [
        pytest.param(name, turn, marks=MARKS[name])
        for name in LOOPS
        for turn in range(1 if name == "host" else count)
    ]
    return pytest.mark.parametrize(("name", "turn"), cases)


def run(name, turn, words, function, *operands):
    ours = native(function, name if name == "host" else in_turn(name, 7 * turn))
    (found,) = details(ours, *operands)
    assert all(word in found for word in words if (name, word) != ("host", PERMUTES))
    return run_poisoned(ours, *operands)


def dtype_in(name, turn):
    return jnp.dtype(("bfloat16", "float16", "float32")[turn % (3 if name == "mma" else 2)])


def stack(columns, depth, dtype, is_transposed):
    """The array to pass, and a function that turns it into a matrix for each group."""
    shape = (len(SIZES), columns, depth) if is_transposed else (len(SIZES), depth, columns)
    return sparse(shape, dtype, 1), (lambda x: x.mT) if is_transposed else (lambda x: x)


@each_turn(10)
def test_gathered_rows(name, turn):
    dtype, depth, columns = (
        dtype_in(name, turn),
        (456, 8, 64, 200)[turn % 4],
        (264, 75)[turn % 5 == 4],
    )
    x, (w, turned) = integers((TOKENS, depth), dtype), stack(columns, depth, dtype, turn % 2)

    def product(x, w, index):
        return lax.ragged_dot(x[index], turned(w), SIZES)

    actual = run(name, turn, [GATHERS], product, x, w, INDEX)
    assert_same(actual, row_loop(x[INDEX], turned(w), SIZES).astype(dtype))


@pytest.mark.parametrize("side", (0, 1))
@each_turn(6)
def test_gathered_rows_in_a_sum_over_each_group(name, turn, side):
    dtype = dtype_in(name, turn)
    x, other = integers((TOKENS, 328), dtype), sparse((ROWS, 136), dtype, 1)

    def product(x, other, index):
        return lax.ragged_dot_general(*(x[index], other)[:: 1 - 2 * side], SIZES, SUM_OVER_ROWS)

    expected = sum_loop(*(x[INDEX], other)[:: 1 - 2 * side], SIZES, len(SIZES))
    assert_same(run(name, turn, [GATHERS], product, x, other, INDEX), expected.astype(dtype))


@each_turn(4)
def test_scaled_rows(name, turn):
    x, w = integers((TOKENS, 136), "bfloat16"), sparse((len(SIZES), 136, 200), "bfloat16", 1)
    scales, other = integers((ROWS, 1), "bfloat16", 2) / 2, sparse((ROWS, 72), "bfloat16", 3)
    scales, rows = scales.astype(x.dtype), widened(x[INDEX]) * widened(scales)
    scales[SIZES.sum() :] = np.nan

    def product(x, w, scales, index):
        return jax.nn.relu(lax.ragged_dot(x[index] * scales, w, SIZES))

    def summed(x, other, scales, index):
        return lax.ragged_dot_general(other, scales * x[index], SIZES, SUM_OVER_ROWS)

    actual = run(name, turn, [GATHERS], product, x, w, scales, INDEX)
    assert_same(actual, np.maximum(row_loop(rows, w, SIZES), 0).astype(x.dtype))
    actual = run(name, turn, [GATHERS], summed, x, other, scales, INDEX)
    assert_same(actual, sum_loop(other, rows, SIZES, len(SIZES)).astype(x.dtype))


@each_turn(6)
def test_rows_stored_through_a_permutation(name, turn):
    dtype, out = jnp.dtype("bfloat16"), jnp.dtype(("bfloat16", "float32")[turn % 2])
    x, w = integers((TOKENS, 72), dtype), sparse((len(SIZES), 72, 264), dtype, 1)
    scales, order = integers((ROWS, 1), out, 2), np.argsort(KEYS, kind="stable")

    def product(x, w, scales, index, keys):
        rows = lax.ragged_dot(x[index], w, SIZES, preferred_element_type=out)
        rows = rows * scales + 1 if turn % 3 else rows
        return rows[jnp.argsort(keys)]

    rows = row_loop(x[INDEX], w, SIZES)
    rows = rows * widened(scales) + 1 if turn % 3 else rows
    actual = run(name, turn, [GATHERS, PERMUTES], product, x, w, scales, INDEX, KEYS)
    assert_same(actual, rows[order].astype(out))


@pytest.mark.parametrize("pairing", ("halves", "interleaved"))
@each_turn(5)
def test_two_products_from_one_b(name, turn, pairing):
    dtype, is_halved = dtype_in(name, turn), pairing == "halves"
    is_transposed = turn % 2 and (is_halved or name != "mma")
    hidden = 200 if is_halved or name != "mma" else 224
    x, (w, turned) = integers((TOKENS, 72), dtype), stack(2 * hidden, 72, dtype, is_transposed)

    def joined(sums):
        gate, up = (
            (sums[:, :hidden], sums[:, hidden:]) if is_halved else (sums[:, ::2], sums[:, 1::2])
        )
        return 2 * gate - up

    def product(x, w, index):
        return joined(lax.ragged_dot(x[index], turned(w), SIZES))

    actual = run(name, turn, [GATHERS, GATED], product, x, w, INDEX)
    assert_same(actual, joined(row_loop(x[INDEX], turned(w), SIZES)).astype(dtype))


@each_implementation(LOOPS)
def test_an_index_out_of_range_fills_and_its_nan_stays_in_its_group(implementation):
    x, other = integers((TOKENS, 64), "bfloat16"), sparse((ROWS, 64), "bfloat16", 1)
    index = INDEX.copy()
    index[[20, 277, 690]], index[300] = TOKENS, -1

    def summed(x, other, index):
        return lax.ragged_dot_general(jnp.take(x, index, axis=0), other, SIZES, SUM_OVER_ROWS)

    rows = np.where(index[:, None] < TOKENS, widened(x[index % TOKENS]), np.nan)
    expected = sum_loop(rows, other, SIZES, len(SIZES)).astype(x.dtype)
    assert np.isnan(widened(expected)).any((1, 2)).tolist() == [
        True,
        False,
        False,
        True,
        False,
        False,
    ]
    assert_same(run(implementation, 0, [GATHERS], summed, x, other, index), expected)


@each_implementation(LOOPS)
def test_one_gathered_row(implementation):
    x, w = integers((TOKENS, 64), "bfloat16"), sparse((2, 64, 64), "bfloat16", 1)

    def product(x, w, index):
        return lax.ragged_dot(x[index], w, np.array([0, 1], "int32"))

    actual = run(implementation, 0, [GATHERS], product, x, w, INDEX[:1])
    assert_same(actual, (widened(x[INDEX[:1]]) @ widened(w[1])).astype(x.dtype))


@each_implementation(("host", "mma"))
def test_scales_are_not_rounded_to_the_type_of_the_other_operand(implementation):
    x, other = integers((TOKENS, 64), "float32"), integers((ROWS, 64), "float16", 1)
    scales = integers((ROWS, 1), "float32", 2) / 2**30

    def summed(x, other, scales, index):
        options = {"preferred_element_type": "float32"}
        return lax.ragged_dot_general(x[index] * scales, other, SIZES, SUM_OVER_ROWS, **options)

    actual = run(implementation, 0, [GATHERS], summed, x, other, scales, INDEX)
    assert_same(actual, sum_loop(x[INDEX] * scales, other, SIZES, len(SIZES)).astype(x.dtype))


@each_implementation(LOOPS[1:])
def test_rows_that_are_not_aligned_are_gathered_by_xla(implementation):
    x, w = integers((TOKENS, 21), "bfloat16"), sparse((len(SIZES), 21, 40), "bfloat16", 1)
    ours = native(lambda x, w, index: lax.ragged_dot(x[index], w, SIZES), implementation)
    assert GATHERS not in details(ours, x, w, INDEX)[0]
    assert_same(run_poisoned(ours, x, w, INDEX), row_loop(x[INDEX], w, SIZES).astype(x.dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ("bfloat16", "float32", "float64"))
def test_sums_of_scaled_rows(dtype):
    rows, scales = integers((ROWS, 1, 264), dtype), integers((ROWS, 1, 1), dtype, 1)
    table, index = np.zeros((TOKENS + 3, 1, 264)), np.where(INDEX % 7, INDEX, 10**6)
    np.add.at(table, index[index < TOKENS], (widened(scales) * widened(rows))[index < TOKENS])

    def summed(scales, rows, index):
        return jnp.zeros(table.shape, dtype).at[index].add(scales @ rows)

    ours = jax_gemm.accelerate(summed, implementation="naive")
    assert "a sum of rows" in details(ours, scales, rows, index)[0]
    assert_same(run_poisoned(ours, scales, rows, index), table.astype(rows.dtype))
