"""What the tests of `accelerate` share."""

import jax
import numpy as np
from support import gaussian, lowered_text, on_cpu, operations, widened

import jax_gemm


def native(function, implementation="native", **options):
    return jax_gemm.accelerate(function, implementation=implementation, **options)


def products(function, *operands):
    return jax_gemm.explain(function)(*operands).products


def details(function, *operands):
    return [product.details for product in products(function, *operands)]


def on_hopper(function, *operands):
    """The operations that are left in the program. Needs the `target` fixture."""
    return operations(lowered_text(function, *operands))


def normal(dtype, *shapes):
    """Scaled so that a product of the first two is of the order of 1."""
    first, *rest = (gaussian(shape, dtype, seed) for seed, shape in enumerate(shapes))
    return (first * shapes[0][-1] ** -0.5).astype(first.dtype), *rest


def assert_close_trees(actual, expected, tolerance=1e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for own, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert own.shape == theirs.shape
        np.testing.assert_allclose(widened(own), widened(theirs), rtol=tolerance, atol=tolerance)


def check(function, *operands, implementation="native", tolerance=1e-5, fused=None):
    """Holds the accelerated function to the plain one on the CPU, and counts its epilogues."""
    ours = native(function, implementation)
    actual, expected = jax.jit(ours)(*operands), on_cpu(function, *operands)
    assert [x.dtype for x in jax.tree.leaves(actual)] == [
        x.dtype for x in jax.tree.leaves(expected)
    ]
    assert_close_trees(actual, expected, tolerance)
    listed = products(ours, *operands)
    assert listed and all(product.implementation != "xla" for product in listed)
    if fused is not None:
        assert sum("fused" in product.details for product in listed) == fused
