"""Marks an array as the widened form of narrow values, so that a kernel can read those instead.

The primitive gives its first operand back. A product looks through it when it is lowered, as it
does through a transposition, and XLA then drops whichever form nothing reads.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, mlir

from jax_gemm import _compat
from jax_gemm.lowering.arithmetic import sum_type
from jax_gemm.lowering.loop_fusion import WIDENED

widened_p = core.Primitive(WIDENED)


def mark_widened(wide: jax.Array, *parts: jax.Array | None) -> jax.Array:
    """`wide`, which the caller vouches to be `(values - zero_points) * scales`, perhaps rounded.

    The parts are the values, then any scales, then any zero points, shaped as in a `Quantized`.
    """
    return widened_p.bind(wide, *(x for x in parts if x is not None))


def dequantized(
    dtype: Any, values: jax.Array, scales: jax.Array | None = None, zero_points: Any = None
) -> jax.Array:
    # At least 32 bits, so that it rounds once, and the scales' gradient is not summed in 16.
    wide, shape = sum_type(dtype), values.shape
    values = lax.convert_element_type(values, wide)
    if zero_points is not None:
        values -= over_blocks(lax.convert_element_type(zero_points, wide), shape)
    if scales is not None:
        values *= over_blocks(lax.convert_element_type(scales, wide), shape)
    return values.astype(dtype)


def over_blocks(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Repeats each element over its block, so that the result broadcasts to `shape`."""
    for axis, size in enumerate(shape):
        if (count := array.shape[axis]) not in (1, size):
            # Unlike `jnp.repeat`, these keep an explicit sharding.
            repeats = (*array.shape[: axis + 1], size // count, *array.shape[axis + 1 :])
            repeated = jnp.broadcast_to(jnp.expand_dims(array, axis + 1), repeats)
            array = lax.collapse(repeated, axis, axis + 2)
    return array


def _lower(ctx: Any, *operands: Any) -> list[Any]:
    return [_compat.first_through_call(ctx, WIDENED, operands)]


def _batch(_: Any, operands: Sequence[Any], axes: Sequence[int | None]) -> Any:
    if axes[0] is None or axes[1] is None:  # the values no longer have its shape
        return operands[0], axes[0]
    pairs = zip(operands, axes, strict=True)
    moved = (jnp.expand_dims(x, 0) if at is None else jnp.moveaxis(x, at, 0) for x, at in pairs)
    return widened_p.bind(*moved), 0


def _transpose(cotangent: Any, _: Any, *parts: Any) -> list[Any]:
    return [cotangent, *[None] * len(parts)]


widened_p.def_abstract_eval(lambda wide, *_: wide)
widened_p.def_impl(lambda wide, *_: wide)
ad.primitive_jvps[widened_p] = lambda primals, tangents: (widened_p.bind(*primals), tangents[0])
ad.primitive_transposes[widened_p] = _transpose
_compat.register_batching_rule(widened_p, _batch)
_compat.register_partitioning(widened_p, lambda wide, *_: wide)
mlir.register_lowering(widened_p, _lower, cacheable=False)
