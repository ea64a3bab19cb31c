"""Quantised operands whose products are exact, and checks that a kernel read their codes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from accelerate_support import details
from support import assert_same, integers, on_cpu, run_poisoned, spec, widened

import jax_gemm
from jax_gemm import Quantized
from jax_gemm.model.narrow import CODES


def every_code(dtype):
    return np.arange(2 ** CODES[dtype].bits, dtype="uint8").view(jnp.dtype(dtype))


def blocks_of(shape, block):
    """A size of 0 in `block` is the whole axis."""
    return tuple(size // (each or size) for size, each in zip(shape, block, strict=True))


def exact_quantized(shape, dtype, block, scale_dtype="bfloat16", zero_dtype=None, seed=0):
    """Its scales are powers of two, and its weights have few enough bits to be summed exactly."""
    rng, counts = np.random.default_rng([seed, *shape]), blocks_of(shape, block)
    codes = every_code(dtype)
    if CODES[dtype].exponent_bits:
        codes = codes[np.isin(widened(codes), np.arange(-16, 16.5, 0.5))]
    scales = rng.choice([-1, 0.5, 1, 2], counts).astype(jnp.dtype(scale_dtype))
    zero_points = zero_dtype and rng.integers(0, 8, counts).astype(jnp.dtype(zero_dtype))
    return Quantized(rng.choice(codes, shape), scales, zero_points)


def quantized_spec(shape, dtype, block, scale_dtype="bfloat16", zero_dtype=None):
    counts = blocks_of(shape, block)
    zero_points = zero_dtype and spec(zero_dtype, *counts)
    return Quantized(spec(dtype, *shape), spec(scale_dtype, *counts), zero_points)


def unrounded(operand):
    """In float64, by NumPy alone."""
    if not isinstance(operand, Quantized):
        return widened(operand)

    def whole(part):
        part = np.asarray(part).astype("float64")
        for axis, size in enumerate(operand.shape):
            part = part.repeat(size // part.shape[axis], axis)
        return part

    zero_points = 0 if operand.zero_points is None else whole(operand.zero_points)
    return (whole(operand.values) - zero_points) * whole(operand.scales)


def codes_read(function, *operands):
    """For each product, the number of operands that its kernel reads as codes."""
    return [each.count("reads the ") for each in details(function, *operands)]


def run_on_codes(function, *operands, count=1):
    assert codes_read(function, *operands) == [count]
    return run_poisoned(function, *operands)


def check_narrow(implementation, subscripts, a, b, out_dtype="float32", count=1):
    """Holds a product with a quantised operand to float64's result, exactly."""
    options = {"implementation": implementation, "preferred_element_type": out_dtype}
    actual = run_on_codes(
        functools.partial(jax_gemm.einsum, subscripts, **options), a, b, count=count
    )
    expected = np.einsum(subscripts, unrounded(a), unrounded(b), optimize=True)
    assert_same(actual, expected.astype(jnp.dtype(out_dtype)))


def check_weights(implementation, m, n, k, dtype, block, layout="kn", wide="bfloat16", **types):
    """`block` is along k and then n, whatever the `layout`."""
    order = slice(None, None, 1 if layout == "kn" else -1)
    weights = exact_quantized((k, n)[order], dtype, block[order], **{"scale_dtype": wide, **types})
    out_dtype = wide if m % 2 else "float32"
    check_narrow(implementation, f"mk,{layout}->mn", integers((m, k), wide), weights, out_dtype)


def assert_as_accurate_as_plain_code(actual, a, b):
    """Which at best rounds each operand to its type, or TF32, and then only the exact product."""
    bits = jnp.finfo(a.dtype)
    rounded = functools.partial(
        jax.lax.reduce_precision, exponent_bits=8, mantissa_bits=min(bits.nmant, 10)
    )
    plain = np.matmul(*(on_cpu(rounded, unrounded(x)) for x in (a, b))).astype(actual.dtype)
    own, theirs = (
        np.linalg.norm(widened(x) - unrounded(a) @ unrounded(b)) for x in (actual, plain)
    )
    assert own <= 1.1 * theirs
