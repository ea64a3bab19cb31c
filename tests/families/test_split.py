"""The contract of `split`, as docs/accuracy.md states it, and its layouts and tilings."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from awkward_data import AWKWARD, powers
from support import (
    TRANSPOSES,
    assert_same,
    check_gemm,
    check_matmul,
    dense_problem,
    gaussian,
    integers,
    matmul_on,
    pinned,
    run_poisoned,
    spec,
    temporary_bytes,
    widened,
)

import jax_gemm
from jax_gemm.families import split
from jax_gemm.families.split.on_wgmma import Width
from jax_gemm.routing.request import Pinned
from jax_gemm.runtime import discovery
from jax_gemm.runtime.custom_call import make_call

pytestmark = pytest.mark.gpu
each_precision = pytest.mark.parametrize("precision", ["highest", None])
each_dtype = pytest.mark.parametrize("dtype", ["float32", "complex64"])

# Most tests share this size, and so their kernels.
M, N, K = 264, 392, 1096
ROUTES = ("fast", "slow", "ieee")


def with_whole_sums(legal):
    return next(x for x in legal if x.chunks == 1)


@functools.cache
def compiled(problem):
    gpu = discovery.find_gpu()
    call = split.plan(problem, gpu, with_whole_sums(split.configurations(problem, gpu))).call
    result = spec(problem.dtype, problem.m.size, problem.n.size)
    return jax.jit(lambda a, b: make_call("split", call, [a, b], [result], {})[:2])


def product_and_routes(a, b, precision="highest"):
    """Also returns the routes that any part of the result took."""
    problem = dense_problem(a.dtype.name, len(a), b.shape[1], len(b))
    product, verdicts = compiled(dataclasses.replace(problem, highest=bool(precision)))(a, b)
    return np.asarray(product), {ROUTES[route] for route in np.asarray(verdicts)[16:]}


def assert_within_the_bound(actual, a, b, precision="highest"):
    a, b = widened(a), widened(b)
    k = a.shape[-1]
    bound = (max(k, 64) * 2.0**-24 + (0 if precision else 2.0**-9)) * (abs(a) @ abs(b))
    underflow = 4 * k * 2.0**-149
    assert (abs(actual - a @ b) <= bound + underflow).all()


@each_precision
@each_dtype
@pytest.mark.parametrize("kind", AWKWARD)
def test_the_bound_holds_on_awkward_data(kind, dtype, precision):
    plain = widened(gaussian((M, K), dtype, 0)), widened(gaussian((K, N), dtype, 1))
    a, b = (x.astype(dtype) for x in AWKWARD[kind](*plain))
    assert_within_the_bound(product_and_routes(a, b, precision)[0], a, b, precision)


@each_precision
@pytest.mark.parametrize("k", [2, 64, 200])
def test_the_bound_holds_on_short_sums(k, precision):
    for make in AWKWARD.values():
        if make not in (AWKWARD["one outlier"], AWKWARD["an outlier in each"]) or k > 7:
            a, b = (
                x.astype("float32")
                for x in make(*map(widened, (gaussian((M, k)), gaussian((k, N)))))
            )
            assert_within_the_bound(product_and_routes(a, b, precision)[0], a, b, precision)


@pytest.mark.parametrize("k", [64, K])
def test_the_bound_holds_where_every_rounding_goes_the_same_way(k):
    """One large term, then small ones that the tensor cores cut short as they align them."""
    a = np.full((M, k), 1 + 2.0**-11 - 3 * 2.0**-23) * powers(-16, -8, M)[:, None]
    b = np.full((k, N), 1 + 2.0**-11 - 3 * 2.0**-23) * powers(-16, -8, N)
    a[:, 0], b[0] = 1 + 2.0**-11 - 2.0**-23, 1 + 2.0**-11 - 2.0**-23
    a, b = a.astype("float32"), b.astype("float32")
    assert_within_the_bound(product_and_routes(a, b)[0], a, b)


ORDINARY = {
    "gaussian": lambda a, b: (a, b),
    "positive": lambda a, b: (abs(a), abs(b)),
    "rectified": lambda a, b: (a * (a.real > 0), b),
    "both rectified": lambda a, b: (a * (a.real > 0), b * (b.real > 0)),
    "real": lambda a, b: (a.real, b),
    "orthogonal": lambda a, b: (lambda q: (q.conj().T[:M], q))(np.linalg.qr(b)[0]),
    "heavy tails": lambda a, b: (a * abs(a), b * abs(b)),
    "padded with zeros": lambda a, b: (a * (np.arange(M) < 99)[:, None], b * (np.arange(N) < 70)),
    "rows of any size": AWKWARD["rows of any size"],
}


@each_precision
@each_dtype
@pytest.mark.parametrize("kind", ORDINARY)
def test_ordinary_data_takes_only_the_fast_route(kind, dtype, precision):
    plain = gaussian((M, K), dtype, 0), gaussian((K, N), dtype, 1)
    a, b = (np.ascontiguousarray(x, dtype) for x in ORDINARY[kind](*plain))
    product, routes = product_and_routes(a, b, precision)
    assert routes == {"fast"}
    assert_within_the_bound(product, a, b, precision)


@pytest.mark.heavy
@pytest.mark.parametrize(("side", "k"), [(8192, 64), (4096, 4096)])
def test_no_strip_of_a_large_gaussian_product_leaves_the_fast_route(side, k):
    assert product_and_routes(gaussian((side, k)), gaussian((k, side), seed=1))[1] == {"fast"}


@each_precision
def test_each_strip_takes_the_route_that_it_needs(precision):
    a, b = gaussian((M, K)), gaussian((K, N), seed=1)
    a[20, 0], b[0], a[200, 3] = 2.0**45, 0, np.nan
    product, routes = product_and_routes(a, b, precision)
    assert routes == set(ROUTES)
    assert np.isnan(product[200]).all()
    others = np.arange(M) != 200
    assert_within_the_bound(product[others], a[others], b, precision)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("dtype", "side", "k"),
    [
        ("float32", 256, 256),
        ("float32", 512, 4096),
        ("float32", 2048, 256),
        ("float32", 2048, 1024),
        ("complex64", 1024, 256),
        ("float32", 256, 16384),
        ("float32", 512, 16384),
        ("float32", 512, 65536),
    ],
)
def test_no_larger_an_error_than_xlas_highest(dtype, side, k):
    for positive in (False, True):
        a, b = gaussian((side, k), dtype, 0, positive), gaussian((k, side), dtype, 1, positive)
        exact = widened(a) @ widened(b)
        ours, theirs = (
            np.linalg.norm(widened(matmul(a, b, precision="highest")) - exact)
            for matmul in (matmul_on("split"), jnp.matmul)
        )
        assert ours <= theirs


@each_dtype
@pytest.mark.parametrize("exponents", [(0, 0), (-60, 60), (-149, -100), (-149, 125)], ids=str)
def test_choosing_entries_is_exact(dtype, exponents):
    rng = np.random.default_rng(0)

    def entries(*shape):
        return (gaussian(shape, dtype) / 2 * np.exp2(rng.uniform(*exponents, shape))).astype(dtype)

    a, b = entries(M, K), entries(K, N)
    for choose in (
        np.arange,
        lambda count: rng.permutation(K)[:count],
        lambda count: rng.integers(0, K, count),
    ):
        rows, columns = choose(M), choose(N)
        identity = np.eye(K, dtype=dtype)
        assert_same(product_and_routes(identity[rows], b)[0], b[rows])
        assert_same(product_and_routes(a, identity[:, columns].copy())[0], a[:, columns])


@each_precision
def test_integers_are_exact(precision):
    rng = np.random.default_rng(0)
    dense = rng.integers(-2048, 2049, (M, K)), rng.integers(-7, 8, (K, N))
    few = rng.integers(1900, 2048, (M, K)), np.zeros((K, N), int)
    for column in range(N):
        few[1][rng.choice(K, 4, replace=False), column] = rng.integers(1900, 2049, 4)
    for a, b in (dense, few):
        assert (abs(a) @ abs(b)).max() < 2**24
        product, _ = product_and_routes(a.astype("float32"), b.astype("float32"), precision)
        assert_same(product, (a @ b).astype("float32"))


@pytest.mark.parametrize("first", [0, 16, 32, 48])
def test_integers_are_exact_on_the_slow_route(first):
    """Their high parts alone add up to 2^24 + 1."""
    a, b = np.zeros((M, K), "float32"), np.zeros((K, N), "float32")
    a[0, first : first + 5] = b[first : first + 5, 0] = 2047, 2047, 2047, 2047, 1
    a[1, 0] = 1
    product, routes = product_and_routes(a, b)
    assert "slow" in routes
    assert_same(product, (widened(a) @ widened(b)).astype("float32"))


@each_dtype
@pytest.mark.parametrize("k", [64, K])
def test_the_bound_holds_on_the_ieee_route_where_every_add_rounds_down(dtype, k):
    a = np.full((M, k), 2.0**-12 * (1 + 1j if dtype == "complex64" else 1), dtype)
    b = np.full((k, N), a[0, 0].conj())
    a[:, 0], b[0], a[1, 0] = 1, 1, 2.0**120
    product, routes = product_and_routes(a, b)
    assert "ieee" in routes
    assert_within_the_bound(product, a, b)


@each_precision
@each_dtype
def test_inf_and_nan_come_out_where_ieee_puts_them(dtype, precision):
    a, b = integers((M, K), dtype, 0), integers((K, N), dtype, 1)
    a[3, 5], a[3, 900], a[70, 1], a[263, K - 1] = np.inf, -np.inf, np.nan, np.inf
    b[8, 0], b[K - 1, 391] = -np.inf, np.nan
    a[150], a[151] = 0, 0
    a[150, :2], b[:2, 100], b[:2, 101] = np.finfo("float32").max, (1, 0), (1, 1)
    b[:2, np.r_[:100, 102:N]] = 0
    product, _ = product_and_routes(a, b, precision)
    with np.errstate(all="ignore"):
        planes = [
            np.einsum("mk,kn->mn", widened(x), widened(y))
            for x in (a.real, a.imag)
            for y in (b.real, b.imag)
        ]
        if dtype == "float32":
            assert_same(product, planes[0].astype("float32"))
        else:
            assert_same(product.real, (planes[0] - planes[3]).astype("float32"))
            assert_same(product.imag, (planes[1] + planes[2]).astype("float32"))


@each_precision
def test_finite_operands_overflow_only_where_their_product_does(precision):
    a, b = gaussian((M, K), positive=True) + 1, gaussian((K, N), seed=1, positive=True) + 1
    a[:100] *= np.float32(2.0**60)
    b[:, :70] *= np.float32(2.0**60)
    b[:, 70:140] *= np.float32(2.0**55)
    product, _ = product_and_routes(a, b, precision)
    assert (product[:100, :70] == np.inf).all()
    assert_within_the_bound(product[100:], a[100:], b, precision)
    assert_within_the_bound(product[:, 70:], a, b[:, 70:], precision)


def on_every_route(a, b):
    """Whole numbers, among which a row needs the slow route and a column the IEEE one."""
    a, b = a.copy(), b.copy()
    a[..., 17, 0], b[..., 0, :] = 2.0**60, 0
    b[..., 1, -3], a[..., :, 1] = 2.0**127, 0
    return a, b


@pytest.mark.parametrize("transposed", ["", "ab"])
@pytest.mark.parametrize(
    ("a_dtype", "b_dtype", "precision"),
    [
        ("float32", "float32", "highest"),
        ("float32", "complex64", "highest"),
        ("complex64", "float32", "highest"),
        ("complex64", "complex64", None),
    ],
)
def test_every_route_in_batches_conjugated_and_accumulating(
    a_dtype, b_dtype, precision, transposed
):
    m, n, k = (131, 197, 75) if transposed else (136, 200, 72)
    a, b = on_every_route(integers((3, m, k), a_dtype, 0), integers((2, 1, k, n), b_dtype, 1))
    product = widened(a) @ widened(b)
    c = integers(product.shape, np.result_type(a, b), 2)
    stored = [x.conj().mT.copy() if transposed else x for x in (a, b)]
    operation = "C" if transposed else "N"

    def both(a, b, c):
        options = {"precision": precision, "implementation": "split"}
        plain = jax_gemm.matmul(*(x.conj().mT if transposed else x for x in (a, b)), **options)
        options |= {"trans_a": operation, "trans_b": operation}
        return plain, jax_gemm.gemm(a, b, c, alpha=2, beta=3, **options)

    plain, accumulated = jax.jit(both, donate_argnums=2)(*stored, jnp.array(c))
    assert_same(plain, product.astype(c.dtype))
    assert_same(accumulated, (2 * product + 3 * c).astype(c.dtype))


@each_dtype
@each_precision
def test_every_route_in_a_gram_product(dtype, precision):
    a = integers((2, 331, 72), dtype)
    a[..., :2] = 0
    a[:, 17, 0], a[:, 250, 1] = 2.0**50, 2.0**62
    gram = functools.partial(jax_gemm.gram, precision=precision, implementation="split")
    assert_same(run_poisoned(gram, a), (widened(a) @ widened(a).conj().mT).astype(dtype))


def check_tiling(tiled, precision):
    a, b = on_every_route(integers((600, 1100), "float32"), integers((1100, 584), "float32"))
    actual = run_poisoned(matmul_on(tiled, precision=precision), a, b)
    assert_same(actual, (widened(a) @ widened(b)).astype("float32"))


@pytest.mark.hopper
@pytest.mark.parametrize("cluster", [(1, 1), (2, 1), (1, 2)], ids=str)
@pytest.mark.parametrize(
    ("precision", "width"),
    [("highest", 64), ("highest", 128), *((None, 64 * x) for x in range(1, 5))],
)
def test_every_tiling_on_hopper(precision, width, cluster):
    widths = split.Widths(Width(width, *cluster), Width(min(width, 128), 1, 1))
    check_tiling(pinned("split", widths, multiprocessors=6), precision)  # several tiles a block


@each_precision
@pytest.mark.parametrize("rank", range(0, 20, 2))
def test_the_tilings_of_the_mma_loop(precision, rank):
    check_tiling(Pinned("split", lambda legal: legal[rank % len(legal)], 6, "sm_86"), precision)


@each_dtype
def test_the_bound_holds_on_a_long_sum_of_one_sign_by_default(dtype):
    a, b = gaussian((72, 9000), dtype, 0, True), gaussian((9000, 136), dtype, 1, True)
    assert_within_the_bound(product_and_routes(a, b, None)[0], a, b, None)


@each_dtype
@pytest.mark.parametrize("transposed", TRANSPOSES)
def test_lines_too_long_for_one_cluster_to_hold(dtype, transposed):
    k = 140_000 + len(transposed) % 2
    check_matmul("split", (12, k), (k, 20), dtype, transposed)


def in_the_most_chunks(planned_for=None):
    return Pinned("split", lambda legal: max(legal, key=lambda x: x.chunks), None, planned_for)


@each_precision
@pytest.mark.parametrize(
    ("dtype", "transposed", "k", "planned_for"),
    [
        ("float32", "a", 20_004, None),
        ("float32", "b", 20_004, None),
        ("float32", "", 20_001, "sm_86"),
        ("complex64", "ab", 20_001, None),
    ],
)
def test_every_route_in_a_sum_of_chunks(dtype, transposed, k, planned_for, precision):
    a, b = on_every_route(integers((2, 72, k), dtype, 0), integers((k, 136), dtype, 1))
    a[..., -1], b[-1, -3], b[-2], a[..., 17, -2] = 0, 2.0**127, 0, 2.0**60  # in the short chunk too
    stored = [
        x.mT.copy() if name in transposed else x for name, x in zip("ab", (a, b), strict=True)
    ]

    def product(a, b):
        a, b = a.mT if "a" in transposed else a, b.mT if "b" in transposed else b
        return matmul_on(in_the_most_chunks(planned_for), precision=precision)(a, b)

    assert "each sum in" in jax_gemm.explain(product)(*stored).products[0].details
    assert_same(run_poisoned(product, *stored), (widened(a) @ widened(b)).astype(dtype))


@each_dtype
def test_a_sum_of_chunks_is_scaled_and_mirrored(dtype):
    check_gemm(in_the_most_chunks(), (70, 30_001), (30_001, 66), dtype)
    a = integers((70, 30_001), dtype)
    gram = functools.partial(jax_gemm.gram, implementation=in_the_most_chunks())
    assert_same(run_poisoned(gram, a), (widened(a) @ widened(a).conj().T).astype(dtype))


@each_dtype
def test_the_last_chunk_of_a_lone_line_ends_where_it_does(dtype):
    """XLA passes the slices in place, so NaN follows them. 2^127 asks for the IEEE route."""
    k = 20_001
    a, b = np.full((2, k + 7), np.nan, dtype)
    a[:k], b[:k] = integers((2, k), dtype)
    a[k - 1], b[k - 1] = 2.0**127, 0

    def dot(a, b):
        return matmul_on(in_the_most_chunks(), precision="highest")(a[None, :k], b[:k, None])

    assert_same(
        run_poisoned(dot, a, b), (widened(a[None, :k]) @ widened(b[:k, None])).astype(dtype)
    )


def test_the_bound_holds_on_chunks_that_differ_in_size():
    a, b = AWKWARD["graded over 2^80"](gaussian((72, 40_000)), gaussian((40_000, 136), seed=1))
    a, b = a.astype("float32"), b.astype("float32")
    product = run_poisoned(matmul_on(in_the_most_chunks(), precision="highest"), a, b)
    assert_within_the_bound(product, a, b)


def test_gradients_are_as_accurate_as_the_product():
    a, b, cotangent = gaussian((M, K)), gaussian((K, N), seed=1), gaussian((M, N), seed=2)
    pull_back = jax.jit(
        lambda a, b, c: jax.vjp(matmul_on("split", precision="highest"), a, b)[1](c)
    )
    for_a, for_b = map(np.asarray, pull_back(a, b, cotangent))
    assert_within_the_bound(for_a, cotangent, b.T)
    assert_within_the_bound(for_b, a.T, cotangent)


def test_the_routes_share_one_workspace():
    a, b = spec("float32", 1024, 65536), spec("float32", 65536, 1024)
    matmul = matmul_on(Pinned("split", with_whole_sums), precision="highest")
    assert temporary_bytes(matmul, a, b) < 1.6 * 4 * (a.size + b.size)


@pytest.mark.heavy
def test_it_repeats_bit_for_bit():
    a, b = map(jnp.asarray, on_every_route(gaussian((2304, K)), gaussian((K, 2048), seed=1)))
    matmul = matmul_on("split", precision="highest")
    first = matmul(a, b)
    differs = jax.jit(lambda a, b, first: (matmul(a, b) != first).any())
    assert not any(jax.device_get([differs(a, b, first) for _ in range(1000)]))
