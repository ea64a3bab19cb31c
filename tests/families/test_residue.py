"""The contract of `residue` for floats, as docs/residues.md states it."""

import dataclasses
import functools
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from awkward_data import AWKWARD, graded, powers, thinned
from support import assert_same, dense_problem, gaussian, integers, matmul_on, spec

from jax_gemm.families import residue
from jax_gemm.runtime import discovery
from jax_gemm.runtime.custom_call import make_call

pytestmark = pytest.mark.gpu
REAL, COMPLEX = "float64", "complex128"
each_dtype = pytest.mark.parametrize("dtype", [REAL, COMPLEX])
each_pair = pytest.mark.parametrize(
    "dtypes", [(REAL, REAL), (COMPLEX, COMPLEX), (REAL, COMPLEX)], ids="-".join
)

# Most tests share this size, and so their kernels.
M, N, K = 264, 392, 300
SAMPLED = np.s_[::37], np.s_[::55]


@functools.cache
def compiled(problem):
    """On two multiprocessors, a few refused tiles do not send the others after them."""
    device = dataclasses.replace(discovery.find_gpu(), multiprocessors=2)
    call = residue.FAMILY.best_plan(problem, device).call
    result = spec(problem.dtype, problem.m.size, problem.n.size)

    def product_and_verdicts(a, b):
        product, *_, verdicts = make_call("residue", call, [a, b], [result], {})
        return product, verdicts[:8].view("uint32")

    return jax.jit(product_and_verdicts)


def product_and_refusals(a, b):
    """Also returns the share of the tiles that the guard refused."""
    problem = dense_problem(np.result_type(a, b).name, len(a), b.shape[1], len(b))
    sides = {
        "a": problem.a._replace(dtype=a.dtype.name),
        "b": problem.b._replace(dtype=b.dtype.name),
    }
    product, counts = jax.device_get(compiled(dataclasses.replace(problem, **sides))(a, b))
    return product, counts[0] / counts.sum()


def exactly(array):
    """As Python's integers, in units of 2^-1074."""
    return np.frompyfunc(lambda x: int(Fraction(x) * 2**1074), 1, 1)(array)


def real_products(a, b):
    """For each part of the result, the pairs of real matrices whose products add up to it."""
    pairs = [(a.real, b.real), (-a.imag, b.imag)], [(a.real, b.imag), (a.imag, b.real)]
    return [[(x, y) for x, y in each if x.any() and y.any()] for each in pairs]


def assert_within_the_bound(actual, a, b):
    """A sample against exact arithmetic, and all against extended precision."""
    roundings = max(len(b), 64) + (np.iscomplexobj(a) and np.iscomplexobj(b))
    rows, columns = SAMPLED
    for part, pairs in zip((actual.real, actual.imag), real_products(a, b), strict=True):
        size = sum(abs(x) @ abs(y) for x, y in pairs) + np.zeros(part.shape)
        bound = roundings * 2.0**-53 * size + len(b) * 2.0**-1074
        extended = sum(x.astype(np.longdouble) @ y.astype(np.longdouble) for x, y in pairs)
        assert (abs(part - extended) <= bound).all()
        exact = sum(exactly(x[rows]) @ exactly(y[:, columns]) for x, y in pairs)
        error = abs(exactly(part[SAMPLED]) * 2**1074 - exact)
        assert (error <= exactly(bound[SAMPLED]) * 2**1074).all()


def operands(make, dtypes, k=K):
    made = make(gaussian((M, k), dtypes[0], 0), gaussian((k, N), dtypes[1], 1))
    return [np.ascontiguousarray(x, dtype) for x, dtype in zip(made, dtypes, strict=True)]


def ill_conditioned(a, b):
    """Rows of a matrix with a condition number of 2^50, and columns of its inverse."""
    left, right = (np.linalg.qr(gaussian((len(b),) * 2, REAL, seed))[0] for seed in (2, 3))
    values = powers(-50, 0, len(b))
    return np.resize(left * values @ right, a.shape), np.resize(left / values @ right, b.T.shape).T


def cancelling(a, b):
    a, b, half = a.copy(), b.copy(), len(b) // 2
    a[:, half : 2 * half], b[half : 2 * half] = a[:, :half], -b[:half] * (1 + 2.0**-40)
    return a, b


def with_faint_parts(size):
    return lambda *sides: [x.real + 1j * size * x.imag if np.iscomplexobj(x) else x for x in sides]


