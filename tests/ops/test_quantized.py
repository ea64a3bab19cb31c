"""`Quantized` and `quantize`, against NumPy in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from support import MARKS, assert_same, assert_same_trees, chosen, gaussian, integers, spec

import jax_gemm
from jax_gemm import Quantized, quantize
from jax_gemm.ops.quantized import INTEGER_TYPES, VALUE_TYPES

each_platform = pytest.mark.parametrize(
    "where", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]
)


def codes_of(dtype):
    return np.arange(16 if "4" in dtype.partition("_")[0] else 256, dtype="uint8").view(
        jnp.dtype(dtype)
    )


def spread(array, shape):
    array = np.asarray(array).astype("float64")
    return np.kron(array, np.ones(np.array(shape) // array.shape))


def meaning(q):
    zeros = 0 if q.zero_points is None else spread(q.zero_points, q.shape)
    return (np.asarray(q.values).astype("float64") - zeros) * spread(q.scales, q.shape)


def whole_numbers(shape, counts, dtype="float32", seed=0):
    """Its products with other small whole numbers are exact."""
    values, zero_points = integers(shape, "uint8", seed), integers(counts, "uint8", seed + 1)
    return Quantized(values.astype(jnp.uint4), integers(counts, dtype, seed + 2), zero_points)


@each_platform
@pytest.mark.parametrize("dtype", VALUE_TYPES)
@pytest.mark.parametrize("scale_type", ["bfloat16", "float16", "float32"])
def test_every_code_under_every_kind_of_scale(where, dtype, scale_type):
    scales = np.array([[1], [-0.3], [0], [2**-14], [np.inf], [np.nan]], jnp.dtype(scale_type))
    q = Quantized(np.tile(codes_of(dtype), (len(scales), 1)), scales)
    with np.errstate(invalid="ignore"):
        assert_same(jax.jit(Quantized.dequantize)(q), meaning(q).astype(scales.dtype))


@pytest.mark.parametrize(
    "counts", [(1, 1, 1), (1, 1, 6), (4, 1, 1), (2, 3, 2), (4, 12, 6)], ids=str
)
def test_blocks_of_any_shape(counts):
    q = whole_numbers((4, 12, 6), counts)
    assert (q.shape, q.ndim, q.dtype) == ((4, 12, 6), 3, "float32")
    assert_same(q.dequantize(), meaning(q).astype("float32"))
    shared_zero = Quantized(q.values, q.scales, np.full((1, 1, 1), 7.5))
    assert_same(shared_zero.dequantize(), meaning(shared_zero).astype("float32"))


@each_platform
@pytest.mark.parametrize("x_type", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(
    ("dtype", "zero_points"),
    [*((x, False) for x in VALUE_TYPES), *((x, True) for x in INTEGER_TYPES)],
)
def test_quantize_takes_the_nearest_code_and_clips_nothing(where, x_type, dtype, zero_points):
    is_positive = dtype.startswith("u") and not zero_points
    sizes = np.exp2(np.arange(-6, 6))  # of the columns
    x = (gaussian((64, 12), positive=is_positive) * sizes).astype(jnp.dtype(x_type))
    q = quantize(x, dtype, (16, 2), zero_points=zero_points)
    assert (q.values.dtype, q.scales.dtype, q.scales.shape) == (dtype, x_type, (4, 6))
    assert (q.zero_points is not None) == zero_points

    codes = codes_of(dtype).astype("float64")
    codes, x, scales = codes[np.isfinite(codes)], x.astype("float64"), spread(q.scales, q.shape)
    wanted = x / scales + (spread(q.zero_points, q.shape) if zero_points else 0)
    error = np.abs(meaning(q) - x) / scales
    assert (error <= np.abs(wanted[..., None] - codes).min(-1) + 2**-21 * np.abs(x / scales)).all()
    margin = 0.5 * zero_points + 2**-21 * codes.max()  # a zero point is rounded too
    assert (codes.min() - margin <= wanted).all() and (wanted <= codes.max() + margin).all()
    # No scale is larger than it need be, so each block reaches one end of the codes.
    reach = np.maximum(wanted / codes.max(), wanted / (codes.min() or -np.inf))
    is_normal = np.asarray(q.scales) >= jnp.finfo(x_type).tiny
    assert (reach.reshape(4, 16, 6, 2).max((1, 3))[is_normal] > 0.92).all()


@pytest.mark.parametrize("dtype", ["int4", "uint8", "float8_e4m3fn"])
@pytest.mark.parametrize("x_type", ["float16", "bfloat16", "float32"])
def test_quantize_on_zero_tiny_huge_and_special_blocks(dtype, x_type):
    limits = jnp.finfo(x_type)
    rows = [[0, 0], [limits.tiny, 0], [limits.max, 0], [np.inf, 1], [1, -np.inf], [1, np.nan]]
    x = np.array(rows, jnp.dtype(x_type))
    result = np.asarray(quantize(x, dtype, (1, 2)).dequantize()).astype("float64")
    # A subnormal scale is coarse, so its block's largest value may fall between two float codes.
    rtol = 0.01 if dtype in INTEGER_TYPES else float(jnp.finfo(dtype).eps) / 2
    np.testing.assert_allclose(result[:3], x[:3].astype("float64"), rtol=rtol)
    assert np.isnan(result[3:]).all()


SIZES = np.int32([3, 0, 4])
PRODUCTS = {
    "matmul": lambda lib, x, w, **given: lib.matmul(x, w, **given),
    "einsum": lambda lib, x, w, **given: lib.einsum("mk,gkn->nmg", x, w, **given),
    "dot_general": lambda lib, x, w, **given: (lib if given else jax.lax).dot_general(
        w, x, (((1,), (1,)), ((), ())), **given
    ),
    "ragged_dot": lambda lib, x, w, **given: (lib if given else jax.lax).ragged_dot(
        x, w, SIZES, **given
    ),
}


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize(
    "implementation", [None, "host", pytest.param("simt", marks=MARKS["simt"])]
)
def test_products_and_their_gradients(name, implementation):
    x, w = integers((8, 32), "float32"), whole_numbers((3, 32, 5), (3, 2, 5))
    ours = functools.partial(PRODUCTS[name], jax_gemm, implementation=implementation)

    def with_gradients(product, x, scales):
        result, pull_back = jax.vjp(product, x, scales)
        return result, pull_back(jnp.asarray(integers(result.shape, "float32", 7)))

    def directly(x, scales):
        return ours(x, Quantized(w.values, scales, w.zero_points))

    def by_hand(x, scales):
        unscaled = (w.values.astype("float64") - spread(w.zero_points, w.shape)).astype("float32")
        return PRODUCTS[name](jnp, x, unscaled * jnp.repeat(scales, 16, 1))

    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.device_get(with_gradients(by_hand, x, w.scales))
    assert_same_trees(jax.jit(functools.partial(with_gradients, directly))(x, w.scales), expected)
    both = Quantized(x.astype("int8"), np.ones((8, 1), "float32"))
    assert_same(ours(both, w), expected[0])
    assert chosen(ours, x, w) == [implementation or "xla"]


def test_the_operator_is_plain_jax_which_accelerate_reaches():
    x, w = integers((8, 8), "float64"), whole_numbers((8, 8), (2, 8), "float64")
    for product, expected in (
        (lambda x, w: x @ w, x @ meaning(w)),
        (lambda x, w: w @ x, meaning(w) @ x),
        (lambda _, w: w @ w, meaning(w) @ meaning(w)),
    ):
        accelerated = jax_gemm.accelerate(product, implementation="host")
        assert_same(product(x, w), expected)
        assert_same(accelerated(x, w), expected)
        assert chosen(accelerated, x, w) == ["host"]


def test_the_gradient_of_a_whole_quantized():
    w = Quantized(np.ones((1024, 1), "int8"), np.ones((1, 1), jnp.bfloat16))
    x = np.ones((1, 1024), jnp.bfloat16)
    gradient = jax.grad(lambda w: jax_gemm.matmul(x, w).sum(), allow_int=True)(w)
    assert gradient.scales.tolist() == [[1024]]  # summed in bfloat16, it would stop at 256


def test_vmap_and_scan_take_a_stack_apart():
    x, stack = integers((2, 8), "float64"), whole_numbers((3, 8, 8), (3, 2, 8), "float64")
    multiply, matrices = functools.partial(jax_gemm.matmul, implementation="host"), meaning(stack)
    assert_same(jax.vmap(multiply, (None, 0))(x, stack), x @ matrices)
    last, _ = jax.lax.scan(lambda x, w: (multiply(x, w), None), x, stack)
    assert_same(last, functools.reduce(np.matmul, matrices, x))
    each = jax.vmap(lambda w: quantize(w, "int4", (4, 1)))(matrices)
    assert_same(each.dequantize(), quantize(matrices, "int4", (1, 4, 1)).dequantize())
    assert_same(jax_gemm.accelerate(jax.vmap(jax_gemm.matmul, (None, 0)))(x, stack), x @ matrices)


@pytest.mark.parametrize("split", [P("x", None), P(None, "x")], ids=["k", "n"])
def test_sharded_weights(split):
    mesh = jax.make_mesh((4,), ("x",), devices=jax.devices("cpu")[:4])
    x, w = integers((2, 32), "float32"), whole_numbers((32, 8), (4, 8))
    expected = (x @ meaning(w)).astype("float32")

    def of_shard(x, w):
        product = jax_gemm.matmul(x, w, implementation="host")
        return jax.lax.psum(product, "x") if split[0] else product

    with jax.set_mesh(mesh):
        x, w = jax.device_put((x, w), (P(None, split[0]), split))
        assert_same(jax.jit(jax.shard_map(of_shard, out_specs=P(None, split[1])))(x, w), expected)
        assert_same(jax_gemm.matmul(x, w, out_sharding=P(), implementation="host"), expected)
        for block in ((8, 1), (32, 2)):
            again = quantize(w.dequantize(), "int8", block)
            assert jax.typeof(again.values).sharding.spec == split
            np.testing.assert_allclose(meaning(again), meaning(w), atol=9 / 127)


def test_explain_takes_shapes_alone(target):
    w = Quantized(spec("int4", 4096, 4096), spec("bfloat16", 32, 4096))
    (product,) = jax_gemm.explain(jax_gemm.matmul)(spec("bfloat16", 16, 4096), w).products
    assert product.shapes.startswith("bfloat16[16,4096] by bfloat16[4096,4096]")


VALUES, SCALES = np.ones((8, 6), "int8"), np.ones((2, 6), "float32")


@pytest.mark.parametrize(
    ("parts", "error", "message"),
    [
        ((SCALES, SCALES), TypeError, "values has the type float32, but must be one of int4"),
        ((VALUES, VALUES), TypeError, "scales has the type int8, but must be one of float16"),
        ((VALUES, 0.5), TypeError, "scales is a float, not an array"),
        ((VALUES, SCALES[0]), ValueError, r"scales has the shape \(6,\), but needs as many axes"),
        ((VALUES, SCALES[:, :4]), ValueError, "scales .* 4 equal blocks do not fit along axis 1"),
        ((VALUES, SCALES[:0]), ValueError, "scales .* 0 equal blocks do not fit along axis 0"),
        ((VALUES, SCALES, VALUES[:3]), ValueError, "zero_points .* 3 equal blocks do not fit"),
        ((VALUES, SCALES, SCALES > 0), TypeError, "zero_points has the type bool"),
    ],
)
def test_bad_parts(parts, error, message):
    with pytest.raises(error, match=f"Quantized: {message}"):
        Quantized(*parts)


def test_parts_that_were_spoilt_later_are_refused_by_the_operands_name():
    spoilt = jax.tree.map(lambda x: x[:7], Quantized(VALUES, SCALES))
    with pytest.raises(ValueError, match=r"matmul: b\.scales .* 2 equal blocks do not fit"):
        jax_gemm.matmul(np.ones((3, 7)), spoilt)
    with pytest.raises(TypeError, match=r"gram: a is a Quantized.* its dequantize\(\)"):
        jax_gemm.gram(Quantized(VALUES, SCALES))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": VALUES}, TypeError, "x has the type int8"),
        ({"dtype": "int16"}, TypeError, "dtype is int16"),
        ({"dtype": "fp4"}, TypeError, "dtype is 'fp4'"),
        ({"block": 2}, TypeError, "block is 2, not a sequence"),
        ({"block": (2,)}, ValueError, "needs a size for each axis"),
        ({"block": (2, 4)}, ValueError, "blocks of 4 do not fit along axis 1"),
        ({"block": (0, 1)}, ValueError, "blocks of 0 do not fit along axis 0"),
        ({"zero_points": SCALES}, TypeError, "zero_points is array"),
        ({"dtype": "float8_e5m2", "zero_points": True}, ValueError, "needs an integer dtype"),
    ],
)
def test_bad_input_to_quantize(changes, error, message):
    with pytest.raises(error, match=f"quantize: .*{message}"):
        quantize(**{"x": SCALES, "dtype": "int4", "block": (2, 1), **changes})


def test_an_export_that_takes_one_can_be_stored():
    x, narrow = jnp.ones((2, 32)), jax_gemm.quantize(jnp.ones((32, 8)), "int8", (32, 1))
    stored = jax.export.export(jax.jit(jax_gemm.matmul))(x, narrow).serialize()
    assert b"jax_gemm.Quantized" in stored
    np.testing.assert_array_equal(jax.export.deserialize(stored).call(x, narrow), x @ narrow)
