"""What `accelerate` recognises in plain JAX."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accelerate_support import assert_close_trees, check, details, native, normal, on_hopper
from jax import lax
from support import chosen, lowered_text, spec

import jax_gemm


def check_with_gradients(function, *operands, floats=(0,)):
    def gradient(function):
        return jax.grad(lambda *x: (jnp.abs(function(*x)) ** 2).sum(), floats)

    check(function, *operands, tolerance=1e-10)
    expected = jax.jit(gradient(function))(*operands)
    for program in (native(gradient(function)), gradient(native(function))):
        assert_close_trees(jax.jit(program)(*operands), expected, 1e-10)


@pytest.mark.parametrize(
    ("function", "dtype", "grams"),
    [
        (lambda a: a @ a.mT, "float64", [True]),
        (lambda a: jnp.einsum("bki,bkj->jib", a, a), "float64", [True]),
        (lambda a: jnp.einsum("abk,cdk->abcd", a, a), "float64", [True]),
        (lambda a: a.conj().mT @ a, "complex128", [True]),
        (lambda a: (lambda g: g @ g)(a @ a.conj().mT), "complex128", [True, True]),
        (lambda a: (lambda g: g @ g.mT)(a @ a.conj().mT), "complex128", [True, False]),
        (lambda a: a @ a.mT, "complex128", [False]),
        (lambda a: a @ a, "float64", [False]),
        (lambda a: a @ lax.stop_gradient(a).mT, "float64", [False]),
        (lambda a: jnp.einsum("ijk,jil->kl", a, a), "float64", [False]),
        (lambda a: a @ a.astype("float32").astype(a.dtype).mT, "float64", [False]),
    ],
)
def test_gram(function, dtype, grams):
    (a,) = normal(dtype, (3, 3, 3))
    check_with_gradients(function, a)
    assert ["as gram" in x for x in details(native(function), a)] == grams


def test_by_default_only_large_grams_are_taken(target):
    def squared(x):
        a = x @ x.T
        return a @ a

    function = jax_gemm.accelerate(squared)
    assert on_hopper(function, spec("bfloat16", 4096, 11008)).count("jax_gemm_hopper") == 2
    assert chosen(function, spec("float64", 1024, 1024)) == ["xla", "xla"]


INDEX = np.int32([0, 2, -1, -4, 7, 2])


@pytest.mark.parametrize(
    ("function", "is_indexed"),
    [
        (lambda x, w, i: x @ w[i], True),
        (lambda x, w, i: w[i].mT @ x.mT, True),
        (lambda x, w, i: x[0] @ w[i], True),
        (lambda x, w, i: w[i] @ w[i[::-1]].mT, True),
        (lambda x, w, i: jnp.einsum("ikn,jkm->mijn", w[i], w[i[:2]]), True),
        (lambda x, w, i: jnp.einsum("bk,bkn->nb", x[:, 0], w[i]), True),
        (lambda x, w, i: jnp.einsum("ak,bakn->abn", x[:3, 0], w[i.reshape(2, 3)]), True),
        (lambda x, w, i: jax.vmap(lambda row, j: row @ w[j])(x, i), True),
        (lambda x, w, i: x @ w.at[i.astype("uint8")].get(mode="clip"), True),
        (lambda x, w, i: x @ jnp.take(w, i, axis=0), True),
        (lambda x, w, i: x @ jnp.take(w, i.astype("uint8"), axis=0), True),
        (lambda x, w, i: x @ jnp.take(w, i, axis=0, mode="clip"), True),
        (lambda x, w, i: x @ jnp.take(w, i, axis=0, mode="wrap"), True),
        (lambda x, w, i: jnp.take(w, i, axis=0) @ jnp.take(w, i[::-1], axis=0).mT, True),
        (lambda x, w, i: jnp.einsum("ak,bakn->abn", x[:3, 0], w.take(i.reshape(2, 3), 0)), True),
        (lambda x, w, i: x @ w.at[i].get(mode="fill", fill_value=1), False),
        (lambda x, w, i: jnp.einsum("bmk,bkn->mn", x, w[i]), False),
        (lambda x, w, i: x @ w[i, :, :2], False),
    ],
)
def test_gather(function, is_indexed):
    x, w = normal("float64", (6, 2, 4), (3, 4, 5))
    check_with_gradients(function, x, w, INDEX, floats=(0, 1))
    assert ["gather_matmul" in x for x in details(native(function), x, w, INDEX)] == [is_indexed]


@pytest.mark.parametrize(
    ("dtype", "mode"),
    [
        *itertools.product(["int4", "uint4"], ["fill"]),  # JAX's own gradient cannot clip these
        *itertools.product(["int16", "uint32", "int64", "uint64"], ["fill", "clip"]),
    ],
)
def test_take_with_indices_of_any_type(dtype, mode):
    def function(x, w, i):
        return x @ jnp.take(w, i, axis=0, mode=mode)

    limits = jnp.iinfo(dtype)
    index = np.array([0, 2, 1, 3, limits.min // 2, limits.max // 2], jnp.dtype(dtype))
    check_with_gradients(function, *normal("float64", (6, 2, 4), (3, 4, 5)), index, floats=(1,))


@pytest.mark.parametrize("take", [lambda w, i: w[i], lambda w, i: jnp.take(w, i, axis=0)])
def test_a_table_of_symbolic_length_is_left_to_xla(target, take):
    function = jax.jit(jax_gemm.accelerate(lambda x, w, i: x @ take(w, i)))
    table = spec("float32", *jax.export.symbolic_shape("length, 16, 16"))
    operands = spec("float32", 2**16, 16, 16), table, spec("int32", 2**16)
    module = jax.export.export(function, platforms=["cuda"])(*operands).mlir_module()
    assert "stablehlo.dot_general" in module and "@jax_gemm" not in module


def test_a_complex_row_that_take_fills_is_nan_in_both_parts():
    x, w = normal("complex128", (6, 2, 4), (3, 4, 5))
    function = native(lambda x, w, i: x @ jnp.take(w, i, axis=0))
    result = jax.jit(function)(x, w, INDEX)
    for part in (result.real, result.imag):
        assert np.isnan(part).all((1, 2)).tolist() == [False, False, False, True, True, False]


def outer(x, y):
    return jnp.einsum("bki,bkj->bij", x, y)


@pytest.mark.parametrize(
    ("function", "is_summed"),
    [
        (lambda w, x, y, i: w.at[i].add(outer(x, y)), True),
        (lambda w, x, y, i: jnp.zeros_like(w).at[i].add(outer(y, x).mT), True),
        (lambda w, x, y, i: w.at[i].add(outer(x, y), mode="clip"), True),
        (lambda w, x, y, i: w.at[i.astype("uint8")].add(outer(x, y), mode="clip"), True),
        (lambda w, x, y, i: w.at[i.astype("int64") * 2**32].add(outer(x, y)), True),
        (lambda w, x, y, i: w[:1].at[i].add(outer(x, y)), True),
        (
            lambda w, x, y, i: w.at[i.reshape(2, 3)].add(
                jnp.einsum("cdki,cdkj->dcij", x.reshape(3, 2, 2, 4), y.reshape(3, 2, 2, 5))
            ),
            True,
        ),
        (lambda w, x, y, i: (h := jnp.zeros((6, 2, 4))).at[i].add(h @ (x.mT @ x)) + x, True),
        (lambda w, x, y, i: jnp.tile(w, (9, 1, 1)).at[i].add(outer(x, y)), False),
        (lambda w, x, y, i: w.at[i].max(outer(x, y)), False),
        (lambda w, x, y, i: w.at[i, :2].add(outer(x[..., :2], y)), False),
        (lambda w, x, y, i: (w.at[i].add(z := outer(x, y)), z), False),
    ],
)
def test_products_that_are_added_into_a_stack(function, is_summed):
    operands = *normal("float64", (3, 4, 5), (6, 2, 4), (6, 2, 5)), INDEX
    check(function, *operands, tolerance=1e-10)
    assert ("gather_matmul" in details(native(function), *operands)[-1]) == is_summed


@pytest.mark.parametrize("is_constant", [False, True])
def test_matrices_that_no_index_names_keep_the_sign_of_their_zeros(is_constant):
    def function(w, x, y, i):
        return 1 / (jnp.full_like(w, -0.0) if is_constant else w).at[i].add(outer(x, y))

    check(function, np.full((3, 4, 5), -0.0), *normal("float64", (6, 2, 4), (6, 2, 5)), INDEX % 2)


def test_the_gradient_of_a_table_gathers_no_matrices(target):
    def loss(table, x, i):
        return (jnp.einsum("bij,bj->bi", jnp.take(table, i, axis=0), x) ** 2).sum()

    gradient = jax.grad(loss, (0, 1))
    operands = spec("float32", 1000, 64, 64), spec("float32", 2**18, 64), spec("int32", 2**18)
    gathered = f"tensor<{2**18}x64x64xf32>"
    assert gathered in lowered_text(gradient, *operands)
    assert gathered not in lowered_text(jax_gemm.accelerate(gradient), *operands)
    table, x = normal("float64", (3, 4, 5), (6, 5))
    check(gradient, table, x, INDEX % 3, tolerance=1e-10)


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x, y: [jnp.exp(x @ y.T / width) for width in (1, 2, 4)], 1),
        (lambda x, y: (jnp.tanh(2 * x) @ y[::-1].T, jnp.tanh(2 * x) @ y[::-1].T), 1),
        (lambda x, y: (x @ y.T) @ x + (x @ y.T) @ x, 2),
        (lambda x, y: ((2 * x) @ y.T, (3 * x) @ y.T), 2),
        (lambda x, y: (1 / ((0.0 * x + 0.0) @ y.T), 1 / ((0.0 * x + -0.0) @ y.T)), 2),
        (lambda x, y: (x @ y.T, jnp.matmul(x, y.T, precision="highest")), 2),
        (lambda x, y: (x @ y.T, lax.optimization_barrier(x) @ y.T), 2),
    ],
)
def test_equal_products_run_once(function, count):
    operands = normal("float64", (4, 5), (4, 5))
    check(function, *operands, tolerance=1e-10)
    assert len(details(native(function), *operands)) == count


def test_a_recognised_gather_is_gone_and_another_is_untouched(target):
    def function(x, w, i):
        return x @ w[i]

    def operands(side, pairs):
        return (
            spec("float32", pairs, side, side),
            spec("float32", 64, side, side),
            spec("int32", pairs),
        )

    ours = on_hopper(jax_gemm.accelerate(function), *operands(16, 2**16))
    assert "jax_gemm_tiny" in ours and "gather" not in ours
    main = on_hopper(function, *operands(2, 8))
    assert on_hopper(jax_gemm.accelerate(function), *operands(2, 8))[: len(main)] == main


def test_ragged_dot(target):
    x, w = normal("float64", (9, 4), (3, 4, 5))
    check_with_gradients(lax.ragged_dot, x, w, np.int32([2, 0, 5]), floats=(0, 1))
    operands = spec("bfloat16", 4096, 256), spec("bfloat16", 8, 256, 256), spec("int32", 8)
    step = jax.value_and_grad(lambda *x: lax.ragged_dot(*x).astype("float32").sum(), (0, 1))
    assert chosen(jax_gemm.accelerate(step), *operands) == ["hopper"] * 3


def test_ragged_dot_on_the_cpu_is_listed_and_left():
    operands = spec("float32", 9, 4), spec("float32", 3, 4, 5), spec("int32", 3)
    assert chosen(jax_gemm.accelerate(lax.ragged_dot), *operands) == ["xla"]


def test_transposes_conjugates_and_casts_fold_in(target):
    def function(a, b):
        return (a.T.astype(b.dtype) @ b.conj().T).T

    operands = spec("float32", 2048, 2048), spec("complex64", 2048, 2048)
    (product,) = jax_gemm.explain(jax_gemm.accelerate(function))(*operands).products
    assert product.implementation == "split" and "copies" not in product.details
    text = jax.jit(native(function, "skinny")).trace(
        spec("float32", 4, 4), spec("complex64", 999, 4)
    )
    assert "@jax_gemm_skinny(%arg0, %arg1)" in text.lower(lowering_platforms=("cuda",)).as_text()
    check(function, *normal("float32", (3, 4)), *normal("complex64", (5, 3)))


def test_a_name_that_takes_no_indices_keeps_the_product_under_a_transformation(target):
    function = native(lambda x, w, i: (x @ w[i]).sum(), "split")
    operands = spec("float32", 6, 8, 8), spec("float32", 3, 8, 8), spec("int32", 6)
    assert chosen(jax.value_and_grad(function), *operands) == ["split", "split"]


def test_xla_keeps_its_own_ragged_product_under_grad(target):
    def total(x, w):
        return lax.ragged_dot(x, w, jnp.int32([1, 3])).sum()

    operands = spec("float32", 4, 2), spec("float32", 2, 2, 2)
    gradients = (jax.grad(f, (0, 1)) for f in (native(total, "xla"), total))
    ours, plain = (on_hopper(f, *operands) for f in gradients)
    assert ours == plain