HARD = {
    **AWKWARD,
    **{
        f"graded over 2^{2 * x}": functools.partial(graded, least=-x, most=x)
        for x in (2, 4, 6, 400)
    },
    **{f"imaginary parts of 2^-{x}": with_faint_parts(2.0**-x) for x in (3, 6, 12, 70)},
    "half zeros": lambda a, b: (thinned(a, 0.6, 0), thinned(b, 0.6, 1)),
    "ill-conditioned": ill_conditioned,
    "cancelling": cancelling,
    "subnormal by huge": lambda a, b: (a * 2.0**-1040, b * 2.0**900),
    "with subnormals": lambda a, b: (np.where(abs(a) < 0.05, 2.0**-1070, a), b),
    "results that underflow": lambda a, b: (a * 2.0**-530, b * 2.0**-530),
    "results near the limit": lambda a, b: (a * 2.0**505, b * 2.0**505),
}


@each_pair
@pytest.mark.parametrize("kind", HARD)
def test_the_bound_holds_on_awkward_data(kind, dtypes):
    a, b = operands(HARD[kind], dtypes)
    assert_within_the_bound(product_and_refusals(a, b)[0], a, b)


@each_dtype
@pytest.mark.parametrize("k", [2, 9, 64])
def test_the_bound_holds_on_short_sums(dtype, k):
    for kind in ("rows of any size", "graded over 2^8", "log-normal", "half zeros", "cancelling"):
        a, b = operands(HARD[kind], (dtype, dtype), k)
        assert_within_the_bound(product_and_refusals(a, b)[0], a, b)


def test_the_bound_holds_on_either_side_of_the_guard_where_every_rounding_goes_one_way():
    """An outlier that meets a zero sets the scale, and the rest lie just under half a unit off."""
    refusals = set()
    for outlier in range(6, 15):
        a, b = np.full((M, K), 1 + 0.49 * 2.0 ** (outlier - 54)), np.ones((K, N))
        a[:, 0], b[0] = 2.0**outlier, 0
        product, refused = product_and_refusals(a, b)
        assert_within_the_bound(product, a, b)
        refusals.add(refused)
    assert refusals == {0, 1}


ORDINARY = {
    "gaussian": lambda a, b: (a, b),
    "positive": lambda a, b: (abs(a), abs(b)),
    "a few zeros": lambda a, b: (thinned(a, 0.95, 0), thinned(b, 0.95, 1)),
    "real": lambda a, b: (a.real, b),
    "orthogonal": lambda a, b: (lambda q: (q.conj().T[:M], np.resize(q.T, b.T.shape).T))(
        np.linalg.qr(b)[0]
    ),
    "cancelling": cancelling,
    "padded with zeros": lambda a, b: (a * (np.arange(M) < 99)[:, None], b * (np.arange(N) < 70)),
    "rows of any size": lambda a, b: (
        a * powers(-400, 400, M, 0)[:, None],
        b * powers(-400, 400, N),
    ),
    "sparse integers": lambda a, b: (thinned((9 * a).round(), 0.02, 0), (1e6 * b).round()),
    "float32": lambda a, b: (np.tril(a.real.round(3)).astype("float32"), b.real.astype("float16")),
}


@each_pair
@pytest.mark.parametrize("kind", ORDINARY)
def test_ordinary_data_is_not_refused(kind, dtypes):
    a, b = operands(ORDINARY[kind], dtypes)
    product, refused = product_and_refusals(a, b)
    assert refused == 0
    assert_within_the_bound(product, a, b)


@pytest.mark.heavy
@each_dtype
@pytest.mark.parametrize("k", [128, 2048])
def test_no_tile_of_a_large_gaussian_product_is_refused(dtype, k):
    assert product_and_refusals(gaussian((2048, k), dtype), gaussian((k, 2048), dtype, 1))[1] == 0


@each_pair
def test_only_the_tiles_that_need_it_are_refused(dtypes):
    a, b = operands(ORDINARY["gaussian"], dtypes)
    a[200], b[:, 3] = graded(a[200:201], b[:, 3:4], -40, 40)[0], b[:, 3] * 2.0**-20
    product, refused = product_and_refusals(a, b)
    assert 0 < refused < 0.5
    assert_within_the_bound(product, a, b)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("dtype", "side", "k"),
    [
        (REAL, 2048, 64),
        (REAL, 2048, 2048),
        (REAL, 128, 1000),
        (REAL, 256, 70_000),
        (COMPLEX, 1024, 1024),
        (COMPLEX, 128, 4096),
    ],
)
def test_the_error_is_within_twice_that_of_cublas(dtype, side, k):
    for positive in (False, True):
        a, b = gaussian((side, k), dtype, 0, positive), gaussian((k, side), dtype, 1, positive)
        extended = a[:24].astype(np.clongdouble) @ b[:, :24].astype(np.clongdouble)
        ours, theirs = (
            np.linalg.norm(np.asarray(matmul_on(name)(a, b))[:24, :24] - extended)
            for name in ("residue", "cublas")
        )
        assert ours <= 2 * theirs


