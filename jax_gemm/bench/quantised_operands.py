"""Random quantised operands, and plain JAX that widens them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_gemm.bench.context import indices
from jax_gemm.bench.programs import Random

POOL = "float32"  # the type to draw in: codes come from low bits, and bfloat16 has too few
BLOCK = 128
_FP8_SPREAD = 64  # so that the largest draw comes near the type's limit, 448


def activations(random: Random, *shape: int) -> jax.Array:
    return random(*shape).astype("bfloat16")


def _values_of(dtype: Any) -> np.ndarray:
    bits = jax.dtypes.itemsize_bits(dtype)
    return np.arange(2**bits, dtype="uint8").view(dtype).astype("float32")


def codes(random: Random, dtype: Any, *shape: int) -> jax.Array:
    """Uniform over a type that has only finite values."""
    values = _values_of(dtype)
    chosen = indices(random, int(np.prod(shape)), len(values))
    return jnp.asarray(values)[chosen].reshape(shape).astype(dtype)


def _scales(random: Random, typical: float, *shape: int) -> jax.Array:
    return typical * jnp.exp(random(*shape, scale=0.25))


def in_groups(random: Random, dtype: Any, group: int, *shape: int) -> tuple[jax.Array, jax.Array]:
    """Codes [..., K, N] and scales [..., K / group, N], which keep activations near their size."""
    *stack, k, n = shape
    scales = _scales(random, k**-0.5 / float(_values_of(dtype).std()), *stack, k // group, n)
    return codes(random, dtype, *shape), scales.astype("bfloat16")


def in_blocks(random: Random, block_rows: int, *shape: int) -> tuple[jax.Array, jax.Array]:
    """Gaussian fp8 [..., rows, K], and a float32 scale for each block of it."""
    *stack, rows, k = shape
    scales = _scales(random, 1 / _FP8_SPREAD, *stack, rows // block_rows, k // BLOCK)
    return random(*shape, scale=_FP8_SPREAD).astype(jnp.float8_e4m3fn), scales


def widened_groups(weights: Any, dtype: str = "bfloat16") -> jax.Array:
    """Of codes and scales as `in_groups` gives them, and perhaps zero points."""
    w, scales, *zero_points = (x.astype(dtype) for x in weights)
    groups = w.reshape(*scales.shape[:-1], -1, w.shape[-1])
    if zero_points:
        groups -= zero_points[0][..., None, :]
    return (groups * scales[..., None, :]).reshape(w.shape)


def widened_blocks(operand: Any, dtype: str) -> jax.Array:
    values, scales = (x.astype(jnp.promote_types(dtype, "float32")) for x in operand)
    block_rows = values.shape[-2] // scales.shape[-2]
    return (values * jnp.repeat(jnp.repeat(scales, BLOCK, -1), block_rows, -2)).astype(dtype)
