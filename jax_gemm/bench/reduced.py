"""Programs that compute a huge product only to reduce it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_gemm.bench.context import indices
from jax_gemm.bench.programs import Program, Random
from jax_gemm.cross_entropy import linear_cross_entropy


def _distances(x: jax.Array, y: jax.Array, precision: str | None = None) -> jax.Array:
    product = jnp.matmul(x, y.T, precision=precision, preferred_element_type="float32")
    return (x * x).sum(1)[:, None] - 2 * product + (y * y).sum(1)


def _nearest(x: jax.Array, centres: jax.Array, _: jax.Array) -> jax.Array:
    return _distances(x, centres).argmin(1)


def _sinkhorn_step(x: jax.Array, y: jax.Array, potential: jax.Array) -> jax.Array:
    return jax.nn.logsumexp(potential - _distances(x, y, "highest") / 8, 1)


def _kernel_by_vector(x: jax.Array, y: jax.Array, v: jax.Array) -> jax.Array:
    return jnp.matmul(jnp.exp(-_distances(x, y, "highest") / 2), v, precision="highest")


def _points(random: Random, m: int, n: int, k: int) -> Any:
    return random(m, k), random(n, k), random(n)


def _cross_entropy(x: jax.Array, w: jax.Array, labels: jax.Array) -> jax.Array:
    logits = jnp.matmul(x, w, preferred_element_type="float32")
    picked = jnp.take_along_axis(logits, labels[:, None], 1)[:, 0]
    return (jax.nn.logsumexp(logits, 1) - picked).mean()


def _last_layer(random: Random, rows: int, words: int, width: int) -> Any:
    return random(rows, width, scale=1 / 32), random(width, words), indices(random, rows, words)


def _in_chunks(x: jax.Array, w: jax.Array, labels: jax.Array) -> jax.Array:
    return linear_cross_entropy(x, w, labels).mean()


def _row(
    kind: str,
    dtype: str,
    function: Callable[..., Any],
    operands: Callable[..., Any],
    sizes: tuple[int, int, int],
    tolerance: float,
    by_our_api: Callable[..., Any] | None = None,
) -> Program:
    name, small = "{}, {}x{}x{}".format(kind, *sizes), (24, 40, 8)
    return Program(name, dtype, function, operands, sizes, small, tolerance, by_our_api=by_our_api)


_LAST_LAYER = 16384, 128256, 2048
_WITH_GRADIENTS = (
    "bfloat16",
    jax.value_and_grad(_cross_entropy, (0, 1)),
    _last_layer,
    _LAST_LAYER,
    0.01,
)

REDUCED = [
    # TF32 settles a few near ties otherwise, and each of those gives quite another index.
    _row("f32 nearest centre", "float32", _nearest, _points, (2**20, 4096, 64), 0.1),
    _row("bf16 nearest centre", "bfloat16", _nearest, _points, (2**20, 4096, 128), 0.1),
    _row("f32 highest Sinkhorn step", "float32", _sinkhorn_step, _points, (65536, 65536, 32), 1e-5),
    _row(
        "f32 highest kernel by vector",
        "float32",
        _kernel_by_vector,
        _points,
        (65536, 65536, 8),
        1e-4,
    ),
    _row("bf16 cross-entropy", "bfloat16", _cross_entropy, _last_layer, _LAST_LAYER, 1e-4),
    _row("bf16 cross-entropy with gradients", *_WITH_GRADIENTS),
    _row(
        "bf16 linear_cross_entropy with gradients",
        *_WITH_GRADIENTS,
        jax.value_and_grad(_in_chunks, (0, 1)),
    ),
]