@each_dtype
@pytest.mark.parametrize("exponents", [(0, 0), (-60, 60), (-1074, -1000), (-1074, 1020)], ids=str)
def test_choosing_entries_is_exact(dtype, exponents):
    rng = np.random.default_rng(0)
    scaled = (
        gaussian(shape, dtype) / 2 * np.exp2(rng.uniform(*exponents, shape))
        for shape in ((M, K), (K, N))
    )
    # Entries that are all about as large would pass the bound, though rounded.
    level = (np.sign(x.real) + x * 2.0**-30 for x in operands(ORDINARY["gaussian"], (dtype, dtype)))
    for a, b in (scaled, level):
        rows, columns = rng.permutation(K)[:M], rng.integers(0, K, N)
        identity = np.eye(K, dtype=dtype)
        assert_same(product_and_refusals(identity[rows], b)[0], b[rows])
        assert_same(product_and_refusals(a, identity[:, columns].copy())[0], a[:, columns])


def test_integers_are_exact():
    rng = np.random.default_rng(0)
    dense = rng.integers(-(2**22), 2**22, (M, K)), rng.integers(-(2**23), 2**23, (K, N))
    lopsided = rng.integers(-(2**44), 2**44, (M, K)), rng.integers(-1, 2, (K, N))
    # The outlier scales its row down, but meets a zero.
    rounded = rng.integers(2**43, 2**44, (M, K)), np.ones((K, N), int)
    rounded[0][:, 0], rounded[1][0] = 2**55, 0
    for a, b in (dense, lopsided, rounded):
        assert (abs(a) @ abs(b)).max() < 2**53
        assert_same(product_and_refusals(a.astype(REAL), b.astype(REAL))[0], (a @ b).astype(REAL))


def test_the_largest_sums_are_rebuilt_with_either_sign():
    """Each row is a multiple of a column, and the norms step through a power of two."""
    a = powers(0, 1, M)[:, None] * (-1) ** np.arange(M)[:, None] * np.ones(K)
    b = np.ones((K, 1)) * powers(0, 1, N)
    for sides in ((a, b), (a * (1 + 1j), b * (1 - 1j)), (a * (1 + 1j), b * (1 + 1j))):
        product, refused = product_and_refusals(*sides)
        assert refused == 0
        assert_within_the_bound(product, *sides)


@pytest.mark.parametrize("dtype", [REAL, COMPLEX])
def test_a_complex_step_gives_the_derivative(dtype):
    a, b, direction = gaussian((M, K), REAL), gaussian((K, N), REAL, 1), gaussian((K, N), REAL, 2)
    step = 2.0**-300
    product, _ = product_and_refusals(a.astype(dtype), b + 1j * step * direction)
    assert_within_the_bound(product.imag / step, a, direction)


@each_pair
def test_inf_and_nan_come_out_where_ieee_puts_them(dtypes):
    a, b = integers((M, K), dtypes[0], 0), integers((K, N), dtypes[1], 1)
    a[3, 5], a[3, 200], a[70, 1], a[263, K - 1] = np.inf, -np.inf, np.nan, np.inf
    b[8, 0], b[K - 1, 391], a[150], b[:, 100] = -np.inf, np.nan, 0, 0
    product, _ = product_and_refusals(a, b)
    with np.errstate(all="ignore"):
        for part, pairs in zip((product.real, product.imag), real_products(a, b), strict=True):
            terms = (np.einsum("mk,kn->mn", x, y) for x, y in pairs)
            assert_same(part, sum(terms, np.zeros(part.shape)))


@each_dtype
def test_gradients_are_as_accurate_as_the_product(dtype):
    (a, b), cotangent = operands(ORDINARY["gaussian"], (dtype, dtype)), gaussian((M, N), dtype, 2)
    pull_back = jax.jit(lambda a, b, c: jax.vjp(matmul_on("residue"), a, b)[1](c))
    for_a, for_b = map(np.asarray, pull_back(a, b, cotangent))
    assert_within_the_bound(for_a, cotangent, b.T)
    assert_within_the_bound(for_b, a.T, cotangent)


@pytest.mark.heavy
@each_dtype
def test_it_repeats_bit_for_bit(dtype):
    a, b = gaussian((2304, 1100), dtype), gaussian((1100, 2048), dtype, 1)
    a[700] *= powers(-40, 40, 1100)
    a, b, matmul = jnp.asarray(a), jnp.asarray(b), matmul_on("residue")
    first = matmul(a, b)
    differs = jax.jit(lambda a, b, first: (matmul(a, b) != first).any())
    assert not any(jax.device_get([differs(a, b, first) for _ in range(200)]))
