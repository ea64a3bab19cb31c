"""One token through the layers of a model of Llama 3 8B's shape, with int4 weights."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_gemm.bench.programs import Program, Random, Rival
from jax_gemm.bench.quantised_operands import POOL, activations, in_groups, widened_groups
from jax_gemm.runtime import timing

_HEAD = 128
_QUERIES_A_KEY = 4
_ROTARY_BASE = 500_000


def _normalised(x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = x.astype("float32")
    return (wide * lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-5)).astype(x.dtype) * gain


def _rotated(x: jax.Array, position: int) -> jax.Array:
    angles = position * _ROTARY_BASE ** -(jnp.arange(0, _HEAD, 2, dtype="float32") / _HEAD)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x, 2, -1)
    halves = first * cos - second * sin, second * cos + first * sin
    return jnp.concatenate(halves, -1).astype(x.dtype)


def _attended(q: jax.Array, k: jax.Array, v: jax.Array, cache: Any) -> jax.Array:
    """The new key and value stay apart from the cache, since joining them would copy it."""
    keys, values = cache
    scores = jnp.concatenate([q @ keys.mT, (q * k).sum(-1, keepdims=True)], -1)
    shares = jax.nn.softmax(scores.astype("float32") * _HEAD**-0.5).astype(q.dtype)
    return shares[..., :-1] @ values + shares[..., -1:] * v


def _layer(widen: Callable[[Any], jax.Array], x: jax.Array, layer: Any) -> Any:
    stored, (attention_gain, mlp_gain), cache = layer
    w = {name: widen(weight) for name, weight in stored.items()}
    batch, key_heads, position, _ = cache[0].shape
    y = _normalised(x, attention_gain)
    q, k, v = ((y @ w[name]).reshape(batch, key_heads, -1, _HEAD) for name in "qkv")
    q, k = _rotated(q, position), _rotated(k, position)
    x += _attended(q, k, v, cache).reshape(x.shape) @ w["out"]
    y = _normalised(x, mlp_gain)
    return x + (jax.nn.silu(y @ w["gate"]) * (y @ w["up"])) @ w["down"], (k, v)


def _decode(widen: Callable[[Any], jax.Array], x: jax.Array, *layers: Any) -> Any:
    """The last layer's output, and each layer's new entries for the cache."""
    return lax.scan(functools.partial(_layer, widen), x, layers)


def _decode_in_int4(x: jax.Array, *layers: Any) -> Any:
    return _decode(widened_groups, x, *layers)


def _operands(random: Random, batch: int, layers: int, width: int, hidden: int, cached: int) -> Any:
    key_width = width // _QUERIES_A_KEY
    shapes = {
        **dict.fromkeys(("q", "out"), (width, width)),
        **dict.fromkeys(("k", "v"), (width, key_width)),
        **dict.fromkeys(("gate", "up"), (width, hidden)),
        "down": (hidden, width),
    }
    weights = {name: in_groups(random, jnp.int4, 128, layers, *x) for name, x in shapes.items()}
    # The codes average -1/2. With positive gains, that bias would grow from layer to layer
    # until it hid a wrong product, so the gains have either sign.
    gains = [activations(random, layers, width) for _ in range(2)]
    cache = [activations(random, layers, batch, key_width // _HEAD, cached, _HEAD) for _ in "kv"]
    return activations(random, batch, width), weights, gains, cache


@jax.jit
def _widened(weights: Any) -> Any:
    return {name: widened_groups(weight) for name, weight in weights.items()}


@jax.jit
def _decode_in_bfloat16(x: jax.Array, *layers: Any) -> Any:
    return _decode(lambda weight: weight, x, *layers)


def _widened_beforehand(x: jax.Array, weights: Any, *rest: Any) -> tuple[timing.Call, Any]:
    call = functools.partial(_decode_in_bfloat16, x, _widened(weights), *rest)
    return call, call()


DECODING = [
    Program(
        f"int4 Llama 8B layers, one token after 512, batch {batch}",
        POOL,
        _decode_in_int4,
        _operands,
        sizes=(batch, 32, 4096, 14336, 512),
        small_sizes=(min(batch, 2), 2, 512, 256, 8),
        tolerance=0.1,  # bfloat16's roundings add up over the layers
        rivals=(Rival("XLA bf16", _widened_beforehand),),
    )
    for batch in (1, 16)
]
