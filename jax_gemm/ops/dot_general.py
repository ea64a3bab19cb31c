from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_gemm.ops.quantized import Quantized
from jax_gemm.ops.twin import frozen, twin

_dot_general = twin("dot_general", lax.dot_general, ("lhs", "rhs"))


def dot_general(
    lhs: ArrayLike | Quantized,
    rhs: ArrayLike | Quantized,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
    implementation: str | None = None,
    batch_invariant: bool = False,
    **options: Any,
) -> jax.Array:
    """`jax.lax.dot_general`, on the fastest known implementation. Fits Flax's `dot_general=`.

    Args:
        implementation, batch_invariant: As for `matmul`.
        options: Keywords that a newer JAX has added. Only XLA runs a product that uses one.

    Examples:
        >>> x = jax.numpy.arange(3.0)
        >>> dot_general(x, x, (((0,), (0,)), ((), ())), implementation="native").item()
        5.0
    """
    return _dot_general(
        lhs,
        rhs,
        implementation=implementation,
        batch_invariant=batch_invariant,
        dimension_numbers=frozen(dimension_numbers),
        precision=frozen(precision),
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
        **options,
    )
