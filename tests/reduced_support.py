"""Programs that only reduce a product, and how the tests hold them to plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from accelerate_support import assert_close_trees, products
from support import gaussian, integers, on_cpu

import jax_gemm


def scores(x, y):
    wide = jnp.promote_types(
        x.dtype, "float32" if jnp.issubdtype(x.dtype, jnp.floating) else "int32"
    )
    return jnp.matmul(x, y.mT, preferred_element_type=wide)


def distances(x, y):
    product = scores(x, y)
    x, y = x.astype(product.dtype), y.astype(product.dtype)
    return (x * x).sum(-1)[..., None] - 2 * product + (y * y).sum(-1)[..., None, :]


def labels_for(x, y):
    """Some count from the end, and some are out of range."""
    count = y.shape[-2]
    return np.random.default_rng(0).integers(-count - 3, count + 3, (*x.shape[:-1], 1), "int32")


def nearest(x, y):
    d = distances(x, y)
    return d.argmin(-1), d.min(-1)


def furthest_both_ways(x, y):
    d = distances(x, y)
    return d.argmax(-1), d.argmax(-2), d.max(-2)


def totals(x, y):
    s = scores(x, y)
    return s.sum(-1), s.max(), jnp.count_nonzero(s > 1, -1)


def cross_entropy(x, y):
    return jnp.take_along_axis(jax.nn.log_softmax(scores(x, y) / 8), labels_for(x, y), -1)


def causal_logsumexp(x, y):
    s = scores(x, y) / 4
    return jax.nn.logsumexp(jnp.where(jnp.tri(*s.shape[-2:], -1, dtype=bool), s, -jnp.inf), -1)


def kernel_sums(x, y, columns=3):
    weights = gaussian((*y.shape[:-1], columns), "float32", 7)
    return jnp.matmul(jnp.exp(-distances(x, y) / 64), weights, precision="highest")


def sixteen_kernel_sums(x, y):
    return kernel_sums(x, y, 16)


def variance(x, y):
    return scores(x, y).var(-1)


# Each with the passes that it takes.
PROGRAMS = {
    nearest: 1,
    furthest_both_ways: 2,
    totals: 1,
    cross_entropy: 1,
    causal_logsumexp: 1,
    kernel_sums: 1,
    sixteen_kernel_sums: 1,
    variance: 2,
}


def points(dtype, m, n, k, *batch):
    """Whole numbers, so that the product is exact and has many ties."""
    return integers((*batch, m, k), dtype), integers((*batch, n, k), dtype, 1)


def passes(function, *operands):
    return sum("row " in x.details for x in products(function, *operands))


def check_reduced(function, operands, implementation="host", count=1, tolerance=2e-5):
    ours = jax_gemm.accelerate(function, implementation=implementation)
    assert passes(ours, *operands) == count
    actual, expected = jax.device_get(jax.jit(ours)(*operands)), on_cpu(function, *operands)
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, jax.device_get(expected))
    assert_close_trees(actual, expected, tolerance)
