"""Products of two operands of fp8 or 8-bit integers, whose codes `hopper` multiplies."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from narrow_support import (
    assert_as_accurate_as_plain_code,
    check_narrow,
    every_code,
    exact_quantized,
    run_on_codes,
    unrounded,
)
from support import assert_same, gaussian, in_turn, integers, matmul_on, on_cpu, widened

import jax_gemm
from jax_gemm import Quantized

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]
E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
product = functools.partial(jax_gemm.einsum, "mk,nk->mn", implementation="hopper")


def small_codes(shape, dtype, block, seed=0, scale_dtype="bfloat16"):
    """A block of 128 of their products has a sum that even fp8's 14 bits hold."""
    codes = integers(shape, "uint8" if dtype == "uint8" else "int8", seed).astype(jnp.dtype(dtype))
    return Quantized(codes, exact_quantized(shape, dtype, block, scale_dtype, seed=seed).scales)


def check_pair(implementation, m, n, k, dtypes, a_block, b_block, subscripts="mk,nk->mn"):
    a, b = small_codes((m, k), dtypes[0], a_block), small_codes((n, k), dtypes[1], b_block, 1)
    check_narrow(implementation, subscripts, a, b, "bfloat16", count=2)


@pytest.mark.parametrize("turn", range(0, 60, 2))
def test_the_tilings(turn):
    dtypes = (E4M3, E4M3) if turn % 3 else ("int8", "int8")
    n, b_block = (384, (128, 128)) if turn % 4 else (331 + turn % 8 // 4 * 5, (1, 128))
    check_pair(in_turn("hopper", turn), 300, n, 384, dtypes, (1, 128), b_block)


@pytest.mark.parametrize(
    "dtypes", [(E4M3, E5M2), (E5M2, E4M3), ("uint8", "int8"), ("int8", "uint8")]
)
def test_two_types(dtypes):
    check_pair("hopper", 70, 128, 256, dtypes, (1, 128), (64, 128))


@pytest.mark.parametrize(
    ("a_block", "b_block", "k"),
    [
        ((0, 0), (0, 0), 77),
        ((1, 0), (1, 0), 200),
        ((128, 128), (1, 256), 512),
        ((1, 384), (0, 0), 768),
    ],
)
@pytest.mark.parametrize("subscripts", ["mk,nk->mn", "mk,nk->nm"])
def test_scales_by_tensor_row_and_block(a_block, b_block, k, subscripts):
    check_pair("hopper", 128, 75, k, (E4M3, E4M3), a_block, b_block, subscripts)


@pytest.mark.parametrize("subscripts", ["mk,kn->mn", "km,kn->mn", "xmk,xnk->xmn", "xkm,nk->mxn"])
def test_layouts_and_batches(subscripts):
    sizes, blocks = {"x": 3, "m": 40, "n": 72, "k": 256}, {"x": 1, "m": 1, "n": 8, "k": 128}
    a, b = (
        small_codes([sizes[x] for x in spec], E4M3, [blocks[x] for x in spec], seed)
        for seed, spec in enumerate(subscripts.split("->")[0].split(","))
    )
    check_narrow("hopper", subscripts, a, b, "bfloat16", count=2)


def test_a_long_sum_is_shared_among_blocks():
    check_pair(
        in_turn("hopper", 0, shares_sums=True), 16, 64, 4224, (E4M3, E4M3), (1, 128), (1, 128)
    )


def test_codes_with_no_scales():
    a, b = (small_codes((72, 144), E4M3, (0, 0), seed).values for seed in (0, 1))
    check_narrow("hopper", "mk,nk->mn", a, b, "bfloat16", count=2)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_integers_are_summed_exactly_even_at_highest(dtype):
    a, b = (exact_quantized((40, 128), dtype, (1, 128), "float32", seed=seed) for seed in (0, 1))
    actual = run_on_codes(functools.partial(product, precision="highest"), a, b, count=2)
    assert_same(actual, (unrounded(a) @ unrounded(b).T).astype("float32"))


@pytest.mark.parametrize("dtype", [E4M3, E5M2, "int8", "uint8"])
def test_every_code(dtype):
    codes, rows = np.zeros((256, 128), jnp.dtype(dtype)), np.arange(256)
    codes[rows, rows * 7 % 128] = every_code(dtype)
    a = Quantized(codes, np.full((1, 1), 0.5, jnp.bfloat16))
    b = Quantized(np.ones((8, 128), jnp.dtype(dtype)), np.full((1, 1), 4, jnp.bfloat16))
    expected = (4 * unrounded(a).sum(1)).astype(jnp.bfloat16)
    assert_same(run_on_codes(product, a, b, count=2)[:, 3], expected)
    assert_same(run_on_codes(product, b, a, count=2)[3], expected)


def test_special_scales_stay_in_their_own_rows_and_columns():
    scales = np.ones((2, 40, 2), jnp.bfloat16)
    scales[0, 1, 0], scales[0, 2, 1], scales[0, 3], scales[1, 4] = np.inf, np.nan, 0, 2.0**-100
    a, b = (Quantized(np.ones((40, 256), jnp.dtype(E4M3)), each) for each in scales)
    expected = (unrounded(a)[:, None] * unrounded(b)).sum(2).astype(jnp.bfloat16)
    assert_same(run_on_codes(product, a, b, count=2), expected)


@pytest.mark.parametrize("turn", range(0, 48, 5))
def test_ragged_groups(turn):
    sizes = np.array([0, 70, 1, 0, 34, 301, 5], "int32")
    a, b = small_codes((420, 256), E4M3, (1, 128)), small_codes((7, 256, 192), E4M3, (1, 128, 64))
    ragged = functools.partial(jax_gemm.ragged_dot, implementation=in_turn("hopper", turn))
    expected = on_cpu(jax.lax.ragged_dot, unrounded(a), unrounded(b), sizes)
    assert_same(run_on_codes(ragged, a, b, sizes, count=2), expected.astype(jnp.bfloat16))


@pytest.mark.parametrize("turn", range(0, 6, 2))
def test_a_gated_pair(turn):
    def gated(x, up, gate):
        left, right = (jax_gemm.einsum("mk,nk->mn", x, w) for w in (up, gate))
        return jnp.maximum(left, 0) * right

    x = small_codes((140, 256), E4M3, (1, 128))
    weights = [small_codes((192, 256), E4M3, (64 if turn else 1, 128), seed) for seed in (1, 2)]
    ours = jax_gemm.accelerate(gated, implementation=in_turn("hopper", turn))
    left, right = (unrounded(x) @ unrounded(w).T for w in weights)
    actual = run_on_codes(ours, x, *weights, count=2)
    np.testing.assert_allclose(widened(actual), np.maximum(left, 0) * right, rtol=2**-6)


@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize(
    ("dtype", "wide", "count"),
    [(E4M3, "bfloat16", 2), (E5M2, "bfloat16", 2), ("int8", "float32", 2), (E4M3, "float16", 1)],
)
def test_the_error_is_that_of_the_plain_program(dtype, wide, count, positive):
    a = jax_gemm.quantize(gaussian((128, 4096), wide, 0, positive), dtype, (1, 128))
    b = jax_gemm.quantize(gaussian((4096, 256), wide, 1, positive), dtype, (128, 128))
    assert_as_accurate_as_plain_code(run_on_codes(matmul_on("hopper"), a, b, count=count), a, b)
