"""Ragged products that read their rows through an index, store them through one, or share a b.

All are held to NumPy exactly. The turns take each kernel through tilings of every kind.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accelerate_support import details, native
from expert_support import GATED, GATHERS, PERMUTES
from jax import lax
from narrow_support import codes_read, exact_quantized, unrounded
from ragged_support import SUM_OVER_ROWS, row_loop, sum_loop
from support import (
    MARKS,
    assert_same,
    each_implementation,
    gaussian,
    in_turn,
    integers,
    run_poisoned,
    sparse,
    widened,
)

import jax_gemm

LOOPS = ("host", "hopper", "mma")
CODES = "reads the "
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


def dtype_in(turn, has_float32=True):
    return jnp.dtype(("bfloat16", "float16", "float32")[turn % (2 + has_float32)])


def stack(columns, depth, dtype, is_transposed):
    """The array to pass, and a function that turns it into a matrix for each group."""
    shape = (len(SIZES), columns, depth) if is_transposed else (len(SIZES), depth, columns)
    return sparse(shape, dtype, 1), (lambda x: x.mT) if is_transposed else (lambda x: x)


@each_turn(10)
def test_gathered_rows(name, turn):
    dtype, depth, columns = (
        dtype_in(turn),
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
    dtype = dtype_in(turn, has_float32=name == "mma")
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


def difference(pairing, sums):
    half = sums.shape[1] // 2
    if pairing == "halves":
        return 2 * sums[:, :half] - sums[:, half:]
    return 2 * sums[:, ::2] - sums[:, 1::2]


each_pairing = pytest.mark.parametrize("pairing", ("halves", "interleaved"))


@each_pairing
@each_turn(6)
def test_two_products_from_one_b(name, turn, pairing):
    dtype, joined = dtype_in(turn), functools.partial(difference, pairing)
    is_transposed = turn % 2 or (name, dtype) == ("hopper", "float32")  # as wgmma takes TF32
    x, (w, turned) = integers((TOKENS, 72), dtype), stack(400, 72, dtype, is_transposed)

    def product(x, w, index):
        return joined(lax.ragged_dot(x[index], turned(w), SIZES))

    actual = run(name, turn, [GATHERS, GATED], product, x, w, INDEX)
    assert_same(actual, joined(row_loop(x[INDEX], turned(w), SIZES)).astype(dtype))


@each_pairing
@each_turn(2)
def test_a_bias_and_a_cast_before_the_cut(name, turn, pairing):
    x, w = integers((TOKENS, 72), "bfloat16"), sparse((len(SIZES), 72, 400), "bfloat16", 1)
    bias, scales = integers((400,), "float32", 2), integers((ROWS,), "float32", 3)

    def product(x, w, bias, scales, index):
        sums = lax.ragged_dot(x[index], w, SIZES, preferred_element_type="float32")
        return difference(pairing, ((sums + bias) * scales[index, None]).astype("float16"))

    actual = run(name, turn, [GATHERS, GATED], product, x, w, bias, scales, INDEX)
    expected = difference(pairing, (row_loop(x[INDEX], w, SIZES) + bias) * scales[INDEX, None])
    assert_same(actual, expected.astype("float16"))


# The codes, their blocks along k and along the columns, and any zero points.
QUANTISED = (
    ("int8", (0, 1), None),
    ("int4", (32, 1), "int4"),
    ("float8_e4m3fn", (1, 32), None),
    ("uint4", (64, 32), None),
    ("int8", (1, 0), "int8"),
    ("float4_e2m1fn", (16, 1), None),
)


def quantised_stack(columns, depth, turn, dtype):
    """As `stack` gives them, and then the matrices' values."""
    codes, block, zero_dtype = QUANTISED[turn % len(QUANTISED)]
    order = -1 if turn % 4 > 1 else 1
    shape, block = (len(SIZES), *(depth, columns)[::order]), (1, *block[::order])
    w = exact_quantized(shape, codes, block, dtype.name, zero_dtype)
    values = unrounded(w)
    return w, lambda x: x.mT if order < 0 else x, values.mT if order < 0 else values


