"""Products are right on whatever buffers XLA gives them, and handlers refuse what is not safe."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from neighbours import CASES, FLAT, SQUARE, at
from support import (
    MARKS,
    assert_same,
    assert_same_trees,
    dense_problem,
    each_implementation,
    gemm_on,
    integers,
    on_cpu,
    sparse,
    spec,
    usual_dtype,
)

import jax_gemm
from jax_gemm.families import FAMILIES
from jax_gemm.lowering.arithmetic import sum_type
from jax_gemm.model.device import CPU
from jax_gemm.model.problem import Scaling
from jax_gemm.runtime import discovery
from jax_gemm.runtime.custom_call import make_call


@pytest.mark.parametrize(
    ("implementation", "name"),
    [
        pytest.param(implementation, name, marks=marks)
        for implementation, marks in MARKS.items()
        for name in CASES
        if (implementation, name) != ("tiny", "result inside a whole operand")  # its K is too long
    ],
)
def test_among_slices(implementation, name):
    function, shapes = CASES[name]
    operands = [sparse(x, usual_dtype(implementation), seed) for seed, x in enumerate(shapes)]
    expected = on_cpu(functools.partial(function, lambda a, b, c=0: a @ b + c), *operands)
    ours = functools.partial(function, gemm_on(implementation))
    actual = jax.jit(ours, donate_argnums=range(len(shapes)))(*map(jnp.array, operands))
    assert_same_trees(jax.device_get(actual), expected)


@pytest.mark.gpu
def test_to_complex_of_slices():
    flat = integers(FLAT, "float32")
    pairs = jax.jit(lambda flat: jax_gemm.to_complex(at(flat, 1), at(flat, 3)))(flat)
    assert_same(np.asarray(pairs), at(flat, 1) + 1j * at(flat, 3))


@pytest.mark.gpu
def test_an_export_is_right_among_its_callers_slices():
    square = spec("float32", *SQUARE)
    exporter = jax.export.export(jax.jit(gemm_on("simt")), disabled_checks=jax_gemm.export_checks())
    product = exporter(square, square).call

    def update(flat):
        return flat.at[1 : 1 + 64 * 64].set(product(at(flat, 0), at(flat, 1)).ravel())

    flat = integers(FLAT, "float32")
    expected = flat.copy()
    expected[1 : 1 + 64 * 64] = (at(flat, 0) @ at(flat, 1)).ravel()
    assert_same(np.asarray(jax.jit(update, donate_argnums=0)(jnp.array(flat))), expected)


def call_with_aliases(implementation, aliases):
    """2 * a @ b + 3 * c."""
    dtype = usual_dtype(implementation)
    problem = dense_problem(dtype, 32, 32, 32, transposed="b")
    problem = dataclasses.replace(problem, scaling=Scaling(True, False, in_place=True))
    device = CPU if implementation == "host" else discovery.find_gpu()
    plan = FAMILIES[implementation].best_plan(problem, device)
    assert not plan.repacks

    def run(*operands):
        return make_call(implementation, plan.call, operands, [spec(dtype, 32, 32)], aliases)[0]

    a, b, c = (integers((32, 32), dtype, seed).clip(-1, 1).astype(dtype) for seed in range(3))
    actual = np.asarray(jax.jit(run)(a, b, *np.array([2, 3], sum_type(dtype)), c))
    return actual, (2 * (a @ b.T) + 3 * c).astype(dtype)


@each_implementation()
@pytest.mark.parametrize("aliases", [{}, {4: 0}], ids=["apart", "in place"])
def test_the_addend_may_or_may_not_be_the_result(implementation, aliases):
    assert_same(*call_with_aliases(implementation, aliases))


@each_implementation()
@pytest.mark.parametrize("operand", [0, 1])
def test_a_result_over_a_factor_is_refused(implementation, operand):
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"result 0 overlaps operand {operand}"):
        call_with_aliases(implementation, {operand: 0})


@each_implementation()
def test_the_program_s_own_barrier_stays(implementation):
    def squared(x):
        y = jax.lax.optimization_barrier(x)
        return jax_gemm.matmul(y, y, implementation=implementation)

    x = integers((16, 16), usual_dtype(implementation))
    assert "optimization_barrier" in jax.jit(squared).lower(x).as_text()
    assert_same(jax.jit(squared)(x), on_cpu(jnp.matmul, x, x))
