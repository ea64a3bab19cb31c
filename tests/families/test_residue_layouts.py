"""`residue` in each layout, tiling and division of its work, on whole numbers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    HUGE_AXES,
    TRANSPOSES,
    assert_same,
    check_gemm,
    check_matmul,
    integers,
    matmul_on,
    run_poisoned,
    run_python,
)

import jax_gemm
from jax_gemm.families.residue import panels
from jax_gemm.routing import choice
from jax_gemm.routing.request import Pinned

pytestmark = pytest.mark.gpu
INTEGERS = ("int16", "uint16", "int32", "uint32", "int64", "uint64")
ON_SLOW_MEMORY = Pinned("residue", planned_for="sm_89")
each_kind = pytest.mark.parametrize("dtype", ["float64", "complex128", "int32"])
on_each_loop = pytest.mark.parametrize(
    "residue",
    [Pinned("residue", multiprocessors=2, planned_for=x) for x in (None, "sm_86")],
    ids=["own", "mma"],
)


def any_bits(shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(-(2**63), 2**63, shape).astype(dtype)


def partly_refused(a, b):
    """Whole numbers, with a row that the guard must refuse."""
    if a.dtype.kind in "fc":
        a[..., 17, -1], b[..., -1, :] = 2.0**600, 0
    return a, b


def summary(function, *operands):
    return jax_gemm.explain(function)(*operands).products[0].details


@on_each_loop
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_around(residue, dtype):
    a, b = any_bits((2, 137, 301), dtype), any_bits((301, 270), dtype, 1)
    assert_same(run_poisoned(matmul_on(residue), a, b), a @ b)


@pytest.mark.parametrize("dtype", ["uint16", "int32", "int64"])
def test_long_sums_of_the_largest_bytes(dtype):
    """On one multiprocessor, only the limit of 32 bits cuts a sum."""
    a = np.full((8, 70_001), -1).astype(dtype)
    matmul = matmul_on(Pinned("residue", multiprocessors=1))
    assert_same(run_poisoned(matmul, a, a.T.copy()), a @ a.T)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_long_sums_of_the_largest_residues(dtype):
    """Each row is constant, so that some residues are all near their modulus."""
    a = np.arange(1, 49)[:, None] * np.ones(200_001, dtype)
    matmul = matmul_on(Pinned("residue", multiprocessors=1))
    assert_same(run_poisoned(matmul, a, -a.T.copy()), -a @ a.T)


@on_each_loop
@pytest.mark.parametrize("transposed", ["", "ab"])
@pytest.mark.parametrize("kinds", ["ff", "fc", "cf", "cc"])
def test_both_routes_in_batches_conjugated_and_accumulating(residue, kinds, transposed):
    m, n, k = (331, 197, 75) if transposed else (328, 200, 72)
    a_dtype, b_dtype = ({"f": "float64", "c": "complex128"}[x] for x in kinds)
    a, b = partly_refused(integers((3, m, k), a_dtype, 0), integers((2, 1, k, n), b_dtype, 1))
    c = integers((2, 3, m, n), np.result_type(a, b), 2)
    stored = [x.conj().mT.copy() if transposed else x for x in (a, b)]
    operations = dict.fromkeys(("trans_a", "trans_b"), "C" if transposed else "N")

    def both(a, b, c):
        plain = matmul_on(residue)(*(x.conj().mT if transposed else x for x in (a, b)))
        return plain, jax_gemm.gemm(a, b, c, alpha=2, beta=3, implementation=residue, **operations)

    plain, accumulated = jax.jit(both, donate_argnums=2)(*stored, jnp.array(c))
    assert_same(plain, a @ b)
    assert_same(accumulated, 2 * (a @ b) + 3 * c)


@on_each_loop
@each_kind
@pytest.mark.parametrize("outlier", [None, 2.0**450])
def test_a_gram_product(residue, dtype, outlier):
    a = integers((2, 531, 72), dtype)
    if outlier and dtype != "int32":
        a[:, 17], a[..., 0] = 0, 0
        a[:, 17, 0] = outlier
    gram = functools.partial(jax_gemm.gram, implementation=residue)
    assert_same(run_poisoned(gram, a), a @ a.conj().mT)


@pytest.mark.parametrize("planned_for", [None, "sm_80"])
@pytest.mark.parametrize("rank", range(0, 24, 2))
def test_the_tilings(planned_for, rank):
    dtype = ("float64", "int32")[rank // 2 % 2]
    a, b = partly_refused(integers((600, 300), dtype), integers((300, 584), dtype, 1))
    tiled = Pinned("residue", lambda legal: legal[3 * rank % len(legal)], 6, planned_for)
    assert_same(run_poisoned(matmul_on(tiled), a, b), a @ b)


@each_kind
@pytest.mark.parametrize("transposed", TRANSPOSES)
def test_a_small_result_shares_its_sums(dtype, transposed):
    check_matmul("residue", (2, 12, 9001), (9001, 20), dtype, transposed)


@each_kind
def test_shared_sums_are_refused_scaled_and_mirrored(dtype):
    a, b = partly_refused(integers((70, 9001), dtype), integers((9001, 66), dtype, 1))
    assert "each sum in" in summary(matmul_on("residue"), a, b)
    assert_same(run_poisoned(matmul_on("residue"), a, b), a @ b)
    check_gemm("residue", a.shape, b.shape, dtype)
    gram = functools.partial(jax_gemm.gram, implementation="residue")
    assert_same(run_poisoned(gram, b.T), b.T @ b.conj())


@pytest.mark.parametrize("transposed", TRANSPOSES)
@pytest.mark.parametrize("kinds", ["ff", "fc", "cc"])
def test_the_longest_chunks_that_are_read_once(kinds, transposed):
    """Rows of unlike sizes, and a scale that changes from one chunk to the next."""
    a_dtype, b_dtype = ({"f": "float64", "c": "complex128"}[x] for x in kinds)
    sizes = 2.0 ** (np.arange(21)[:, None] + np.arange(32_700) // 4096)
    a, b = integers((21, 32_700), a_dtype) * sizes, integers((32_700, 18), b_dtype, 1)
    on_few = ON_SLOW_MEMORY._replace(multiprocessors=2)

    def product(a, b):
        a, b = (x.T if name in transposed else x for name, x in zip("ab", (a, b), strict=True))
        return matmul_on(on_few)(a.conj(), b)

    stored = [x.T.copy() if name in transposed else x for name, x in zip("ab", (a, b), strict=True)]
    assert "read once" in summary(product, *stored)
    assert_same(run_poisoned(product, *stored), a.conj() @ b)


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(panels, "allowed_scratch_bytes", lambda touched: 0.9 * touched)
    yield
    panels.panels_of.cache_clear()
    choice._plan.cache_clear()


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_chunks_that_are_read_once_in_panels(little_memory, dtype):
    a, b = partly_refused(integers((19, 30_001), dtype), integers((30_001, 9), dtype, 1))
    assert "read once, " in summary(matmul_on(ON_SLOW_MEMORY), a, b)
    assert_same(run_poisoned(matmul_on(ON_SLOW_MEMORY), a, b), a @ b)
    gram = functools.partial(jax_gemm.gram, implementation=ON_SLOW_MEMORY)
    assert_same(run_poisoned(gram, b.T), b.T @ b.conj())


@each_kind
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((1001, 43), (43, 47)),
        ((47, 43), (43, 1001)),
        ((7, 33, 43), (7, 43, 47)),
        ((5, 19, 3001), (5, 3001, 9)),
    ],
    ids=["rows", "columns", "batch", "chunks"],
)
def test_panels_take_the_scratch_in_turn(little_memory, dtype, a_shape, b_shape):
    a, b = partly_refused(integers(a_shape, dtype), integers(b_shape, dtype, 1))
    assert "panels" in summary(matmul_on("residue"), a, b)
    assert_same(run_poisoned(matmul_on("residue"), a, b), a @ b)
    check_gemm("residue", a_shape, b_shape, dtype)


def test_a_gram_product_of_integers_in_panels(little_memory):
    a, gram = (
        any_bits((601, 43), "int32"),
        functools.partial(jax_gemm.gram, implementation="residue"),
    )
    assert "panels" in summary(gram, a)
    assert_same(run_poisoned(gram, a), a @ a.T)


def test_an_epilogue_on_both_routes():
    dtype = "float64"
    a, b = partly_refused(integers((400, 72), dtype), integers((72, 200), dtype, 1))
    bias, residual = integers((200,), dtype, 2), integers((400, 200), dtype, 3)

    def layer(a, b, bias, residual):
        return jnp.maximum(a @ b + bias, 0) + residual

    fused = jax_gemm.accelerate(layer, implementation=Pinned("residue", multiprocessors=2))
    assert "max" in summary(fused, a, b, bias, residual)
    assert_same(run_poisoned(fused, a, b, bias, residual), np.maximum(a @ b + bias, 0) + residual)


@HUGE_AXES
@pytest.mark.heavy
def test_arrays_past_32_bit_indices():
    """In a process that gives its memory back. The rows repeat with a prime period."""
    code = """
        import jax, jax.numpy as jnp, jax_gemm

        for m, n, k in ((46341, 46341, 64), (2**26 + 32, 8, 32)):
            rows = lambda: (jnp.arange(m) % 251).astype("int16")[:, None]
            a, b = jax.jit(lambda: jnp.tile(rows(), k))(), jnp.ones((k, n), "int16")
            c = jax_gemm.matmul(a, b, implementation="residue")
            print(jax.jit(lambda c: (c == k * rows()).all())(c))
            del a, c
    """
    assert run_python(code, XLA_PYTHON_CLIENT_ALLOCATOR="cuda_async") == "True\nTrue\n"
