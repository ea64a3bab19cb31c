"""Trains a top-2 mixture-of-experts layer with Optax, on `expert_mlp` and in plain JAX.

Prints the time and the peak memory of a step for both, and checks that their losses agree.
"""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_gemm

Experts = Callable[..., jax.Array]
Weights = dict[str, jax.Array]
CHOSEN = 2
STEPS = 12
OPTIMISER = optax.adam(1e-3)


def by_hand(
    tokens: jax.Array, up: jax.Array, down: jax.Array, experts: jax.Array, shares: jax.Array
) -> jax.Array:
    """Sorts the tokens by expert, so that each expert's rows are one group."""
    order, sizes = jnp.argsort(experts.ravel()), jnp.bincount(experts.ravel(), length=len(up))
    hidden = jax.nn.gelu(jax.lax.ragged_dot(tokens[order // CHOSEN], up, sizes))
    answers = jax.lax.ragged_dot(hidden, down, sizes)[jnp.argsort(order)]
    return (answers.reshape(*experts.shape, -1) * shares[..., None]).sum(axis=1)


def layer(mlp: Experts, weights: Weights, tokens: jax.Array) -> jax.Array:
    scores, experts = jax.lax.top_k(tokens.astype("float32") @ weights["router"], CHOSEN)
    up, down = (weights[name].astype(tokens.dtype) for name in ("up", "down"))
    return mlp(tokens, up, down, experts, jax.nn.softmax(scores))


def step(mlp: Experts, weights: Weights, state: Any, tokens: jax.Array) -> Any:
    def loss(weights: Weights) -> jax.Array:
        return jnp.mean((layer(mlp, weights, tokens) - jnp.sin(tokens)) ** 2)

    value, gradients = jax.value_and_grad(loss)(weights)
    updates, state = OPTIMISER.update(gradients, state)
    return optax.apply_updates(weights, updates), state, value


def train(name: str, mlp: Experts, weights: Weights, tokens: jax.Array) -> np.ndarray:
    state = OPTIMISER.init(weights)
    compiled = jax.jit(functools.partial(step, mlp)).lower(weights, state, tokens).compile()
    losses, seconds = [], []
    for _ in range(STEPS):
        start = time.perf_counter()
        weights, state, loss = jax.block_until_ready(compiled(weights, state, tokens))
        seconds.append(time.perf_counter() - start)
        losses.append(float(loss))
    memory: Any = compiled.memory_analysis()
    peak = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    print(
        f"{name:9}{np.median(seconds) * 1e3:8.2f} ms a step, {peak / 2**20:7.1f} MiB at the peak, "
        f"loss {losses[0]:.4f} -> {losses[-1]:.4f}"
    )
    return np.array(losses)


def main() -> int:
    device = jax.devices()[0]
    # On a GPU the default takes our kernel here. On a CPU only "native" leaves XLA.
    count, experts, width, implementation = (
        (8192, 32, 1024, None) if device.platform == "gpu" else (128, 4, 32, "native")
    )
    rng = np.random.default_rng(0)
    shapes = {
        "router": (width, experts),
        "up": (experts, width, 2 * width),
        "down": (experts, 2 * width, width),
    }
    weights = {
        name: jnp.asarray(rng.standard_normal(shape, "float32") * shape[-2] ** -0.5)
        for name, shape in shapes.items()
    }
    tokens = jnp.asarray(rng.standard_normal((count, width)), "bfloat16")

    ours = functools.partial(
        jax_gemm.expert_mlp, activation=jax.nn.gelu, implementation=implementation
    )
    products = jax_gemm.explain(functools.partial(layer, ours))(weights, tokens).products
    print(f"{count} tokens of width {width}, and {experts} experts, on {device.device_kind}")
    print(f"the experts ran on: {products[0].implementation}")
    losses = train("jax_gemm", ours, weights, tokens)
    expected = train("JAX", by_hand, weights, tokens)

    agrees = np.allclose(losses, expected, rtol=0.01) and losses[-1] < losses[0]
    print("the answer is right" if agrees else "THE ANSWER IS WRONG")
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
