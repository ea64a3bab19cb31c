"""Weights that the main loops read as codes of 4 or 8 bits, and widen in registers."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accelerate_support import details
from narrow_support import (
    assert_as_accurate_as_plain_code,
    check_narrow,
    check_weights,
    codes_read,
    every_code,
    exact_quantized,
    run_on_codes,
    unrounded,
)
from support import (
    assert_same,
    assert_same_trees,
    each_implementation,
    gaussian,
    in_turn,
    integers,
    matmul_on,
    on_cpu,
    widened,
)

import jax_gemm
from jax_gemm import Quantized
from jax_gemm.lowering.widened import mark_widened
from jax_gemm.model.narrow import CODES

pytestmark = pytest.mark.gpu
each_layout = pytest.mark.parametrize("layout", ["kn", "nk"])
each_loop = each_implementation(("mma", "hopper"))
each_type = pytest.mark.parametrize("wide", ["bfloat16", "float16", "float32"])


def product_of(implementation, layout):
    return functools.partial(jax_gemm.einsum, f"mk,{layout}->mn", implementation=implementation)


def laid_out(weights, layout):
    return weights if layout == "kn" else jax.tree.map(lambda x: x.T.copy(), weights)


@each_loop
@each_layout
@pytest.mark.parametrize("turn", range(20))
def test_every_tiling(implementation, turn, layout):
    dtype, group = list(CODES)[turn % len(CODES)], (16, 32, 64, 128, 0)[turn % 5]
    check_weights(
        in_turn(implementation, turn), 150 + turn % 2, 544, 384, dtype, (group, 1), layout
    )


@each_layout
@each_loop
@each_type
@pytest.mark.parametrize("dtype", CODES)
def test_every_code_is_widened_exactly(implementation, dtype, wide, layout):
    """Each column has one code, in a place of its own, so that an inf or a NaN spoils no other."""
    codes, columns = np.zeros((64, 512), jnp.dtype(dtype)), np.arange(512)
    codes[columns * 7 % 64, columns] = np.resize(every_code(dtype), 512)
    weights = Quantized(codes, np.full((1, 1), 0.5, jnp.dtype(wide)))
    actual = run_on_codes(
        product_of(implementation, layout), np.ones((2, 64), wide), laid_out(weights, layout)
    )
    assert_same(actual[1], unrounded(weights).sum(0).astype(wide))


@each_loop
@each_layout
@pytest.mark.parametrize(
    ("dtype", "wide", "zero_dtype"),
    [
        ("uint4", "bfloat16", "uint4"),
        ("int4", "float16", "uint4"),
        ("uint8", "bfloat16", "uint8"),
        ("int8", "float16", "int32"),
        ("uint4", "float16", "float16"),
        ("float8_e4m3fn", "bfloat16", "int8"),
    ],
)
def test_zero_points(implementation, dtype, wide, zero_dtype, layout):
    check_weights(implementation, 20, 160, 192, dtype, (32, 1), layout, wide, zero_dtype=zero_dtype)


@each_loop
@each_layout
def test_zero_points_beside_float32(implementation, layout):
    check_weights(
        implementation, 20, 160, 192, "uint4", (32, 1), layout, "float32", zero_dtype="uint4"
    )


@each_loop
@each_layout
@pytest.mark.parametrize("block", [(0, 0), (192, 1), (128, 128), (1, 0), (1, 16), (3, 64)])
def test_scales_in_blocks_of_any_shape(implementation, block, layout):
    check_weights(implementation, 9, 384, 384, ("int4", "int8")[sum(block) % 2], block, layout)


@each_loop
@each_layout
@pytest.mark.parametrize("wide", ["bfloat16", "float32"])
@pytest.mark.parametrize("block", [(48, 1), (1, 96)])
def test_groups_that_straddle_tiles(implementation, block, wide, layout):
    check_weights(implementation, 9, 384, 384, "int4", block, layout, wide)


@each_loop
def test_zero_points_in_other_blocks_than_the_scales(implementation):
    weights = exact_quantized((192, 64), "uint4", (64, 1))
    zero_points = exact_quantized((6, 2), "uint4", (1, 1)).values
    weights = Quantized(weights.values, weights.scales, zero_points)
    check_narrow(implementation, "mk,kn->mn", integers((5, 192), "bfloat16"), weights)


@each_loop
@each_layout
def test_float32_scales_beside_16_bit_activations(implementation, layout):
    def product(x, weights):
        wide = mark_widened(weights.dequantize().astype(x.dtype), weights.values, weights.scales)
        return product_of(implementation, layout)(x, wide)

    x, weights = (
        integers((5, 128), "float16"),
        exact_quantized((128, 96), "int4", (32, 1), "float32"),
    )
    actual = run_on_codes(product, x, laid_out(weights, layout))
    assert_same(actual, (widened(x) @ unrounded(weights)).astype(x.dtype))


@each_loop
@each_layout
@pytest.mark.parametrize("dtype", ["int4", "int8"])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 2, 2), (1, 77, 131), (3, 130, 66), (67, 9, 1001)])
def test_odd_sizes(implementation, m, n, k, dtype, layout):
    check_weights(implementation, m, n, k, dtype, (0, 1), layout, zero_dtype=dtype)


@each_layout
@pytest.mark.parametrize(
    ("dtype", "step"), [*itertools.product(["int4", "int8"], (2, 4, 8)), ("int8", 1)]
)
def test_lines_at_every_alignment_are_read_in_place(dtype, step, layout):
    check_weights(
        in_turn("mma", step, in_place=True), 19, 288 + step, 160 + step, dtype, (0, 1), layout
    )


@each_loop
@each_layout
def test_a_long_sum_is_shared_among_blocks(implementation, layout):
    check_weights(
        in_turn(implementation, 0, shares_sums=True), 3, 96, 4160, "int4", (32, 1), layout
    )


@each_loop
@pytest.mark.parametrize("out_dtype", ["bfloat16", "float8_e4m3fn"])
def test_a_shared_sum_ends_in_its_epilogue(implementation, out_dtype):
    def layer(x, codes, scales, residual):
        sums = jnp.matmul(x, codes.astype(x.dtype), preferred_element_type="float32")
        return (sums * scales + residual).astype(out_dtype)

    x, codes = integers((3, 4160), "bfloat16"), integers((4160, 96), "int8")
    scales, residual = 0.5 ** np.resize(np.float32([3, 4, 5]), 96), integers((3, 96), "float32")
    ours = jax_gemm.accelerate(layer, implementation=in_turn(implementation, 0, shares_sums=True))
    (described,) = details(ours, x, codes, scales, residual)
    assert "parts" in described and "fused" in described
    expected = (widened(x) @ widened(codes) * scales + residual).astype(jnp.dtype(out_dtype))
    assert_same(run_on_codes(ours, x, codes, scales, residual), expected)


@each_loop
@pytest.mark.parametrize(
    ("subscripts", "block"),
    [
        ("xmk,xkn->xmn", (1, 32, 1)),
        ("xmk,xkn->xmn", (0, 32, 1)),
        ("mk,xnk->xmn", (1, 1, 32)),
        ("xmk,kxn->mxn", (32, 1, 0)),
        ("xymk,yxkn->xymn", (1, 0, 0, 1)),
        ("mxk,xkn->mn", (1, 0, 1)),
        ("km,kxn->mxn", (32, 0, 1)),
        ("mk,kn->nm", (32, 1)),
        ("k,kn->n", (32, 1)),
    ],
)
@pytest.mark.parametrize("weights_first", [False, True])
def test_batches_and_either_side(implementation, subscripts, block, weights_first):
    sizes = {"x": 3, "y": 2, "m": 24, "n": 96, "k": 64}
    *specs, result = subscripts.replace("->", ",").split(",")
    x_shape, shape = ([sizes[axis] for axis in each] for each in specs)
    operands = integers(x_shape, "bfloat16"), exact_quantized(shape, "int4", block)
    order = slice(None, None, -1 if weights_first else 1)
    check_narrow(implementation, f"{','.join(specs[order])}->{result}", *operands[order])


@each_loop
@pytest.mark.parametrize("dtype", ["int4", "float8_e5m2"])
@pytest.mark.parametrize("is_cast", [False, True])
def test_codes_with_no_scales(implementation, dtype, is_cast):
    def product(x, codes):
        weights = codes.T.astype(x.dtype) if is_cast else codes.T
        numbers = (((1,), (0,)), ((), ()))
        return jax_gemm.dot_general(
            x, weights, numbers, None, "bfloat16", implementation=implementation
        )

    x, codes = integers((7, 96), "bfloat16"), exact_quantized((64, 96), dtype, (0, 0)).values
    expected = widened(x) @ widened(codes).T
    assert_same(run_on_codes(product, x, codes), expected.astype(x.dtype))


@each_loop
@pytest.mark.parametrize("turn", range(0, 20, 3))
def test_ragged_experts(implementation, turn):
    sizes = np.array([0, 70, 1, 0, 33, 140, 5], "int32")
    x, weights = (
        integers((260, 128), "bfloat16"),
        exact_quantized((7, 128, 160), "int4", (1, 64, 1)),
    )
    ragged = functools.partial(jax_gemm.ragged_dot, implementation=in_turn(implementation, turn))
    expected = on_cpu(jax.lax.ragged_dot, widened(x), unrounded(weights), sizes)
    assert_same(run_on_codes(ragged, x, weights, sizes), expected.astype(x.dtype))


@each_loop
@each_layout
@pytest.mark.parametrize("turn", range(0, 12, 3))
def test_a_gated_pair_with_a_bias(implementation, turn, layout):
    def gated(x, up, gate, bias):
        left, right = (jax_gemm.einsum(f"mk,{layout}->mn", x, w) for w in (up, gate))
        return jnp.maximum(left + bias, 0) * right

    dtype = ("uint4", "int8")[turn % 2]
    up, gate = (
        exact_quantized((64, 288), dtype, (32, 1), zero_dtype=dtype, seed=x) for x in (0, 1)
    )
    x = np.eye(40, 64, turn, jnp.bfloat16)  # so that no product is rounded
    operands = x, laid_out(up, layout), laid_out(gate, layout), integers((288,), "bfloat16")
    actual = run_on_codes(
        jax_gemm.accelerate(gated, implementation=in_turn(implementation, turn)), *operands
    )
    left = np.maximum(widened(x) @ unrounded(up) + widened(operands[3]), 0)
    np.testing.assert_allclose(widened(actual), left * (widened(x) @ unrounded(gate)), rtol=2**-7)


@each_loop
def test_gemm_scales_the_product_and_adds(implementation):
    def scaled(x, codes, c):
        return jax_gemm.gemm(
            x, codes.astype(x.dtype), c, alpha=2, beta=-1, implementation=implementation
        )

    x, codes, c = (
        integers((5, 64), "float16"),
        integers((64, 96), "int8"),
        integers((5, 96), "float16"),
    )
    expected = 2 * widened(x) @ widened(codes) - widened(c)
    assert_same(run_on_codes(scaled, x, codes, c), expected.astype(c.dtype))


@each_loop
@each_layout
def test_the_gradient_of_the_activations_reads_the_codes_too(implementation, layout):
    def pulled_back(x, weights, cotangent):
        product, pull_back = jax.vjp(lambda x: product_of(implementation, layout)(x, weights), x)
        return product, *pull_back(cotangent)

    weights = exact_quantized((128, 96), "int4", (32, 1), zero_dtype="int4")
    x, cotangent = integers((20, 128), "bfloat16"), integers((20, 96), "bfloat16")
    operands, whole = (x, laid_out(weights, layout), cotangent), unrounded(weights)
    assert codes_read(pulled_back, *operands) == [1, 1]
    expected = (widened(x) @ whole).astype(x.dtype), (widened(cotangent) @ whole.T).astype(x.dtype)
    assert_same_trees(jax.jit(pulled_back)(*operands), expected)


@each_loop
@pytest.mark.parametrize("shape", [(3, 64, 96), (3, 33, 35)])  # the second's layers start mid-byte
def test_layers_stacked_under_a_scan(implementation, shape):
    def layers(x, stacked):
        return jax.lax.scan(lambda _, w: (None, matmul_on(implementation)(x, w)), None, stacked)[1]

    x, stacked = integers((4, shape[1]), "bfloat16"), exact_quantized(shape, "int4", (1, 0, 1))
    assert_same(run_on_codes(layers, x, stacked), (widened(x) @ unrounded(stacked)).astype(x.dtype))


@pytest.mark.parametrize("positive", [False, True])
@each_loop
@each_type
@pytest.mark.parametrize("dtype", ["uint4", "int8", "float4_e2m1fn", "float8_e4m3fn"])
def test_the_error_is_that_of_the_plain_program(implementation, dtype, wide, positive):
    x, w = gaussian((32, 1024), wide, 0, positive), gaussian((1024, 256), wide, 1, positive)
    weights = jax_gemm.quantize(w, dtype, (32, 1), zero_points=dtype == "uint4")
    assert_as_accurate_as_plain_code(
        run_on_codes(matmul_on(implementation), x, weights), x, weights
    )


@each_loop
@each_layout
@pytest.mark.parametrize("wide", ["bfloat16", "float16"])
def test_special_scales_and_activations_stay_in_their_own_columns_and_rows(
    implementation, wide, layout
):
    x, scales = np.ones((6, 96), jnp.dtype(wide)), np.ones((3, 40), jnp.dtype(wide))
    x[1, 5], x[2, 95] = np.inf, np.nan
    scales[1, 3], scales[2, 4], scales[:, 5] = np.inf, np.nan, 0
    scales[:, 6] = jnp.finfo(wide).tiny
    weights = Quantized(np.full((96, 40), 2, jnp.int4), scales)
    with np.errstate(invalid="ignore"):
        expected = (widened(x)[:, :, None] * unrounded(weights)).sum(1).astype(x.dtype)
    assert_same(
        run_on_codes(product_of(implementation, layout), x, laid_out(weights, layout)), expected
    )


@pytest.mark.parametrize(
    "function", [jnp.matmul, lambda x, w: jnp.maximum(x @ w, 0)], ids=["plain", "fused"]
)
@pytest.mark.parametrize("implementation", [None, "mma"])
def test_explain_measures_a_quantised_product(function, implementation):
    x, weights = integers((8, 128), "bfloat16"), exact_quantized((128, 64), "int4", (32, 1))
    ours = jax_gemm.accelerate(
        lambda x, w: function(x, w.dequantize()), implementation=implementation
    )
    (product,) = jax_gemm.explain(ours, measure=True)(x, weights).products
    assert product.measured_seconds.keys() >= {"xla", implementation or "xla"}
