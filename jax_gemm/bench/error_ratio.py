"""Compares the error of a program's result with that of plain JAX's, against float64."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

LIMIT = 1.1
_SAMPLED_ROWS = 512


def error_ratio(
    exact_rows: Callable[..., jax.Array], ours: jax.Array, plain: jax.Array, *operands: Any
) -> jax.Array:
    """Our RMS error over XLA's, on whole rows from the first to the last. It needs x64."""
    rows = np.linspace(0, len(plain) - 1, min(len(plain), _SAMPLED_ROWS)).round().astype("int32")
    exact = exact_rows(rows, *operands)
    own, xla = (jnp.linalg.norm(x[rows].astype("float64") - exact) for x in (ours, plain))
    return own / xla
