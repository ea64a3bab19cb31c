"""Marks an array as the widened form of narrow values, so that a kernel can read those instead.

The primitive gives its first operand back. A product looks through it when it is lowered, as it
does through a transposition, and XLA then drops whichever form nothing reads.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, mlir

from jax_gemm import _compat
from jax_gemm.lowering.loop_fusion import WIDENED

widened_p = core.Primitive(WIDENED)


def mark_widened(wide: jax.Array, *parts: jax.Array | None) -> jax.Array:
    """`wide`, which the caller vouches to be `(values - zero_points) * scales`, perhaps rounded.

    The parts are the values, then any scales, then any zero points, shaped as in a `Quantized`.
    """
    return widened_p.bind(wide, *(x for x in parts if x is not None))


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
