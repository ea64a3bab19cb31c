"""Every implementation is captured into a CUDA graph, and replayed."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    IN_A_GRAPH,
    INDEXING,
    KERNELS,
    assert_same,
    common_dtype,
    each_implementation,
    exact,
    integers,
    matmul_on,
    run_python,
    taking,
)

import jax_gemm
from jax_gemm.runtime.extension import native

pytestmark = pytest.mark.gpu


@pytest.mark.heavy
@each_implementation(KERNELS)
def test_a_new_process_captures_its_first_program(implementation):
    """XLA may run a graph's operations once by themselves, then captures, then only replays."""
    output = run_python(f"""
        import jax, numpy as np, jax_gemm
        from jax_gemm.runtime.extension import native

        jax.config.update("jax_enable_x64", True)

        def twice(a, b):
            for _ in range(2):
                a = jax_gemm.matmul(a, b, implementation={implementation!r})
            return a

        for batch in (1, 2):
            program = jax.jit(twice, compiler_options={IN_A_GRAPH!r})
            launches, captures = native.launch_count(), native.capture_count()
            b = np.full((batch, 32, 32), 0.5, {common_dtype(implementation)!r})
            for value in range(1, 7):
                assert (np.asarray(program(np.full_like(b, value), b)) == 256 * value).all()
            print(native.capture_count() - captures, native.launch_count() - launches)
    """)
    counts = [tuple(map(int, line.split())) for line in output.splitlines()]
    assert len(counts) == 2
    for captured, launched in counts:
        assert captured >= 2
        assert launched <= captured + 2 * {"split": 5, "residue": 7}.get(implementation, 1)


@each_implementation(KERNELS)
def test_a_graph_replays_on_new_values_and_buffers(implementation):
    product = jax.jit(matmul_on(implementation), compiler_options=IN_A_GRAPH)
    captures, kept, dtype = native.capture_count(), [], common_dtype(implementation)
    for seed in range(6):
        a, b = integers((3, 24, 32), dtype, seed), integers((3, 32, 16), dtype, seed)
        arrays = jnp.asarray(a), jnp.asarray(b)
        assert_same(product(*arrays), exact(a, b))
        if seed % 2:
            kept.append(arrays)  # so that the next operands get other addresses
    assert native.capture_count() > captures


@pytest.mark.heavy
@each_implementation(taking("float32", KERNELS))
def test_a_new_process_captures_two_accumulating_gemms(implementation):
    """This size is known to have broken cuBLAS in a capture."""
    output = run_python(f"""
        import jax, numpy as np, jax_gemm
        from jax_gemm.runtime.extension import native

        def twice(a, b, c):
            for _ in range(2):
                c = jax_gemm.gemm(a, b, c, alpha=1, beta=1, implementation={implementation!r})
            return c

        rng = np.random.default_rng(0)
        for batch in (1, 2):
            program = jax.jit(twice, compiler_options={IN_A_GRAPH!r})
            captures = native.capture_count()
            for _ in range(6):
                a, c = rng.integers(-3, 4, (2, batch, 256, 32)).astype("float32")
                b = rng.integers(-3, 4, (batch, 32, 32)).astype("float32")
                assert (np.asarray(program(a, b, c)) == 2 * a @ b + c).all()
            print(native.capture_count() - captures)
    """)
    assert [int(count) >= 2 for count in output.split()] == [True, True]


def replays_correctly(function, reference, make_operands):
    """Whether a graph was captured, and then at least once run with no call to our handlers."""
    program = jax.jit(function, compiler_options=IN_A_GRAPH)
    captures, replays = native.capture_count(), 0
    for seed in range(8):
        operands, launches = make_operands(seed), native.launch_count()
        assert_same(program(*operands), reference(*operands))
        replays += native.launch_count() == launches
    # Under memcheck every buffer may get a new address, and XLA then captures anew.
    return native.capture_count() > captures and (
        replays > 0 or "XLA_PYTHON_CLIENT_ALLOCATOR" in os.environ
    )


@each_implementation(KERNELS)
def test_a_graph_reads_alpha_and_beta_anew(implementation):
    def operands(seed):
        matrices = (
            integers((3, 32, 32), common_dtype(implementation), 3 * seed + at) for at in range(3)
        )
        return *matrices, np.float16(seed % 3), np.float16(1 - seed % 2)

    assert replays_correctly(
        lambda a, b, c, alpha, beta: jax_gemm.gemm(
            a, b, c, alpha=alpha, beta=beta, implementation=implementation
        ),
        lambda a, b, c, alpha, beta: alpha * exact(a, b) + beta * c,
        operands,
    )


@each_implementation(INDEXING[1:])
def test_a_graph_reads_indices_anew(implementation):
    a = integers((7, 16, 16), "float16")
    assert replays_correctly(
        lambda a, *indices: jax_gemm.gather_matmul(a, a, *indices, implementation=implementation),
        lambda a, lhs, rhs: exact(a[lhs], a[rhs]),
        lambda seed: (a, *np.random.default_rng(seed).integers(0, 7, (2, 20))),
    )


@each_implementation(taking("int8", KERNELS))
def test_a_graph_of_an_integer_product(implementation):
    assert replays_correctly(
        matmul_on(implementation), exact, lambda seed: integers((2, 32, 32), "int8", seed)
    )


def test_a_graph_of_to_complex():
    assert replays_correctly(
        jax_gemm.to_complex,
        lambda x, y: x + 1j * y,
        lambda seed: integers((2, 99), "float32", seed),
    )
