"""Rounds an array to a `Quantized`."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_gemm.lowering.arithmetic import sum_type
from jax_gemm.lowering.widened import over_blocks
from jax_gemm.ops import operands
from jax_gemm.ops.quantized import INTEGER_TYPES, SCALE_TYPES, VALUE_TYPES, Quantized


def quantize(
    x: ArrayLike, dtype: DTypeLike, block: Sequence[int], *, zero_points: bool = False
) -> Quantized:
    """The `Quantized` nearest to `x`, with the least scales that cover each block's range.

    The scales have the type of `x`. A block that holds an inf or a NaN becomes NaN. No gradient
    passes through it.

    Args:
        dtype: The values' type, as `Quantized` lists them.
        block: The size of a block along each axis, which must divide the size of `x`.
        zero_points: Whether to spread integer values over each block's own range, widened to hold
            zero. Without that, an unsigned type rounds negative numbers to zero.

    Examples:
        >>> weights = quantize(jnp.array([[0.9, -2.0, 70.0, 21.0]]), "int4", (1, 2))
        >>> weights.values.astype(int).tolist(), weights.scales.tolist()
        ([[4, -8, 7, 2]], [[0.25, 10.0]])
    """
    x = operands.as_array("quantize", "x", x)
    if (given := jnp.result_type(x).name) not in SCALE_TYPES:
        raise TypeError(
            f"quantize: x has the type {given}, but must be one of {', '.join(SCALE_TYPES)}."
        )
    if not isinstance(zero_points, bool):
        raise TypeError(f"quantize: zero_points is {zero_points!r}, not True or False.")
    name = _type_name(dtype)
    if zero_points and name not in INTEGER_TYPES:
        raise ValueError(f"quantize: zero_points needs an integer dtype, not {name}.")
    quantized: Quantized = _nearest(x, name, _checked_block(block, np.shape(x)), zero_points)
    return quantized


def _type_name(dtype: Any) -> str:
    try:
        name = jnp.dtype(dtype).name
    except TypeError:
        name = repr(dtype)
    if name not in VALUE_TYPES:
        raise TypeError(f"quantize: dtype is {name}, but must be one of {', '.join(VALUE_TYPES)}.")
    return name


def _checked_block(block: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    try:
        sides = tuple(map(operator.index, block))
    except TypeError:
        raise TypeError(f"quantize: block is {block!r}, not a sequence of integers.") from None
    if len(sides) != len(shape):
        raise ValueError(f"quantize: block is {sides}, but needs a size for each axis of {shape}.")
    for axis, (side, size) in enumerate(zip(sides, shape, strict=True)):
        if side < 1 or size % side:
            raise ValueError(
                f"quantize: block is {sides}, but blocks of {side} do not fit along axis {axis} of "
                f"x, whose shape is {shape}."
            )
    return sides


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _nearest(x: jax.Array, dtype: str, block: tuple[int, ...], has_zero_points: bool) -> Quantized:
    is_integer, wide = dtype in INTEGER_TYPES, lax.stop_gradient(x).astype(sum_type(x.dtype))
    codes = jnp.iinfo(dtype) if is_integer else jnp.finfo(dtype)
    least, most = float(codes.min), float(codes.max)
    low = jnp.minimum(_of_blocks(jnp.min, wide, block), 0)
    high = jnp.maximum(_of_blocks(jnp.max, wide, block), 0)
    if has_zero_points:
        exact = high / (most - least) - low / (most - least)  # high - low could overflow
    else:
        exact = jnp.maximum(high / most, low / least) if least else high / most
    scales = _rounded_up(exact, x.dtype, max(most, -least))
    scales = jnp.where(jnp.isfinite(low) & jnp.isfinite(high), scales, np.nan)

    steps, zero_points = scales.astype(wide.dtype), None
    values = wide / over_blocks(steps, x.shape)
    values = jnp.round(values) if is_integer else values
    if has_zero_points:
        zeros = jnp.clip(jnp.round(least - low / steps), least, most)
        values, zero_points = values + over_blocks(zeros, x.shape), zeros.astype(dtype)
    return Quantized(jnp.clip(values, least, most).astype(dtype), scales, zero_points)


def _of_blocks(reduce: Callable[..., jax.Array], x: jax.Array, block: Sequence[int]) -> jax.Array:
    for axis, side in enumerate(block):
        if side == (size := x.shape[axis]):  # a reshape would lose this axis's explicit sharding
            x = reduce(x, axis, keepdims=True)
        elif side > 1:
            parts = x.reshape(*x.shape[:axis], size // side, side, *x.shape[axis + 1 :])
            x = reduce(parts, axis + 1)
    return x


def _rounded_up(scales: jax.Array, dtype: Any, largest_code: float) -> jax.Array:
    """Up, so that no value is clipped, unless the largest code would then overflow. Never zero."""
    own, wide = jnp.finfo(dtype), jnp.finfo(scales.dtype)
    scales = jnp.maximum(scales, max(float(own.smallest_subnormal), float(wide.tiny)))
    # Without the barrier, XLA may drop a cast to 16 bits that is followed by a cast back.
    nearest = lax.optimization_barrier(scales.astype(dtype))
    up = jnp.where(nearest < scales, jnp.nextafter(nearest, np.inf), nearest)
    overflows = up.astype(scales.dtype) * largest_code > float(own.max)
    return lax.optimization_barrier(jnp.where(overflows, jnp.nextafter(up, 0), up))
