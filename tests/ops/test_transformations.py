"""The primitive under JAX's transformations, against the same program with `jnp.matmul`."""

import functools
import itertools

import jax
import jax.numpy as jnp
import pytest
from support import (
    assert_same_trees,
    each_implementation,
    integers,
    matmul_on,
    on_cpu,
    usual_dtype,
)

import jax_gemm


def loss(matmul):
    return lambda a, b: jnp.sum(jnp.real(matmul(a, b) * jnp.arange(b.shape[-1], dtype=b.dtype)))


def squared(matmul):
    return lambda a, b: jnp.sum(matmul(a, b) ** 2)


def scanned(matmul):
    def run(a, b):
        return jax.lax.scan(
            lambda total, x: (total + matmul(x, b[0]).sum(), matmul(x, b[1])), a[0, 0, 0], a
        )

    return run


PROGRAMS = {
    "plain": lambda matmul: matmul,
    "grad": lambda matmul: jax.grad(loss(matmul), (0, 1)),
    "grad-shared": lambda matmul: jax.grad(lambda a, b: loss(matmul)(a[0], b), (0, 1)),
    "grad-of-vmap": lambda matmul: jax.grad(loss(jax.vmap(matmul)), (0, 1)),
    "vmap-of-grad": lambda matmul: jax.vmap(jax.grad(loss(matmul), (0, 1))),
    "jvp": lambda matmul: lambda a, b: jax.jvp(matmul, (a, b), (a + 1, b - 1)),
    "jacfwd": lambda matmul: jax.jacfwd(matmul, (0, 1)),
    "jacrev": lambda matmul: jax.jacrev(matmul, (0, 1)),
    "hessian": lambda matmul: jax.hessian(squared(matmul), (0, 1)),
    "scan": scanned,
    "grad-of-scan": lambda matmul: jax.grad(lambda a, b: scanned(matmul)(a, b)[0], (0, 1)),
    "remat": lambda matmul: jax.grad(jax.checkpoint(squared(matmul)), (0, 1)),
    "cond": lambda matmul: jax.vmap(
        lambda a, b: jax.lax.cond(a[0, 0] > 0, matmul, lambda a, b: -matmul(a, b), a, b)
    ),
    "linear-transpose": lambda matmul: (
        lambda a, b: jax.linear_transpose(lambda a: matmul(a, b), a)(matmul(a, b))
    ),
}


def compare(implementation, program, *shapes, dtype=None):
    # float16 holds these programs' sums exactly, which bfloat16 does not.
    dtype = dtype or usual_dtype(implementation).removeprefix("b")
    operands = [integers(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    actual = jax.jit(program(matmul_on(implementation)))(*operands)
    assert_same_trees(actual, on_cpu(program(jnp.matmul), *operands))


@each_implementation()
@pytest.mark.parametrize("name", PROGRAMS)
def test_program(implementation, name):
    compare(implementation, PROGRAMS[name], (2, 3, 4), (2, 4, 2))


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("implementation", ["host", None])
def test_program_eagerly(implementation, name):
    a, b = jnp.asarray(integers((2, 3, 4), "float32")), jnp.asarray(integers((2, 4, 2), "float32"))
    program = PROGRAMS[name]
    assert_same_trees(program(matmul_on(implementation))(a, b), program(jnp.matmul)(a, b))


@each_implementation(("host", "tiny"))
def test_complex_gradient(implementation):
    compare(implementation, PROGRAMS["grad"], (5, 3, 3), (5, 3, 3), dtype="complex64")


@each_implementation()
@pytest.mark.parametrize("a_axis", [None, 0, 1, 2])
def test_vmap_on_any_axis(implementation, a_axis):
    def batched(shape, axis):
        return shape if axis is None else (*shape[:axis], 5, *shape[axis:])

    for b_axis, out_axis in zip([None, 0, 1, 2], itertools.cycle([0, 2, 1])):
        if (a_axis, b_axis) != (None, None):
            program = functools.partial(jax.vmap, in_axes=(a_axis, b_axis), out_axes=out_axis)
            compare(implementation, program, batched((3, 8), a_axis), batched((8, 4), b_axis))


@each_implementation()
def test_nested_vmaps(implementation):
    def program(matmul):
        return jax.vmap(jax.vmap(jax.vmap(matmul, (0, None)), (None, 1)), (1, 0))

    compare(implementation, program, (4, 2, 3, 8), (2, 8, 5, 6))


def test_vmap_of_a_product_whose_result_is_transposed():
    def program(einsum):
        return jax.vmap(lambda g, x: einsum("ij,ajb->bia", g, x), (1, 2), 1)

    operands = integers((2, 6, 3), "float32"), integers((4, 3, 6, 5), "float32")
    ours = functools.partial(jax_gemm.einsum, implementation="host")
    assert_same_trees(program(ours)(*operands), program(jnp.einsum)(*operands))


def test_vmap_over_neither_operand():
    def program(matmul):
        return lambda a, b: jax.vmap(lambda x: x * matmul(a, b))(jnp.arange(3.0, dtype=a.dtype))

    compare("host", program, (3, 4), (4, 2))


@each_implementation(("host", "hopper"))
def test_gradient_through_a_wider_result(implementation):
    def program(matmul):
        wide = functools.partial(matmul, preferred_element_type="float32")
        return jax.grad(lambda a, b: wide(a, b).sum(), (0, 1))

    compare(implementation, program, (8, 16), (16, 8), dtype="bfloat16")


@pytest.mark.parametrize("mode", [jax.disable_jit, jax.debug_nans, jax.debug_infs])
def test_debugging_modes(mode):
    with mode(True):
        assert matmul_on("host")(jnp.ones(3), jnp.ones(3)) == 3


def test_debug_nans_reports_a_nan_that_the_product_makes():
    a, b = jnp.array([jnp.inf]), jnp.zeros(1)
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="nan"):
        matmul_on("host")(a, b)
