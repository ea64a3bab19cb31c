"""Holds a sample of a result to NumPy's."""

import jax.numpy as jnp
import numpy as np


def is_correct(
    a: np.ndarray, b: np.ndarray, c: np.ndarray, *, tf32: bool = False, half_sums: bool = False
) -> bool:
    """Whether each element is within the rounding of its sum, and of itself, of float64's."""
    if not jnp.issubdtype(c.dtype, jnp.inexact):
        return bool((c == a @ b).all())
    out_epsilon = float(jnp.finfo(c.dtype).eps)
    least = float(jnp.finfo(c.dtype).smallest_subnormal)
    wide = np.complex128 if np.iscomplexobj(c) else np.float64
    a, b, c = (x.astype(wide) for x in (a, b, c))
    k = a.shape[-1]
    with np.errstate(invalid="ignore"):
        exact = a @ b
        in_sum = ((k + 2) * min(out_epsilon, 2.0**-23) + tf32 * 2.0**-9) * (np.abs(a) @ np.abs(b))
        if half_sums:  # the worst case would pass anything, so this is for terms of random sign
            in_sum = 2.0**-9 * np.sqrt(k * (a**2 @ b**2))
        close = np.abs(c - exact) <= in_sum + out_epsilon * np.abs(exact) + least
    # NumPy's complex product has its own way to reach inf or NaN.
    alike = ~np.isfinite(c) if np.iscomplexobj(c) else c == exact
    return bool(np.where(np.isfinite(exact), close, alike).all())
