"""The kernels that reduce a product's rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reduced_support import (
    PROGRAMS,
    check_reduced,
    distances,
    nearest,
    passes,
    points,
    scores,
    totals,
)
from support import HUGE_ARRAYS, MARKS, assert_same, gaussian, integers, on_cpu

import jax_gemm
from jax_gemm.routing.request import Pinned

KINDS = [
    ("hopper", "bfloat16"),
    ("hopper", "float32"),
    ("mma", "float16"),
    ("mma", "float32"),
    ("split", "float32"),
    ("simt", "float32"),
    ("simt", "float64"),
]


def each_kind(kinds=KINDS):
    cases = [pytest.param(*kind, marks=MARKS[kind[0]]) for kind in kinds]
    return pytest.mark.parametrize(("implementation", "dtype"), cases)


def on_few(name, turn=0, multiprocessors=4):
    """So that a block walks along several tiles, and then takes further runs."""
    return Pinned(name, lambda legal: legal[turn % len(legal)], multiprocessors)


def at_highest_for_split(function, implementation):
    def with_precision(*operands):
        with jax.default_matmul_precision("highest" if implementation == "split" else "default"):
            return function(*operands)

    return with_precision


@each_kind()
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda x: x.__name__)
def test_a_program(implementation, dtype, program):
    function, operands = at_highest_for_split(program, implementation), points(dtype, 150, 701, 24)
    with jax.enable_x64(dtype == "float64"):  # a count would otherwise have 64 bits
        check_reduced(function, operands, on_few(implementation), PROGRAMS[program])


@each_kind([KINDS[0], KINDS[2], *KINDS[4:]])
@pytest.mark.parametrize("turn", range(12))
def test_each_tiling(implementation, dtype, turn):
    sizes = [(300, 1024, 72), (70, 130, 8, 3), (257, 33, 200), (1, 2000, 16, 2, 2)][turn % 4]
    function = at_highest_for_split(nearest, implementation)
    check_reduced(function, points(dtype, *sizes), on_few(implementation, 5 * turn, 2 + turn))


@each_kind([("hopper", "int8"), ("mma", "int8"), ("simt", "int32"), ("simt", "int64")])
@pytest.mark.parametrize("program", [nearest, totals], ids=lambda x: x.__name__)
def test_integers(implementation, dtype, program):
    with jax.enable_x64(dtype == "int64"):
        check_reduced(program, points(dtype, 70, 300, 48), on_few(implementation), tolerance=0)


@each_kind(
    [
        ("hopper", "bool"),
        ("hopper", "bfloat16"),
        ("mma", "int8"),
        ("mma", "uint8"),
        ("simt", "int16"),
    ]
)
def test_a_product_is_rounded_or_wrapped_in_its_own_type(implementation, dtype):
    def function(x, y):
        s = x @ y.T
        return s.argmax(1), s.min(1)

    x, y = points(dtype, 70, 300, 48)
    large = x if dtype == "bool" else x * np.array(77, x.dtype)
    check_reduced(function, (large, y), on_few(implementation), tolerance=0)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_the_magnitudes_of_a_complex_product(dtype):
    def function(x, y):
        s = x @ y.conj().T
        return (s.real**2 + s.imag**2).argmax(1)

    check_reduced(function, points(dtype, 70, 300, 9), on_few("simt"))


@each_kind()
def test_special_values(implementation, dtype):
    bias = np.zeros((40, 600), "float32")
    bias[0], bias[1], bias[2, 1:], bias[3, :-1] = -np.inf, np.inf, -np.inf, -np.inf
    bias[4, [77, 300, 599]], bias[5, 599], bias[6, [5, 400]] = np.nan, np.nan, np.inf
    bias[7, [3, 500]], bias[8, [500, 3]] = (np.inf, np.nan), (-np.inf, np.inf)
    bias[9], bias[10, 300:] = -1e30, 1e30

    def function(x, y, bias):
        s = scores(x, y) + bias
        return s.argmin(1), s.argmax(1), s.min(1), s.sum(1), jax.nn.logsumexp(s, 1), s.max(1)

    check_reduced(function, (*points(dtype, 40, 600, 16), bias), on_few(implementation))


@each_kind()
def test_zeros_of_either_sign_tie(implementation, dtype):
    def function(x, y, signs):
        s = jnp.abs(scores(x, y)) * 0 * signs
        return s.argmin(1), s.argmax(1)

    signs = np.sign(gaussian((20, 300), "float32"))
    check_reduced(function, (*points(dtype, 20, 300, 8), signs), on_few(implementation))


@pytest.mark.gpu
@pytest.mark.parametrize("spoil", ["graded", "infinite"])
def test_what_split_cannot_vouch_for_is_computed_again(spoil):
    x, y = (gaussian(shape, seed=seed) for seed, shape in enumerate([(150, 40), (700, 40)]))
    if spoil == "graded":
        scales = np.exp2(np.linspace(-40, 40, 40).round(), dtype="float32")
        x, y = x * scales, y / scales
    else:
        x[140, 3] = np.inf
    function = at_highest_for_split(lambda x, y: (x @ y.T).max(1), "split")
    check_reduced(function, (x, y), on_few("split"), tolerance=1e-5)


@pytest.mark.gpu
def test_only_the_rows_beside_a_refused_one_are_computed_again():
    function = at_highest_for_split(lambda x, y: scores(x, y).max(-1), "split")
    ours = jax.jit(jax_gemm.accelerate(function, implementation=on_few("split")))
    x, y = gaussian((2, 600, 40)), gaussian((2, 300, 40), seed=1)
    spoilt = x.copy()
    spoilt[1, 300, 3] = np.inf
    again, unspoilt = (np.array(ours(each, y)) for each in (spoilt, x))
    np.testing.assert_allclose(again, on_cpu(function, spoilt, y), rtol=1e-5)
    again[1, 256:384] = unspoilt[1, 256:384]
    assert_same(again, unspoilt)


@each_kind([KINDS[0], KINDS[4]])
@pytest.mark.parametrize("k", [3, 16, 17, 33, 64, 128, 190, 256, 520])
def test_long_runs_of_each_depth(implementation, dtype, k):
    """Short sums skip steps, and keep their part of a in the stages from tile to tile."""
    function = at_highest_for_split(nearest, implementation)
    check_reduced(function, points(dtype, 520, 2500, k), on_few(implementation, 0, 2))


@each_kind([KINDS[1], KINDS[5]])
def test_exponentials_over_their_whole_range(implementation, dtype):
    exponents = np.float32([-np.inf, -200, *np.linspace(-100, 85, 60), 0, 89, np.inf, np.nan])

    scales = np.where(exponents < 0, 2.0**60, 1)  # so that no later pass can flush a result

    def function(x, y):
        return (jnp.exp(scores(x, y) + exponents[:, None]) * np.float32(scales[:, None])).max(1)

    ours = jax_gemm.accelerate(function, implementation=implementation)
    operands = np.zeros((len(exponents), 8), dtype), np.ones((40, 8), dtype)
    assert passes(ours, *operands) == 1
    actual = np.asarray(jax.jit(ours)(*operands)) / scales
    expected = np.where(exponents > 88.8, np.inf, np.exp(exponents.astype("float64")))
    bound = (6 + 1.25 * np.nan_to_num(abs(exponents), posinf=0)) * 2**-24
    assert np.isclose(actual, expected, rtol=bound, atol=2**-149, equal_nan=True).all()


@each_kind()
def test_every_run_gives_the_same_bits(implementation, dtype):
    def function(x, y):
        return jax.nn.logsumexp(scores(x, y), 1), jnp.tanh(scores(x, y)).sum(1)

    ours = jax.jit(jax_gemm.accelerate(function, implementation=implementation))
    operands = gaussian((200, 16), dtype), gaussian((3000, 16), dtype, 1)
    first, *others = (np.stack(ours(*operands)) for _ in range(3))
    assert passes(ours, *operands) == 1
    for other in others:
        assert_same(other, first)


@pytest.mark.heavy
@HUGE_ARRAYS
@each_kind([KINDS[0], KINDS[2], KINDS[4], KINDS[5]])
def test_a_product_of_over_2_to_the_32_elements(implementation, dtype):
    def function(x, y, row, column):
        s = scores(x, y) + row[:, None] + column
        return s.sum(1), s.argmax(1)

    count = 2**17
    x, y = points(dtype, count, count, 8)
    row, column = (integers((count,), "float32", seed) for seed in (2, 3))
    ours = jax_gemm.accelerate(function, implementation=implementation)
    sums, places = map(np.asarray, jax.jit(ours)(x, y, row, column))
    some = [0, 40_000, count - 1]
    x, y = map(functools.partial(np.asarray, dtype="float64"), (x, y))
    assert_same(sums, (x @ y.sum(0) + count * row + column.sum()).astype("float32"))
    np.testing.assert_array_equal(places[some], (x[some] @ y.T + column).argmax(1))


@pytest.mark.gpu
@pytest.mark.heavy
@HUGE_ARRAYS
def test_a_kernel_sum_that_no_card_could_store():
    def function(x, y, v):
        return jnp.exp(-distances(x, y) / 2) @ v

    x, y = (gaussian((2**20, 8), seed=seed) for seed in (0, 1))
    v, some = abs(gaussian((2**20,), seed=2)), [0, 500_000, 2**20 - 1]
    with jax.default_matmul_precision("highest"):
        sums = np.asarray(jax.jit(jax_gemm.accelerate(function))(x, y, v))
    squares = ((x[some, None].astype("float64") - y) ** 2).sum(-1)
    np.testing.assert_allclose(sums[some], np.exp(-squares / 2) @ v, rtol=1e-5)
