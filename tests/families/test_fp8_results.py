"""Epilogues that round a result to fp8."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accelerate_support import details, native
from narrow_support import every_code, exact_quantized, run_on_codes, unrounded
from support import (
    assert_same,
    assert_same_trees,
    each_implementation,
    integers,
    on_cpu,
    spec,
    widened,
)

import jax_gemm

each_loop = each_implementation(("mma", "hopper"))
each_type = pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])


def check_in_one_kernel(implementation, function, *operands):
    ours = native(function, implementation)
    (product,) = jax_gemm.explain(ours)(*operands).products
    assert product._question.region.problem.stores_fp8
    assert_same_trees(jax.jit(ours)(*operands), on_cpu(function, *operands))


@each_loop
@each_type
def test_each_code_each_tie_and_their_neighbours_round_as_in_xla(implementation, dtype):
    codes = np.unique(widened(every_code(dtype)))
    finite = codes[np.isfinite(codes)]
    finite = np.r_[2 * finite[0] - finite[1], finite, 2 * finite[-1] - finite[-2]]
    exact = np.r_[finite, (finite[1:] + finite[:-1]) / 2].astype("float32")
    special = [np.inf, -np.inf, np.nan, 1e30, -3e38, 1e-30, -1e-30]
    near = np.r_[exact, np.nextafter(exact, np.inf), np.nextafter(exact, -np.inf), special]
    factors = np.resize(near.astype("float32"), (16, 128))

    def scaled(x, w, factors):
        return (jnp.matmul(x, w, preferred_element_type="float32") * factors).astype(dtype)

    x, w = np.ones((16, 128), jnp.bfloat16), np.eye(128, dtype=jnp.bfloat16)
    check_in_one_kernel(implementation, scaled, x, w, factors)


@each_loop
@each_type
@pytest.mark.parametrize("n", [272, 264, 131])
def test_rows_of_any_alignment(implementation, dtype, n):
    def layer(x, w, bias):
        return jnp.clip(jnp.maximum(x @ w + bias, 0) * 8, -448, 448).astype(dtype)

    shapes = (150, 24), (24, n), (n,)
    check_in_one_kernel(implementation, layer, *(integers(x, "bfloat16") for x in shapes))


@each_loop
def test_beside_a_wide_result(implementation):
    def both(x, w):
        return (y := jnp.maximum(x @ w, 0)), y.astype("float8_e4m3fn")

    check_in_one_kernel(
        implementation, both, integers((70, 24), "bfloat16"), integers((24, 144), "bfloat16")
    )


@each_loop
def test_of_ragged_groups(implementation):
    def experts(x, w, sizes):
        return (jax.lax.ragged_dot(x, w, sizes) + 1).astype("float8_e5m2")

    x, w = integers((200, 24), "bfloat16"), integers((3, 24, 144), "bfloat16")
    check_in_one_kernel(implementation, experts, x, w, np.array([37, 0, 150], "int32"))


@pytest.mark.gpu
@pytest.mark.hopper
def test_from_codes_to_codes():
    a, b = (exact_quantized((128, 256), "int8", (1, 128), "float32", seed=x) for x in (0, 1))

    def layer(a, b):
        return (jax_gemm.einsum("mk,nk->mn", a, b) / 4096).astype("float8_e4m3fn")

    expected = (unrounded(a) @ unrounded(b).T / 4096).astype(jnp.float8_e4m3fn)
    assert_same(run_on_codes(native(layer, "hopper"), a, b, count=2), expected)


@pytest.mark.parametrize(("implementation", "steps"), [("split", "tanh"), ("mma", "tanh, convert")])
def test_a_kernel_that_stores_no_fp8_still_takes_the_steps_before(target, implementation, steps):
    ours = native(lambda x: jnp.tanh(x @ x).astype("float8_e5m2"), implementation)
    (fused,) = details(ours, spec("float32", 512, 512))
    assert fused.startswith(f"fused with {steps};")


def test_on_the_host():
    def layer(x):
        return jnp.maximum(x @ x, 0).astype("float8_e4m3fn")

    x = integers((8, 8), "float32")
    assert_same(jax.jit(native(layer))(x), layer(x))
