"""A Flax transformer whose layers are scanned and rematerialised, for the benchmark."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen

_LAYERS = 4
_HEADS = 8


class _Layer(linen.Module):
    @linen.compact
    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        types: Any = {"dtype": x.dtype, "param_dtype": x.dtype}
        attention = linen.MultiHeadAttention(_HEADS, use_bias=False, **types)
        mask = linen.make_causal_mask(jnp.ones(x.shape[:2]), dtype=bool)
        x += attention(linen.LayerNorm(**types)(x), mask=mask)
        hidden = linen.Dense(4 * x.shape[-1], **types)(linen.LayerNorm(**types)(x))
        return x + linen.Dense(x.shape[-1], **types)(linen.gelu(hidden)), None


class Transformer(linen.Module):
    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        layers = linen.scan(
            linen.remat(_Layer, prevent_cse=False),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=_LAYERS,
        )
        return layers()(x, None)[0]
