"""What every implementation must get right, against `jnp.matmul` and float64."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from support import (
    EXACT,
    HUGE_ARRAYS,
    HUGE_AXES,
    KERNELS,
    ROOT,
    TRANSPOSES,
    assert_same,
    check_einsum,
    check_matmul,
    common_dtype,
    contractions,
    dtypes_of,
    each_implementation,
    each_implementation_and_dtype,
    exact,
    gaussian,
    integers,
    matmul_on,
    other_than,
    run_poisoned,
    run_python,
    taking,
    usual_dtype,
    widened,
)

import jax_gemm
from jax_gemm.model.elements import FLOATS, HALF_FLOATS

LONG_SUMS = other_than("tiny")
WIDE_SUMS = taking("bfloat16")  # which leaves out `half`, that sums in float16 by design


@each_implementation_and_dtype()
def test_every_dtype(implementation, dtype):
    check_matmul(implementation, (37, 9, 24), (37, 24, 16), dtype)


@each_implementation_and_dtype(HALF_FLOATS)
@pytest.mark.parametrize("n", [24, 21])
def test_float32_from_16_bit_operands(implementation, dtype, n):
    check_matmul(implementation, (5, 19, 32), (5, 32, n), dtype, out_dtype="float32")


@each_implementation()
@pytest.mark.parametrize("round_", range(6))
def test_random_contractions(implementation, round_):
    tiny = implementation == "tiny"
    sides = st.integers(1, 80 if implementation in ("tiny", "skinny") else 300)
    depths = st.integers(1, 21 if tiny else 200)
    shapes = contractions(sides | sides.map(lambda size: -(-size // 8) * 8), depths, 2**17)

    @seed(round_)
    @settings(max_examples=4 if implementation in ("cutlass", "split", "residue") else 12)  # slow
    @given(shapes, st.sampled_from(dtypes_of(implementation)))
    def check(contraction, dtype):
        check_einsum(implementation, *contraction, dtype)

    check()


@each_implementation()
@pytest.mark.parametrize("transposed", TRANSPOSES)
def test_axes_of_size_one(implementation, transposed):
    for m, n, k in itertools.product((1, 5), repeat=3):
        check_matmul(implementation, (m, k), (k, n), usual_dtype(implementation), transposed)


@each_implementation()
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((7,), (7,)),
        ((7,), (3, 7, 2)),
        ((3, 2, 7), (7,)),
        ((1, 8, 16), (32, 16, 8)),
        ((32, 8, 16), (1, 16, 8)),
        ((4, 1, 3, 8), (5, 8, 8)),
        ((2, 1, 3, 1, 4, 8), (1, 3, 1, 2, 8, 8)),
        ((1001, 3, 3), (1001, 3, 3)),
        ((2, 0), (0, 3)),
        ((0, 2, 3), (0, 3, 4)),
        ((0, 3), (3, 4)),
    ],
    ids=str,
)
def test_vectors_broadcasts_and_empty_operands(implementation, a_shape, b_shape):
    check_matmul(implementation, a_shape, b_shape, usual_dtype(implementation))


@each_implementation()
def test_gradient_of_a_product_with_no_rows(implementation):
    dtype = usual_dtype(implementation)
    a, b = integers((0, 3), dtype), integers((3, 4), dtype)
    gradient = jax.grad(lambda b: matmul_on(implementation)(a, b).sum())(b)
    assert_same(gradient, np.zeros_like(b))


@each_implementation_and_dtype(("complex64", "complex128"), ("split", "residue"))
@pytest.mark.parametrize(
    "subscripts", ["mxk,kxn->mxn", "wxzmk,wykn->xwyzmn", "xmk,xkn->mn", "mkx,knx->mnx", "mk,kn->nm"]
)
def test_batch_layouts_of_operands_that_are_cut(implementation, dtype, subscripts):
    sizes = {"w": 2, "x": 3, "y": 4, "z": 5, "m": 72, "n": 136, "k": 80}
    check_einsum(implementation, subscripts, sizes, dtype)


@each_implementation(LONG_SUMS)
def test_odd_row_pitch(implementation):
    check_matmul(implementation, (128, 128), (128, 1733), usual_dtype(implementation))


@pytest.mark.heavy
@each_implementation()
@pytest.mark.parametrize("batch", [65535, 65536, 65537, 2**17])
def test_batches_past_a_grid_dimension(implementation, batch):
    check_matmul(implementation, (batch, 2, 3), (batch, 3, 2), usual_dtype(implementation))


@each_implementation_and_dtype(FLOATS)
@pytest.mark.parametrize(
    ("positive", "precision"), [(False, "highest"), (True, "highest"), (False, None)]
)
def test_accuracy_element_by_element(implementation, dtype, positive, precision):
    batch, side, k = (200, 31, 64) if implementation == "tiny" else (1, 72, 2000)
    a = gaussian((batch, side, k), dtype, 0, positive)
    b = gaussian((batch, k, side), dtype, 1, positive)
    actual = widened(run_poisoned(matmul_on(implementation, precision=precision), a, b))
    true = widened(a) @ widened(b)
    rounding = float(jnp.finfo(dtype).eps) / 2
    relative = k * (rounding if implementation == "half" else min(rounding, 2.0**-24))
    if implementation in ("cublas", "cutlass", "split") and dtype in ("float32", "complex64"):
        relative += 0 if precision else 2.0**-9  # TF32's digits, as in XLA
    in_sum = relative * (abs(widened(a)) @ abs(widened(b)))
    assert (abs(actual - true) <= in_sum + rounding * abs(true)).all()


def row_times_ones(implementation, row, dtype, **options):
    row = np.asarray(row).astype(jnp.dtype(dtype))
    a, ones = np.tile(row, (16, 1)), np.ones((len(row), 16), row.dtype)
    (value,) = np.unique(widened(run_poisoned(matmul_on(implementation, **options), a, ones)))
    return value


@each_implementation(WIDE_SUMS)
def test_partial_sums_are_not_rounded_to_bfloat16(implementation):
    k = 64 if implementation == "tiny" else 8192
    assert row_times_ones(implementation, [256, 1, *[0] * (k - 3), -256], "bfloat16") == 1


@each_implementation(WIDE_SUMS)
def test_partial_sums_do_not_overflow_float16(implementation):
    count, value = (16, 2**15) if implementation == "tiny" else (4096, 32)
    assert row_times_ones(implementation, [value] * count + [-value] * count, "float16") == 0


@each_implementation_and_dtype(("float32", "complex64"))
@pytest.mark.parametrize("k", [1, 32])
def test_no_hidden_tf32(implementation, dtype, k):
    row = [1024.5, *[0] * (k - 1)]
    assert row_times_ones(implementation, row, dtype, precision="highest") == 1024.5


@each_implementation_and_dtype(FLOATS[:4])
@pytest.mark.parametrize("side", [5, 27])
def test_special_values_stay_where_ieee_puts_them(implementation, dtype, side):
    largest = float(jnp.finfo(dtype).max)
    a, b = np.zeros((2, 3, side, side))
    a[1, :3, 0] = np.inf, largest, np.nan
    b[:, 0, 0] = 1
    expected = np.zeros_like(a)
    expected[1, [0, 2]] = np.nan
    expected[1, :2, 0] = np.inf, largest
    a, b, expected = (x.astype(jnp.dtype(dtype)) for x in (a, b, expected))
    assert_same(run_poisoned(matmul_on(implementation, precision="highest"), a, b), expected)


@each_implementation(taking("int8"))
def test_bytes_wrap_around(implementation):
    ones = [25] * 8 if implementation == "tiny" else [1] * 200
    assert row_times_ones(implementation, ones, "int8") == -56
    assert row_times_ones(implementation, ones, "int8", preferred_element_type="int32") == 200


@each_implementation(taking("int8", LONG_SUMS))
def test_an_int32_sum_of_bytes_is_exact_where_float32_is_not(implementation):
    a = np.full((16, 1041), 127, "int8")
    product = matmul_on(implementation, preferred_element_type="int32")
    assert (run_poisoned(product, a, a.T) == 1041 * 127**2).all()


@each_implementation(taking("int64"))
def test_wide_integers_are_exact(implementation):
    assert row_times_ones(implementation, [2**24, 1, 2**25], "int32") == 3 * 2**24 + 1
    assert row_times_ones(implementation, [2**60, 1], "int64") == 2**60 + 1


@each_implementation_and_dtype(EXACT[1:])
def test_integers_over_their_whole_range(implementation, dtype):
    k = 63 if implementation == "tiny" else 301
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    a, b = (
        rng.integers(limits.min, limits.max, shape, dtype, True) for shape in ((70, k), (k, 45))
    )
    assert_same(run_poisoned(matmul_on(implementation), a, b), a @ b)
    if limits.bits == 8 and (implementation, dtype) != ("cublas", "uint8"):
        for wider in ("int16", "int32", "uint32"):
            product = matmul_on(implementation, preferred_element_type=wider)
            assert_same(run_poisoned(product, a, b), a.astype(wider) @ b.astype(wider))


@pytest.mark.heavy
@each_implementation(taking("int8", other_than("tiny", "cublas")))
def test_an_int32_sum_of_bytes_wraps_around(implementation):
    a = np.full((3, 2**17 + 64), -128, "int8")
    product = matmul_on(implementation, preferred_element_type="int32")
    assert_same(run_poisoned(product, a, a.T), a.astype("int32") @ a.T.astype("int32"))


@each_implementation(taking("bool", LONG_SUMS))
def test_a_bool_sum_is_an_or_however_many_are_true(implementation):
    assert row_times_ones(implementation, [True] * 256, "bool") == 1
    assert (
        row_times_ones(implementation, [True] * 256, "bool", preferred_element_type="int32") == 256
    )
    rng = np.random.default_rng(0)
    a, b = rng.random((150, 400)) < 0.04, rng.random((400, 144)) < 0.04  # about half come out true
    actual = run_poisoned(matmul_on(implementation), a, b)
    np.testing.assert_array_equal(actual.view("uint8"), a @ b)


@each_implementation(other_than("tiny", "hopper"))
@pytest.mark.parametrize("transposed", TRANSPOSES)
def test_just_under_and_over_a_tile(implementation, transposed):
    for m, n, k in [(127, 129, 63), (129, 255, 65), (257, 127, 31), (120, 264, 72), (136, 248, 56)]:
        check_matmul(implementation, (m, k), (k, n), common_dtype(implementation), transposed)


@each_implementation_and_dtype(("complex64", "complex128"))
@pytest.mark.parametrize("side", [3, 20, 25])
def test_conjugated_operands(implementation, dtype, side):
    a, b = (integers((40, side, side), dtype, seed) for seed in range(2))
    for pair in (
        lambda a, b: (a.conj(), b),
        lambda a, b: (a, b.mT.conj()),
        lambda a, b: (a.conj().mT, b.conj()),
    ):
        actual = run_poisoned(lambda a, b, pair=pair: matmul_on(implementation)(*pair(a, b)), a, b)
        assert_same(actual, np.matmul(*pair(a, b)))


@each_implementation(taking("float64"))
def test_wider_result_than_the_operands(implementation):
    check_matmul(implementation, (4, 6, 7), (4, 7, 5), "float32", out_dtype="float64")


@each_implementation(taking("bfloat16"))
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_eight_bit_floats(implementation, dtype):
    check_matmul(implementation, (3, 8, 16), (3, 16, 8), dtype, out_dtype="float32")


@pytest.mark.heavy
@each_implementation()
def test_eight_threads_each_with_its_own_product(implementation, device):
    def work(thread):
        k = 64 - thread if implementation == "tiny" else 4096 + 8 * thread
        dtype = common_dtype(implementation)
        a, b = integers((2, 24, k), dtype, thread), integers((2, k, 16), dtype, thread)
        with jax.default_device(device):
            results = [matmul_on(implementation)(a, b) for _ in range(20)]
        for result in results:
            assert_same(result, exact(a, b))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.heavy
@each_implementation(KERNELS)
def test_a_thousand_repeats_have_the_same_bits(implementation):
    dtype = common_dtype(implementation)
    a, b = map(jnp.asarray, (gaussian((150, 57, 61), dtype), gaussian((150, 61, 50), dtype)))
    first = matmul_on(implementation)(a, b)
    differs = jax.jit(lambda a, b, first: (matmul_on(implementation)(a, b) != first).any())
    assert not any(jax.device_get([differs(a, b, first) for _ in range(1000)]))


HUGE_CASES = {
    "rows-past-65535-tiles": ("xk,kn->xn", {"x": 65536 * 256 + 1, "k": 8, "n": 8}),
    "columns-past-65535-tiles": ("kx,km->mx", {"x": 65536 * 256 + 8, "k": 8, "m": 8}),
    "input-past-2^31": ("xk,kn->xn", {"x": 2**26 + 32, "k": 32, "n": 8}),
    "result-past-2^31": ("xmk,kn->xmn", {"x": 2**23 + 1, "m": 8, "k": 8, "n": 32}),
}


@HUGE_AXES
@pytest.mark.heavy
@each_implementation(("split",))
def test_huge_float32_products(implementation):
    """In a process that gives its 20 GB back, where a worker would keep several times that."""
    code = f"""
        from families import test_conformance as tests

        for case in tests.HUGE_CASES.values():
            tests.test_huge_axes({implementation!r}, *case)
        tests.test_square_result_past_32_bit_indices({implementation!r})
        print("done")
    """
    output = run_python(code, cwd=ROOT / "tests", XLA_PYTHON_CLIENT_ALLOCATOR="cuda_async")
    assert output == "done\n"


@HUGE_AXES
@pytest.mark.heavy
@each_implementation(taking("float16", KERNELS))
@pytest.mark.parametrize(("subscripts", "sizes"), HUGE_CASES.values(), ids=HUGE_CASES)
def test_huge_axes(implementation, subscripts, sizes):
    """The first operand repeats along x with a prime period, so NumPy need only do one period."""
    period, dtype = 251, common_dtype(implementation)
    a_spec, b_spec, c_spec = subscripts.replace("->", ",").split(",")
    pattern = integers([period if axis == "x" else sizes[axis] for axis in a_spec], dtype)
    b = integers([sizes[axis] for axis in b_spec], dtype, 1)
    expected = np.einsum(subscripts, widened(pattern), widened(b)).astype(b.dtype)

    def repeated(array, spec):
        return jnp.take(array, jnp.arange(sizes["x"]) % period, spec.index("x"), mode="clip")

    a = jax.jit(lambda: repeated(pattern, a_spec))()
    actual = jax_gemm.einsum(subscripts, a, b, implementation=implementation)
    assert jax.jit(lambda c: (c == repeated(expected, c_spec)).all())(actual)


@HUGE_ARRAYS
@pytest.mark.heavy
@each_implementation(other_than("host", "skinny", "split", "residue"))
def test_square_result_past_32_bit_indices(implementation):
    a = jnp.ones((46341, 64), common_dtype(implementation))
    assert jax.jit(lambda c: (c == 64).all())(matmul_on(implementation)(a, a.T))
