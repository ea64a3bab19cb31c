"""Fused epilogues: every operation, every kind of operand, and what is stored."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accelerate_support import assert_close_trees, check, details, native, normal
from jax import lax
from support import (
    MARKS,
    assert_same_trees,
    chosen,
    each_implementation,
    hopper_in,
    integers,
    lowered_text,
    on_cpu,
    spec,
    usual_dtype,
    widened,
)

import jax_gemm
from jax_gemm.families.wgmma_loop import tiling as hopper_tiling
from jax_gemm.lowering.routes import dry_run
from jax_gemm.model.epilogue import OPERATIONS

FUSING = ("host", "hopper", "mma", "split", "residue", "tiny", "simt")


def cases(*pairs):
    params = [pytest.param(name, dtype, marks=MARKS[name]) for name, dtype in pairs]
    return pytest.mark.parametrize(("implementation", "dtype"), params)


def as_number(predicate):
    return lambda x, y: jnp.where(predicate(x, y), 2, y)


def unary(function):
    return lambda x, y: function(x)


def named(names):
    return [(name, getattr(lax, name)) for name in names.split()]


REAL_FUNCTIONS = {
    **dict(named("add sub mul div max min pow atan2 rem")),
    **{
        name: unary(function)
        for name, function in named(
            "neg abs sign exp exp2 sqrt rsqrt tanh logistic log log1p expm1 erf cbrt asin acos "
            "atan sinh cosh erfc asinh acosh atanh sin cos tan floor ceil round square"
        )
    },
    **{name: as_number(function) for name, function in named("eq ne lt le gt ge")},
    "rint": unary(jnp.rint),
    "cube": unary(lambda x: x**3),
    "inverse": unary(lambda x: x**-2),
    "clamp": lambda x, y: lax.clamp(y, x, jnp.ones((), x.dtype)),
    "is_finite": as_number(lambda x, y: jnp.isfinite(x)),
    "logic": as_number(lambda x, y: (x > 0) & (y > 0) | ~(x < 1) ^ (y < x)),
    "casts": lambda x, y: x.astype("bfloat16").astype(x.dtype) + x.astype(bool),
    "tanh_slope": lambda x, y: jax.jvp(jnp.tanh, (jnp.clip(x, -1, 1),), (jnp.ones_like(x),))[1],
}
COMPLEX_FUNCTIONS = {
    "arithmetic": lambda z, w: -(z * w - z.conj()) + 2j,
    "parts": lambda z, w: lax.complex(z.imag, z.real * w.real),
    "power": lambda z, w: z.real**2 + z.imag**2,
    "select": lambda z, w: jnp.where(z.real > 0, z, w.real),
}
SPECIAL = [0, 1, -1, 0.5, -0.5, 2.5, -1.5, 0.37, -0.81, 3, 2**-10, 20, -20, 200, -200, 6e4]
SPECIAL += [np.inf, -np.inf, np.nan]


def after_a_product(function):
    def whole(x, y):
        product = jnp.matmul(x, jnp.ones((1, y.shape[1]), x.dtype), precision="highest")
        return function(product, y)

    return whole


@cases(
    ("host", "float32"),
    ("hopper", "bfloat16"),
    ("hopper", "float16"),
    ("tiny", "float32"),
    ("tiny", "float64"),
)
@pytest.mark.parametrize("name", REAL_FUNCTIONS)
def test_every_operation_on_special_values(implementation, dtype, name):
    is_wide = jnp.dtype(dtype).itemsize > 2
    values = np.array(
        [*SPECIAL, *[3e38, -3e38, 1e-20][: 3 * (dtype != "float16")]], jnp.dtype(dtype)
    )
    # Whole, since XLA turns a division by a row into a product with a flushed reciprocal.
    x, y = values[:, None], np.tile(np.append(values, -values[0]), (len(values), 1))
    ours = native(after_a_product(REAL_FUNCTIONS[name]), implementation)
    assert "fused" in details(ours, x, y)[0]
    # JAX rounds a 16-bit float after every step, and we only at the end.
    wide = [each if is_wide else each.astype("float32") for each in (x, y)]
    expected = on_cpu(REAL_FUNCTIONS[name], *np.broadcast_arrays(*wide)).astype(x.dtype)
    limits = jnp.finfo(dtype)
    # JAX's exp2 is exp(x * log(2)), whose error grows with x.
    roundings = (200 if name == "exp2" else 16) if is_wide else 1
    np.testing.assert_allclose(
        widened(jax.jit(ours)(x, y)),
        widened(expected),
        rtol=roundings * float(limits.eps),
        atol=float(limits.tiny),
    )


@cases(("hopper", "bfloat16"), ("hopper", "float16"))
def test_the_rough_log1p_on_every_value(implementation, dtype):
    x = np.arange(2**16, dtype="uint16").view(jnp.dtype(dtype))[:, None]
    ours = native(after_a_product(lambda x, _: jnp.log1p(x)), implementation)
    actual, limits = jax.jit(ours)(x, np.zeros((1, 8), x.dtype))[:, :1], jnp.finfo(dtype)
    with np.errstate(all="ignore"):
        expected = np.log1p(widened(x))
    tolerances = {"rtol": 0.55 * float(limits.eps), "atol": float(limits.tiny)}
    np.testing.assert_allclose(widened(actual), expected, **tolerances)


@cases(("host", "complex64"), ("tiny", "complex64"), ("tiny", "complex128"), ("split", "complex64"))
@pytest.mark.parametrize("name", COMPLEX_FUNCTIONS)
def test_complex_operations(implementation, dtype, name):
    operands = [integers(shape, dtype) for shape in ((5, 24, 9), (5, 9, 20), (20,))]
    function = COMPLEX_FUNCTIONS[name]
    check(
        lambda a, b, w: function(a @ b, w),
        *operands,
        implementation=implementation,
        tolerance=0,
        fused=1,
    )


def test_those_tests_cover_every_operation():
    with dry_run() as decisions:
        for functions, dtype in ((REAL_FUNCTIONS, "float32"), (COMPLEX_FUNCTIONS, "complex64")):
            for function in functions.values():
                jax.jit(native(after_a_product(function))).lower(
                    spec(dtype, 2, 1), spec(dtype, 2, 2)
                )
    used = {step.operation for each in decisions for step in each.epilogue.work}
    assert used == {*OPERATIONS} - {"add_term"}  # which is gemm's


@cases(("host", "float32"), ("hopper", "bfloat16"), ("mma", "bfloat16"), ("split", "float32"))
@pytest.mark.parametrize(
    "name", ["gelu", "silu", "relu6", "softplus", "elu", "leaky_relu", "mish", "hard_swish"]
)
def test_activations_and_their_gradients(implementation, dtype, name):
    def step(x, w, b, v, g):
        def layers(x):
            return getattr(jax.nn, name)(x @ w + b) @ v

        result, pull_back = jax.vjp(layers, x)
        return result, pull_back(g)

    x, w, b, v, g = normal(dtype, (70, 64), (64, 72), (72,), (72, 8), (70, 8))
    operands = x, w, b, v / 8, g / 8
    with jax.default_matmul_precision("highest"):
        ours = native(step, implementation)
        assert sum("fused" in each for each in details(ours, *operands)) == 2
        actual = jax.jit(ours)(*operands)
    errors = jax.tree.map(
        lambda own, true: np.linalg.norm(widened(own) - true) / np.linalg.norm(true),
        actual,
        on_cpu(step, *map(widened, operands)),
    )
    # In bfloat16 a value that is rounded across a kink gets the slope of the other side.
    assert max(jax.tree.leaves(errors)) < (0.05 if dtype == "bfloat16" else 1e-5)


@each_implementation(FUSING)
@pytest.mark.parametrize(("m", "n"), [(24, 32), (7, 3), (300, 264), (130, 257), (1, 8)])
def test_every_kind_of_operand(implementation, m, n):
    def function(a, b, scalar, row, column, whole, each, shared, mask):
        before = a @ b * scalar + row - column
        return jnp.where(mask, before + each + shared, whole), before

    dtype = usual_dtype(implementation)
    shapes = [(3, m, 4), (3, 4, n), (), (n,), (3, m, 1), (3, m, n), (3, 1, 1), (m, n)]
    operands = [integers(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    mask = integers((3, 1, n), "bool")
    check(function, *operands, mask, implementation=implementation, tolerance=0, fused=1)


@cases(
    ("host", "float32"),
    ("hopper", "bfloat16"),
    ("mma", "bfloat16"),
    ("split", "float32"),
    ("tiny", "bfloat16"),
    ("tiny", "float32"),
)
@pytest.mark.parametrize("cast", ["float16", "float32"])
def test_casts_transpositions_and_reshapes(implementation, dtype, cast):
    def function(a, b, bias, column):
        before = jnp.einsum("mk,kn->nm", a, b) + column[:, None]
        return (before.reshape(32, 4, 6).astype("float32") + bias).astype(cast), before

    shapes = {(24, 20): dtype, (20, 32): dtype, (4, 6): "float32", (32,): dtype}
    operands = [integers(*each) for each in shapes.items()]
    check(function, *operands, implementation=implementation, tolerance=0, fused=1)


@each_implementation(("host", "hopper", "mma", "tiny", "simt"))
def test_scaling_an_integer_product(implementation):
    def function(a, b, scale):
        return (jnp.matmul(a, b, preferred_element_type="int32") * scale).astype("bfloat16")

    operands = integers((90, 32), "int8"), integers((32, 80), "int8"), integers((80,), "float32")
    check(function, *operands, implementation=implementation, tolerance=0, fused=1)


def gated(x, w, v, bias):
    left, right = x @ w + bias, x @ v
    return jnp.maximum(left, 0) * right, left, right


@each_implementation(("host", "hopper", "mma"))
@pytest.mark.parametrize(
    ("m", "n", "results"), [(300, 520, 1), (300, 520, 3), (65, 72, 1), (9, 37, 3)]
)
def test_a_gated_pair_is_one_kernel(implementation, m, n, results):
    def function(x, w, v, bias):
        return gated(x, w.T, v.T, bias)[:results]

    shapes = (m, 16), (n, 16), (n, 16), (n,)
    operands = [integers(shape, "bfloat16", seed) for seed, shape in enumerate(shapes)]
    check(function, *operands, implementation=implementation, tolerance=0, fused=1)
    assert chosen(native(function, implementation), *operands) == [implementation]


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("cluster", hopper_tiling.CLUSTERS)
@pytest.mark.parametrize(
    "tile", [(128, 256, False), (128, 128, True), (256, 128, False), (64, 256, True)]
)
def test_each_tiling_of_a_gated_pair(tile, cluster):
    shapes = (1150, 16), (16, 2200), (16, 2200), (2200,)
    operands = [integers(shape, "bfloat16", seed) for seed, shape in enumerate(shapes)]
    check(gated, *operands, implementation=hopper_in(tile, cluster), tolerance=0, fused=1)


@each_implementation(("host", "hopper", "mma", "simt"))
@pytest.mark.parametrize("n", [136, 35])
@pytest.mark.parametrize("ragged_dot", [lax.ragged_dot, jax_gemm.ragged_dot], ids=["lax", "ours"])
def test_ragged_rows_outside_every_group_take_the_epilogue_too(implementation, n, ragged_dot):
    def function(x, w, v, bias, weight, sizes, ragged_dot=ragged_dot):
        left, right = (ragged_dot(x, each.mT, sizes) for each in (w, v))
        return jnp.maximum(left + bias, 0) * right + weight[:, None], left + bias

    shapes = (400, 16), (4, n, 16), (4, n, 16), (n,), (400,)
    operands = [integers(shape, "float16", seed) for seed, shape in enumerate(shapes)]
    operands.append(np.int32([131, 0, 7, 200]))
    own = functools.partial(ragged_dot, implementation=implementation)
    own = ragged_dot if ragged_dot is lax.ragged_dot else own
    ours = native(functools.partial(function, ragged_dot=own), implementation)
    assert_same_trees(jax.jit(ours)(*operands), on_cpu(function, *operands))
    assert "fused" in details(ours, *operands)[-1]


@pytest.mark.gpu
def test_each_route_of_split_takes_the_epilogue():
    def function(a, b, row):
        before = jnp.matmul(a, b, precision="highest") + row
        return jnp.minimum(before, 5), before

    a, b, row = (integers(shape, "float32") for shape in ((200, 64), (64, 136), (136,)))
    a[40], a[40, 3], a[100, 0] = 0, 1, np.inf
    ours = native(function, "split")
    assert "fused" in details(ours, a, b, row)[0]
    assert_same_trees(jax.jit(ours)(a, b, row), on_cpu(function, a, b, row))


@each_implementation(FUSING)
@pytest.mark.parametrize("n", [1200, 37])
def test_a_result_may_take_the_buffer_of_an_operand(implementation, n):
    def function(a, b, c, d):
        return (a @ b) * 2 + c @ d

    dtype = usual_dtype(implementation)
    shapes = (900, 8), (8, n), (900, 4), (4, n)
    operands = [integers(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    with dry_run() as decisions:
        jax.jit(native(function, implementation)).lower(*operands)
    assert [x.epilogue.in_place for x in decisions] == [False, True]
    check(function, *operands, implementation=implementation, tolerance=0)


X, W = normal("float32", (4, 8), (8, 8))


@pytest.mark.parametrize(
    ("function", "fused"),
    [
        (lambda x, w: jnp.exp(lax.digamma(x @ w + 9)), ["add"]),
        (lambda x, w: jax.nn.softmax(x @ w * 2), ["mul"]),
        (lambda x, w: (x @ w > 0, x @ w.T * 2 > 1), [None, "mul"]),
        (lambda x, w: x @ w + x @ w.T @ w, [None, None, "add"]),
        (lambda x, w: x @ w + jnp.cumsum(x, 1), [None]),
        (lambda x, w: x @ w + w[3] * 2, ["add"]),
        (lambda x, w: x @ w + jnp.ones((2, 4, 8), x.dtype), [None]),
        (
            lambda x, w: functools.reduce(
                lambda h, i: h * (1 + 1 / i) - i / 999, range(1, 80), x @ w / 99
            ),
            ["div, mul, sub"],
        ),
        (lambda x, w: (lambda h: [h + i for i in range(5)])(x @ w * 2), ["mul"]),
    ],
)
def test_where_the_fused_part_ends(function, fused):
    check(function, X, W, tolerance=1e-4)
    found = [
        x.split(";")[0][11:] if "fused" in x else None for x in details(native(function), X, W)
    ]
    assert found == fused


def test_a_tie_with_a_stored_result_keeps_its_gradient():
    """max's gradient asks whether its input equals its result, so both must be rounded alike."""
    step = jax.value_and_grad(lambda x, w: (jnp.maximum(x @ w * 1.1, 0.2) @ w).sum())
    x, w = normal("bfloat16", (4, 8), (8, 8))
    assert_close_trees(jax.jit(native(step))(x, w), step(x, w), 0.03)


