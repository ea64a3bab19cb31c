"""Mixture-of-experts layers.

XLA cannot hold these, so each stands beside the same layer with no `accelerate`: on our
`ragged_dot`, among XLA's own gathers and scatters.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_gemm.bench import torch_rivals
from jax_gemm.bench.programs import Program, Random
from jax_gemm.experts import expert_mlp
from jax_gemm.ops.ragged_dot import ragged_dot

Layer = Callable[..., jax.Array]
_CHOSEN = 8


def _sorted(experts: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    flat = experts.ravel()
    return jnp.argsort(flat), jnp.bincount(flat, length=count).astype("int32")


def _routed(product: Layer, x: Any, logits: Any, gate: Any, up: Any, down: Any) -> Any:
    """With its own router, and the inverse permutation for the sum."""
    scores, experts = lax.top_k(logits, _CHOSEN)
    order, sizes = _sorted(experts, len(gate))
    rows = jnp.take(x / 32, order // _CHOSEN, axis=0)
    y = product(jax.nn.silu(product(rows, gate, sizes)) * product(rows, up, sizes), down, sizes)
    y = jnp.take(y, jnp.argsort(order), axis=0).reshape(len(x), _CHOSEN, -1)
    return jnp.einsum("tkd,tk->td", y, jax.nn.softmax(scores).astype(x.dtype))


def _routed_operands(random: Random, tokens: int, count: int, width: int, hidden: int) -> Any:
    stacks = [random(count, *x) for x in ((width, hidden), (width, hidden), (hidden, width))]
    return random(tokens, width), random(tokens, count).astype("float32"), *stacks


def _scattering(product: Layer, x: Any, w_in: Any, w_out: Any, weights: Any, experts: Any) -> Any:
    """With one weight for gate and up, and a scatter-add for the sum."""
    order, sizes = _sorted(experts, len(w_in))
    tokens = order // experts.shape[1]
    gate, up = jnp.split(product(x[tokens], w_in, sizes), 2, 1)
    y = product(jax.nn.silu(gate) * up, w_out, sizes) * weights.ravel()[order, None]
    return jnp.zeros_like(x).at[tokens].add(y)


def _whole(x: Any, w_in: Any, w_out: Any, weights: Any, experts: Any) -> jax.Array:
    return expert_mlp(x, w_in, w_out, experts, weights)


def _operands(random: Random, tokens: int, count: int, width: int, hidden: int) -> Any:
    shapes = (width, 2 * hidden), (hidden, width)
    stacks = (random(count, *x, scale=x[0] ** -0.5) for x in shapes)
    scores, experts = lax.top_k(random(tokens, count), _CHOSEN)
    return random(tokens, width), *stacks, jax.nn.softmax(scores), experts


def _gradients(layer: Layer, count: int) -> Callable[..., Any]:
    return jax.grad(lambda *x: (layer(*x).astype("float32") ** 2).mean(), range(count))


def _row(kind: str, tokens: int, trains: bool = False) -> Program:
    layer, operands = (_routed, _routed_operands) if kind == "routed" else (_scattering, _operands)
    alone, ours = (functools.partial(layer, x) for x in (ragged_dot, lax.ragged_dot))
    is_ours = kind == "expert_mlp"
    functions: list[Any] = [alone, _whole if is_ours else ours]
    if trains:
        functions = [_gradients(x, 5 if kind == "routed" else 4) for x in functions]

    def operations(tokens: int, _: int, width: int, hidden: int) -> int:
        return (3 if trains else 1) * 6 * tokens * _CHOSEN * width * hidden

    return Program(
        f"{kind}{' with gradients' * trains}, {tokens} token{'s' * (tokens > 1)}",
        *("bfloat16", functions[0], operands, (tokens, 64, 2048, 768), (6, 9, 16, 8), 0.03),
        operations=operations,
        rivals=(torch_rivals.expert_layer(trains),) * is_ours,
        by_our_api=functions[1],
    )


LAYERS = [
    *(_row(x, 16384, y) for x in ("routed", "scatter-add", "expert_mlp") for y in (False, True)),
    *(_row("expert_mlp", tokens) for tokens in (1024, 64, 1)),
]
