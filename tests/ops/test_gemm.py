"""BLAS's rules and JAX's transformations, for `gemm` on every implementation."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    MARKS,
    assert_same,
    assert_same_trees,
    check_gemm,
    each_implementation,
    each_implementation_and_dtype,
    integers,
    lowered_text,
    on_cpu,
    operations,
    run_poisoned,
    spec,
    taking,
    temporary_bytes,
    usual_dtype,
    widened,
)

import jax_gemm
from jax_gemm.model.elements import ELEMENTS, FLOATS

ROUTES = [
    *(pytest.param(name, marks=marks) for name, marks in MARKS.items()),
    pytest.param(None, id="default-cpu"),
    pytest.param(None, id="default-gpu", marks=pytest.mark.gpu),
]
each_route = pytest.mark.parametrize("implementation", ROUTES)


def gemm_on(implementation, **options):
    return functools.partial(jax_gemm.gemm, implementation=implementation, **options)


def with_scalars(implementation, **options):
    return lambda a, b, c, alpha, beta: gemm_on(implementation, **options)(
        a, b, c, alpha=alpha, beta=beta
    )


def formula(a, b, c, alpha, beta):
    return (alpha * (a @ b) + beta * c).astype(c.dtype)


def five_operands(dtype, batch=()):
    """Sparse enough for every sum, in gradients too, to be exact in 16 bits."""
    shapes = ((*batch, 8, 16), (*batch, 16, 8), (*batch, 8, 8))
    a, b, c = (
        np.sign(widened(integers(shape, dtype, seed)).real).astype(jnp.dtype(dtype))
        for seed, shape in enumerate(shapes)
    )
    return a, b, c, np.float32(2), np.float32(-1)


@each_implementation_and_dtype(tuple(ELEMENTS)[1:])
def test_every_dtype(implementation, dtype):
    check_gemm(implementation, (37, 9, 24), (37, 24, 16), dtype)


@each_implementation_and_dtype(("float16", "complex64"))
@pytest.mark.parametrize("trans", [*map("".join, itertools.product("NTC", repeat=2))])
def test_every_transposition(implementation, dtype, trans):
    check_gemm(implementation, (3, 24, 32), (3, 32, 16), dtype, trans)


@each_implementation_and_dtype(FLOATS, names=("tiny",))
@pytest.mark.parametrize("side", [3, 20, 25, 32, 57])
def test_each_multiplier_of_tiny(implementation, dtype, side):
    check_gemm(implementation, (301, side, side), (301, side, side), dtype, "CN")


@each_route
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((1, 5), (5, 1)),
        ((5, 1), (1, 5)),
        ((3, 131, 19), (3, 19, 67)),
        ((1, 8, 16), (32, 16, 8)),
        ((32, 8, 16), (16, 8)),
        ((4, 1, 3, 8), (5, 8, 8)),
        pytest.param((65537, 2, 3), (65537, 3, 2), marks=pytest.mark.heavy),
        ((2, 0), (0, 3)),
        ((0, 2, 3), (3, 4)),
    ],
    ids=str,
)
def test_shapes(implementation, a_shape, b_shape):
    check_gemm(implementation, a_shape, b_shape, usual_dtype(implementation))


@each_implementation(taking("float16"))
def test_a_float32_addend_to_16_bit_operands(implementation):
    check_gemm(implementation, (3, 24, 32), (3, 32, 16), "float16", c_dtype="float32")


@each_implementation(taking("int8"))
def test_an_int32_addend_to_bytes(implementation):
    check_gemm(implementation, (3, 24, 32), (3, 32, 16), "int8", c_dtype="int32")


@each_route
@pytest.mark.parametrize("traced", [False, True])
def test_a_factor_of_zero_keeps_nan_out(implementation, traced):
    dtype = jnp.dtype(usual_dtype(implementation))
    nan, ones, threes = (np.full((2, 32, 32), value, dtype) for value in (np.nan, 1, 3))

    def values(a, b, c, **scalars):
        gemm = gemm_on(implementation)
        result = jax.jit(gemm)(a, b, c, **scalars) if traced else gemm(a, b, c, **scalars)
        return np.unique(widened(result)).tolist()

    assert values(ones, ones, nan, alpha=2, beta=0) == [64]
    assert values(nan, ones, threes, alpha=0, beta=1) == [3]
    assert values(ones, nan, threes, alpha=-0.0, beta=2) == [6]
    assert values(nan, nan, nan, alpha=0, beta=0) == [0]
    assert values(nan, nan, None, alpha=0) == [0]
    assert values(ones, ones, None, alpha=3) == [96]
    assert values(ones[..., :0], ones[:, :0], threes, beta=2) == [6]
    assert np.isnan(values(nan, ones, threes, alpha=1, beta=1)).all()


@each_implementation_and_dtype(FLOATS, names=("host", "cublas"))
@pytest.mark.parametrize("shape", [(1, 1), (300, 200), (9, 2, 2)], ids=str)
def test_a_traced_beta_of_zero_in_each_kind_of_kernel(implementation, dtype, shape):
    a = integers(shape, dtype)
    c = np.full((*shape[:-1], shape[-2]), np.nan, a.dtype)
    actual = jax.jit(with_scalars(implementation, trans_b="T"))(a, a, c, 1, 0)
    assert_same(actual, (widened(a) @ widened(a).mT).astype(a.dtype))


@each_route
def test_scaling_comes_before_rounding(implementation):
    if implementation == "half":
        pytest.skip("sums in float16 by design")
    if implementation in ("split", "residue"):
        pytest.skip("takes no 16-bit floats")
    a = np.full((16, 32), 256, "float16")
    assert (run_poisoned(gemm_on(implementation, alpha=2.0**-10, trans_b="T"), a, a) == 2048).all()


@each_route
@pytest.mark.parametrize("scalars", [(2, -1), (0, 1), (1, 0), (0, 0)], ids=str)
def test_derivatives_are_those_of_the_formula(implementation, scalars):
    operands = (*five_operands(usual_dtype(implementation), (2,))[:3], *map(np.float32, scalars))

    def derivatives(function, *operands):
        result, pull_back = jax.vjp(function, *operands)
        return (
            pull_back(jnp.sign(operands[2] + 1)),
            jax.jvp(function, operands, operands)[1],
            result,
        )

    actual = jax.jit(functools.partial(derivatives, with_scalars(implementation)))(*operands)
    assert_same_trees(actual, on_cpu(functools.partial(derivatives, formula), *operands))


@each_implementation(taking("complex64"))
def test_complex_gradients_with_a_shared_operand(implementation):
    a, b, c = (integers(shape, "complex64") for shape in ((3, 5, 4), (6, 5), (4, 6)))

    def gradients(function, *operands):
        result, pull_back = jax.vjp(function, *operands)
        return pull_back(jnp.asarray(integers(result.shape, "complex64", 9)))

    operands = (a, b, c, np.complex64(1 + 2j), np.complex64(-1j))
    ours = with_scalars(implementation, trans_a="C", trans_b="T")
    expected = on_cpu(
        functools.partial(gradients, lambda a, b, *rest: formula(a.conj().mT, b.T, *rest)),
        *operands,
    )
    assert_same_trees(jax.jit(functools.partial(gradients, ours))(*operands), expected)


@each_implementation(("host", "simt", "cublas", "hopper", "mma", "tiny"))
@pytest.mark.parametrize(
    "axes",
    [
        (0, 0, 0, None, None),
        (None, 1, None, None, None),
        (2, 0, 2, None, None),
        (0, None, 1, None, None),
        (None, None, 0, None, None),
        (0, 0, 0, 0, 0),
        (None, None, None, 0, None),
    ],
    ids=str,
)
def test_vmap(implementation, axes):
    matrices = five_operands(usual_dtype(implementation), (3,))[:3]
    stacks = (*matrices, np.float32([2, 0, -1]), np.float32([0, 1, 2]))
    operands = [
        x[0] if axis is None else np.moveaxis(x, 0, axis)
        for x, axis in zip(stacks, axes, strict=True)
    ]
    actual = jax.jit(jax.vmap(with_scalars(implementation), axes))(*operands)
    assert_same(actual, on_cpu(jax.vmap(formula, axes), *operands))


def test_mapped_factors_of_zero_keep_nan_out_but_keep_their_derivatives():
    ones, nan = np.ones((2, 2)), np.full((2, 2), np.nan)
    mapped = jax.vmap(with_scalars("host"), (None, None, None, 0, 0))
    assert mapped(nan, ones, ones, np.zeros(2), np.arange(2.0))[:, 0, 0].tolist() == [0, 1]
    assert mapped(ones, ones, nan, np.arange(2.0), np.zeros(2))[:, 0, 0].tolist() == [0, 2]
    gradients = jax.grad(lambda *x: mapped(ones, ones, ones, *x).sum(), (0, 1))(*np.zeros((2, 2)))
    assert np.asarray(gradients).tolist() == [[8, 8], [4, 4]]


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.hessian(lambda *x: (f(*x) ** 2).sum(), (0, 3)),
        lambda f: jax.jacfwd(f, (1, 2, 3, 4)),
        lambda f: jax.grad(lambda *x: jax.checkpoint(f)(*x).sum(), (0, 2, 3)),
        lambda f: (
            lambda a, b, c, *s: jax.lax.scan(lambda c, _: (f(a, b, c, *s), None), c, length=3)[0]
        ),
        lambda f: lambda a, b, c, *s: jax.linear_transpose(lambda a, c: f(a, b, c, *s), a, c)(c),
        lambda f: lambda a, b, c, *s: jax.linear_transpose(lambda *s: f(a, b, c, *s), *s)(c),
    ],
    ids=["hessian", "jacfwd", "remat", "scan", "transpose", "transpose-scalars"],
)
def test_other_transformations(transform):
    operands = five_operands("float32")
    assert_same_trees(transform(with_scalars("host"))(*operands), transform(formula)(*operands))


@each_route
def test_a_donated_addend_is_updated_in_place(implementation):
    dtype = usual_dtype(implementation)
    a, b, c = (jnp.ones(shape, dtype) for shape in ((256, 32), (32, 8192), (256, 8192)))
    address = c.unsafe_buffer_pointer()
    update = jax.jit(gemm_on(implementation, alpha=2, beta=3), donate_argnums=2)
    if implementation not in (None, "cublas", "residue"):  # whose scratch hides a copy of this size
        assert temporary_bytes(update, a, b, c, donate_argnums=2) < c.nbytes
    result = update(a, b, c)
    assert result.unsafe_buffer_pointer() == address
    assert (np.asarray(result) == 67).all()


@each_route
def test_an_addend_that_is_still_in_use_is_not_overwritten(implementation):
    side = {"tiny": 57, "skinny": 250}.get(implementation, 520)
    x = np.sign(integers((3, side, side), "float32")).astype(jnp.dtype(usual_dtype(implementation)))
    gemm = gemm_on(implementation, beta=1)
    expected = (widened(x) @ widened(x) + widened(x)).astype(x.dtype)
    assert_same(jax.jit(lambda x: gemm(x, x, x), donate_argnums=0)(jnp.array(x)), expected)

    def also_reshaped(flat):
        flat = -flat
        return gemm(flat.reshape(x.shape), -jnp.asarray(x), flat.reshape(x.shape)), flat

    result, flat = jax.jit(also_reshaped)(x.ravel())
    assert_same(result, (widened(x) @ widened(x) - widened(x)).astype(x.dtype))
    assert_same(flat, -x.ravel())


@pytest.mark.parametrize("name", ["naive", "simt", "tiny", "cublas"])
@pytest.mark.parametrize("trans", ["CN", "NC", "TT", "CC"])
def test_it_is_one_call_on_the_callers_arrays(target, name, trans):
    stack, scalar = spec("complex64", 9, 16, 16), spec("complex64")
    gemm = with_scalars(name, trans_a=trans[0], trans_b=trans[1])
    text = lowered_text(gemm, stack, stack, stack, scalar, scalar)
    assert re.search(rf"@jax_gemm_{name}\(%arg0, %arg1, %arg3, %arg4, %arg2\)", text)
    assert operations(text)[-1] == f"jax_gemm_{name}"


def test_only_an_addend_that_may_be_overwritten_is_aliased(target):
    x, gemm = spec("float32", 64, 64), gemm_on("simt", beta=1)

    def aliased(function, **options):
        lowered = jax.jit(function, **options).trace(x, x, x).lower(lowering_platforms=("cuda",))
        return "output_operand_alias<" in lowered.as_text()

    assert not aliased(gemm)
    assert aliased(gemm, donate_argnums=2)
    assert aliased(lambda a, b, c: gemm(a, b, 2 * c))


@pytest.mark.parametrize("implementation", [None, "host"])
@pytest.mark.parametrize("c_shape", [(), (5,), (4, 1), (4, 5), (7, 1, 1, 5)], ids=str)
def test_the_addend_broadcasts(implementation, c_shape):
    a, b, c = (integers(shape, "float32") for shape in ((2, 4, 3), (3, 5), c_shape))
    for alpha, beta in [(2, 3), (1, 0), (0, 2), (0, 0)]:
        assert_same(
            with_scalars(implementation)(a, b, c, alpha, beta), formula(a, b, c, alpha, beta)
        )


@pytest.mark.parametrize(
    ("dtype", "options", "expected"),
    [
        ("bfloat16", {"alpha": np.float64(2)}, "bfloat16"),
        ("bfloat16", {"c": 3, "beta": 2}, "bfloat16"),
        ("bfloat16", {"c": np.ones((2, 2), "float32")}, "float32"),
        ("float32", {"alpha": 1j}, "complex64"),
        ("float32", {"alpha": 2, "preferred_element_type": "float16"}, "float16"),
        ("int8", {"alpha": 2, "preferred_element_type": "int16"}, "int16"),
        ("int32", {"alpha": 0.5}, "float64"),
    ],
)
@pytest.mark.parametrize("implementation", [None, "host"])
def test_the_type_of_the_result(implementation, dtype, options, expected):
    ones = jnp.ones((2, 2), dtype)
    value = 2 * options.get("alpha", 1) + options.get("beta", 0) * np.max(options.get("c", 0))
    assert_same(gemm_on(implementation)(ones, ones, **options), jnp.full((2, 2), value, expected))


@pytest.mark.parametrize("implementation", [None, "host"])
def test_a_narrow_result_type_is_applied_last(implementation):
    one, large, odd = np.float32([1, 1e5, 257]).reshape(3, 1, 1)
    to_half = gemm_on(implementation, preferred_element_type="float16")
    assert_same(to_half(one, one, large, beta=1e-3), np.float16([[101]]))
    assert jax.grad(lambda a: to_half(a, large, alpha=2.0**-10).sum())(one) == 1e5 / 1024
    assert gemm_on(implementation, preferred_element_type="bfloat16")(odd, one, odd, beta=-1) == 0
    assert to_half(one.astype(jnp.bfloat16), one.astype(jnp.bfloat16), 2.0**20, beta=2.0**-20) == 2


def test_a_mapped_tangent_of_alpha_can_be_transposed():
    ones = np.ones((2, 2))
    _, linear = jax.linearize(lambda alpha: gemm_on("host")(ones, ones, alpha=alpha), 2.0)
    (pulled_back,) = jax.linear_transpose(jax.vmap(linear), np.ones(3))(np.ones((3, 2, 2)))
    assert pulled_back.tolist() == [8, 8, 8]


@pytest.mark.parametrize("implementation", [None, "host"])
@pytest.mark.parametrize(
    "call",
    [
        lambda f, a, b, c, s: jax.vmap(f, (None, None, None, 0, 0))(a, b, c, s, s[::-1]),
        lambda f, a, b, c, s: f(a, b, jnp.stack([c, -c, c]), s[0], s[1]),
        lambda f, a, b, c, s: f(a, b, c, 0, s[0]),
    ],
    ids=["mapped", "batched-addend", "no-product"],
)
def test_scalars_that_xla_applies_can_be_transposed(implementation, call):
    matrices, scalars = five_operands("float32")[:3], np.zeros(2, "float32")

    def transposed(function):
        linear = functools.partial(call, function, *matrices)
        return jax.linear_transpose(linear, scalars)(integers(linear(scalars).shape, "float32"))

    assert_same_trees(transposed(with_scalars(implementation)), transposed(formula))


def test_a_new_number_compiles_nothing():
    ones = jnp.ones((2, 2))
    jax_gemm.gemm(ones, ones, ones, alpha=2.0, beta=2.0)
    with jax.no_tracing():
        result = jax_gemm.gemm(ones, ones, ones, alpha=3.0, beta=4.0)
    assert result[0, 0] == 10


def test_the_default_precision_setting_is_heeded(target):
    def details():
        x = spec("float32", 64, 64)
        return jax_gemm.explain(gemm_on("cutlass", alpha=2))(x, x).products[0].details

    assert "TF32" in details()
    with jax.default_matmul_precision("highest"):
        assert "SIMT" in details()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": np.ones(3)}, ValueError, r"a has the shape \(3,\), but must be a matrix"),
        ({"b": [[1.0]]}, TypeError, "b is a list"),
        ({"trans_a": "T"}, TypeError, r"op\(a\) has 2 columns, but op\(b\) has 3 rows"),
        ({"trans_b": True}, ValueError, "trans_b is True, but must be 'N', 'T' or 'C'"),
        ({"b": np.ones((7, 3, 4))}, ValueError, r"batch shapes of a \(5,\) and b \(7,\)"),
        ({"c": np.ones((4, 2))}, ValueError, r"c has the shape \(4, 2\), but the product"),
        ({"c": np.ones((7, 2, 4))}, ValueError, r"the product \(5,\) and c \(7,\)"),
        ({"alpha": np.ones(5)}, ValueError, r"alpha has the shape \(5,\)"),
        ({"alpha": "2"}, TypeError, "alpha is a str"),
        ({"beta": 2}, ValueError, "beta is 2, but there is no c"),
        ({"alpha": 1j, "preferred_element_type": "float32"}, TypeError, "float32 cannot hold"),
        ({"a": np.ones((2, 3), bool), "b": np.ones((3, 4), bool)}, TypeError, "are bool"),
        ({"implementation": "blas"}, ValueError, "unknown implementation 'blas'"),
    ],
)
def test_bad_input(changes, error, message):
    with pytest.raises(error, match=f"gemm: .*{message}"):
        jax_gemm.gemm(**{"a": np.ones((5, 2, 3)), "b": np.ones((3, 4)), **changes})