def test_a_training_step_stores_only_the_activation_and_its_input(target):
    def loss(w, b, v, x):
        return (jax.nn.gelu(x @ w + b) @ v).astype("float32").sum()

    shapes = (1024, 4096), (4096,), (4096, 1024), (8192, 1024)
    step = jax_gemm.accelerate(jax.grad(loss, (0, 1, 2)))
    with dry_run() as decisions:
        text = lowered_text(step, *(spec("bfloat16", *shape) for shape in shapes))
    forward, backward = (each.epilogue for each in decisions if each.epilogue)
    assert len(forward.results) == 2 and len(backward.results) == 1
    assert [operand.is_whole for operand in backward.operands] == [True] and backward.in_place
    assert "stablehlo.tanh" not in text and "optimization_barrier" in text


@pytest.mark.parametrize(
    ("function", "dtype", "sizes", "expected"),
    [
        (lambda x, w: jax.nn.gelu(x @ w), "bfloat16", (16384, 1024, 4096), "hopper"),
        (lambda x, w: jax.nn.gelu(x @ w), "bfloat16", (256, 1024, 256), "xla"),
        (lambda x, w: jax.nn.gelu(x @ w), "bfloat16", (4096, 16384, 4096), "xla"),
        (
            lambda x, w: jax.nn.gelu(x @ w).reshape(-1, 8).sum(1),
            "bfloat16",
            (16384, 1024, 4096),
            "xla",
        ),
        (lambda x, w: jax.nn.relu(x @ w + 1), "bfloat16", (16384, 1024, 4096), "xla"),
        (lambda x, w: jnp.sin(x @ w), "bfloat16", (16384, 1024, 4096), "xla"),
        (
            lambda x, w: jnp.exp(jnp.matmul(x, w, precision="highest")),
            "float32",
            (16384, 64, 16384),
            "split",
        ),
    ],
)
def test_the_default_fuses_where_a_pass_is_saved(target, function, dtype, sizes, expected):
    operands = spec(dtype, *sizes[:2]), spec(dtype, *sizes[1:])
    (product,) = jax_gemm.explain(jax_gemm.accelerate(function))(*operands).products
    assert (product.implementation, "fused" in product.details) == (expected, expected != "xla")
