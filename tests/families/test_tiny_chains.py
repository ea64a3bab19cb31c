"""Chains on the GPU: exact values, alone and among neighbours."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accelerate_support import native
from chain_support import (
    BATCH,
    CASES,
    PLAIN,
    assert_equal_trees,
    chains_in,
    covariance,
    in_a_loop,
    lengths_of,
    plaquettes,
)
from jax import lax
from support import IN_A_GRAPH, gaussian, integers, on_cpu, run_poisoned, widened

from jax_gemm.routing.request import Pinned

pytestmark = pytest.mark.gpu


def stacks(count, shape=(BATCH, 3, 3), dtype="float32"):
    return [integers(shape, dtype, seed) for seed in range(count)]


def chained(function, *operands, implementation="tiny"):
    ours = native(function, implementation)
    assert chains_in(ours, *operands)
    return ours


@pytest.mark.parametrize("name", CASES)
def test_each_case(name):
    case = CASES[name]
    operands, ours = case.operands(), native(case.function, "tiny")
    assert lengths_of(chains_in(ours, *operands)) == case.products
    if name in PLAIN:
        expected = case.function(*map(widened, operands))
    else:
        expected = on_cpu(case.function, *operands)
    assert_equal_trees(jax.jit(ours)(*operands), expected)


@pytest.mark.parametrize("rank", [1, 4, -1])
@pytest.mark.parametrize("name", ["odd bytes", "several results"])
def test_the_configurations_after_the_first(name, rank):
    function, operands = CASES[name].function, CASES[name].operands()
    ours = chained(function, *operands, implementation=Pinned("tiny", lambda legal: legal[rank]))
    assert_equal_trees(jax.jit(ours)(*operands), function(*map(widened, operands)))


@pytest.mark.hopper  # on an untimed card the default wants a larger gain
def test_the_default_writes_every_matrix_of_a_large_batch():
    operands = stacks(3, (2**17 + 1, 6, 6))
    actual = run_poisoned(chained(covariance, *operands, implementation=None), *operands)
    assert_equal_trees(actual, covariance(*operands))


@pytest.mark.parametrize(("dtype", "unit"), [("float32", 2.0**-24), ("bfloat16", 2.0**-8)])
def test_the_error_is_that_of_the_products_in_turn(dtype, unit):
    """float32 is never rounded to TF32, and 16-bit floats are summed in float32."""
    operands = [gaussian((BATCH, 6, 6), dtype, seed, positive=True) for seed in range(3)]
    actual = jax.jit(chained(covariance, *operands))(*operands)
    roundings = 6 + 6 + 1 if dtype == "float32" else 2
    expected = covariance(*map(widened, operands))
    np.testing.assert_allclose(widened(actual), expected, rtol=1.01 * roundings * unit)


def test_a_nan_stays_in_its_own_member():
    links = stacks(4, dtype="complex128")
    links[1][77, 2, 0] = np.nan
    actual = jax.jit(chained(plaquettes, *links))(*links)
    assert np.flatnonzero(np.isnan(actual)).tolist() == [77]


def with_casts(f, p, q):
    x = f.astype("bfloat16") @ p.astype("bfloat16")
    return (x.astype("float32") @ f + q.astype("int8")).astype("float64")


def scanned(f, p, qs):
    return lax.scan(lambda p, q: (covariance(f, p, q),) * 2, p, qs)


def carrying_two(f, p, q):
    return lax.fori_loop(0, 2, lambda _, x: (y := covariance(f, *x), y @ f), (p, q))


def across_members(f, p):
    return lax.fori_loop(0, 2, lambda _, p: f @ p @ f + p.swapaxes(0, 1), p)


NEIGHBOURS = {
    "slices off 16 bytes": (lambda u: covariance(u[1:-1], u[2:], u[:-2]), stacks(1)),
    "a result over its operand": (
        lambda u, f: u.at[:BATCH].set(covariance(f, u[:BATCH], f)),
        [*stacks(1, (2 * BATCH, 3, 3)), *stacks(1)],
    ),
    "casts": (with_casts, stacks(3)),
    "a scan over aligned slices": (
        scanned,
        [*stacks(2, (1024, 3, 3)), *stacks(1, (2, 1024, 3, 3))],
    ),
    "a carry that is used again": (lambda f, p, q: in_a_loop(f, p, q) - p, stacks(3)),
    "a carry that is both operands": (lambda f, q: in_a_loop(f, f, q), stacks(2)),
    "a carry that other blocks read": (across_members, stacks(2, (40, 40, 3, 3))),
    "two carries": (carrying_two, stacks(3)),
}


@pytest.mark.parametrize("name", NEIGHBOURS)
def test_among_neighbours_with_all_arguments_donated(name):
    function, operands = NEIGHBOURS[name]
    ours = jax.jit(chained(function, *operands), donate_argnums=range(len(operands)))
    assert_equal_trees(ours(*map(jnp.array, operands)), on_cpu(function, *operands))


def test_a_graph_replays_it_on_new_values():
    f, p, q = stacks(3)
    ours = jax.jit(chained(covariance, f, p, q), compiler_options=IN_A_GRAPH)
    for operands in ((f, p, q), (q, f, p), (p, q, f)):
        assert_equal_trees(ours(*operands), covariance(*operands))