@pytest.mark.parametrize("after", ("nothing", "a permutation", "halves", "interleaved"))
@pytest.mark.parametrize("turn", range(8))
@each_implementation(LOOPS[1:])
def test_gathered_rows_by_codes(implementation, turn, after):
    dtype = jnp.dtype(("bfloat16", "float32", "bfloat16", "float16", "bfloat16")[turn % 5])
    x, (w, turned, values) = sparse((TOKENS, 384), dtype), quantised_stack(448, 384, turn, dtype)

    def last(sums, order):
        if after in ("halves", "interleaved"):
            return difference(after, sums)
        return sums if after == "nothing" else sums[order]

    def product(x, w, index, keys):
        matrices = turned(w.dequantize())
        sums = lax.ragged_dot(x[index], matrices, SIZES, preferred_element_type="float32")
        return last(sums, jnp.argsort(keys))

    words = [GATHERS, CODES, {"nothing": "", "a permutation": PERMUTES}.get(after, GATED)]
    actual = run(implementation, turn, words, product, x, w, INDEX, KEYS)
    expected = last(row_loop(x[INDEX], values, SIZES), np.argsort(KEYS, kind="stable"))
    assert_same(actual, expected.astype("float32"))


@pytest.mark.hopper
@pytest.mark.gpu
@each_pairing
@pytest.mark.parametrize(("half", "block"), [(192, 64), (96, 64), (208, 1)])
def test_two_products_of_codes_from_one_b(pairing, half, block):
    x = exact_quantized((ROWS, 256), "int8", (1, 128), "float32")
    w = exact_quantized((len(SIZES), 2 * half, 256), "int8", (1, block, 128), "float32", seed=1)

    def product(x, w):
        return difference(pairing, lax.ragged_dot(x.dequantize(), w.dequantize().mT, SIZES))

    ours = native(product, "hopper")
    assert GATED in details(ours, x, w)[0] and codes_read(ours, x, w) == [2]
    expected = difference(pairing, row_loop(unrounded(x), unrounded(w).mT, SIZES))
    assert_same(run_poisoned(ours, x, w), expected.astype("float32"))


@each_implementation(LOOPS[1:])
def test_gathered_float32_is_rounded_as_stored_rows_are(implementation):
    x, w = gaussian((TOKENS, 200), "float32"), gaussian((len(SIZES), 200, 72), "float32", 1)
    x = (x.view("int32") | 1).view("float32")  # no ties, which the two may break otherwise
    stored = native(lambda rows, w: lax.ragged_dot(rows, w, SIZES), implementation)

    def product(x, w, index):
        return lax.ragged_dot(x[index], w, SIZES)

    actual = run(implementation, 0, [GATHERS], product, x, w, INDEX)
    assert_same(actual, run_poisoned(stored, x[INDEX], w))


@each_implementation(LOOPS[1:])
@pytest.mark.parametrize("side", (0, 1))
def test_a_group_with_many_blocks_of_gathered_rows(implementation, side):
    """Their indices are loaded for several blocks at a time."""
    sizes, index = np.array([3, 4300, 1030], "int32"), np.tile(INDEX, 8) // 2 + np.arange(5600) % 41
    x, other = integers((TOKENS, 264), "bfloat16"), sparse((len(index), 136), "bfloat16", 1)

    def product(x, other, index):
        operands = (x[index], other)[:: 1 - 2 * side]
        options = {"preferred_element_type": "float32"}
        return lax.ragged_dot_general(*operands, sizes, SUM_OVER_ROWS, **options)

    expected = sum_loop(*(x[index], other)[:: 1 - 2 * side], sizes, len(sizes))
    actual = run(implementation, side, [GATHERS], product, x, other, index.astype("int32"))
    assert_same(actual, expected.astype("float32"))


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
