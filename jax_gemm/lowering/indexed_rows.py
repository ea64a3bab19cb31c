"""Moves of whole rows by an index that is known to be in range."""

import jax
import jax.numpy as jnp
from jax import lax


def rows_at(array: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.asarray(array).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def inverted(order: jax.Array) -> jax.Array:
    """The permutation that undoes this one, as int32."""
    places = jnp.zeros_like(order, "int32")
    return places.at[order].set(lax.iota("int32", order.shape[0]), unique_indices=True)


def permuted(array: jax.Array, order: jax.Array) -> jax.Array:
    return array.at[order].get(unique_indices=True, mode="promise_in_bounds")


def unpermuted(array: jax.Array, order: jax.Array) -> jax.Array:
    """Undoes `permuted`. XLA gathers rows much faster than it scatters them."""
    return permuted(array, inverted(order))
