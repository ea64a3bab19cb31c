from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_gemm.ops.quantized import Quantized
from jax_gemm.ops.twin import twin

_matmul = twin("matmul", jnp.matmul, ("a", "b"))


def matmul(
    a: ArrayLike | Quantized,
    b: ArrayLike | Quantized,
    *,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    implementation: str | None = None,
    batch_invariant: bool = False,
) -> jax.Array:
    """`jax.numpy.matmul`, on the fastest known implementation.

    Shapes, types, errors and the other arguments are those of `jax.numpy.matmul`. An operand may
    also be a `Quantized`.

    Args:
        implementation: None takes the fastest known, XLA included. "native" takes the best of
            ours. A name, such as "cublas", "hopper" or "xla", runs exactly that, or raises a
            ValueError that says why it cannot.
        batch_invariant: Whether each element of the result must have the same bits whatever is
            computed beside it: alone, under `vmap`, in chunks or in a large batch.

    Examples:
        >>> matmul(jnp.ones((5, 2, 3)), jnp.ones(3), implementation="native")[0].tolist()
        [3.0, 3.0]
    """
    return _matmul(
        a,
        b,
        implementation=implementation,
        batch_invariant=batch_invariant,
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )
