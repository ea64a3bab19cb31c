"""Trains a top-2 mixture-of-experts layer with Optax, on `ragged_dot` and on JAX's own.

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

Product = Callable[..., jax.Array]
Weights = dict[str, jax.Array]
CHOSEN = 2
STEPS = 12
OPTIMISER = optax.adam(1e-3)


def layer(product: Product, weights: Weights, tokens: jax.Array) -> jax.Array:
    """Sorts the tokens by expert, so that each expert's rows are one group."""
    scores, experts = jax.lax.top_k(tokens.astype("float32") @ weights["router"], CHOSEN)
    order = jnp.argsort(experts.ravel())
    sizes = jnp.bincount(experts.ravel(), length=len(weights["up"]))
    up, down = (weights[name].astype(tokens.dtype) for name in ("up", "down"))
    rows = product(jax.nn.gelu(product(tokens[order // CHOSEN], up, sizes)), down, sizes)
    answers = rows.at[jnp.argsort(order)].get(unique_indices=True).reshape(*experts.shape, -1)
    return (answers * jax.nn.softmax(scores)[..., None]).sum(axis=1)


def step(product: Product, weights: Weights, state: Any, tokens: jax.Array) -> Any:
    def loss(weights: Weights) -> jax.Array:
        return jnp.mean((layer(product, weights, tokens) - jnp.sin(tokens)) ** 2)

    value, gradients = jax.value_and_grad(loss)(weights)
    updates, state = OPTIMISER.update(gradients, state)
    return optax.apply_updates(weights, updates), state, value


def train(name: str, product: Product, weights: Weights, tokens: jax.Array) -> np.ndarray:
    state = OPTIMISER.init(weights)
    compiled = jax.jit(functools.partial(step, product)).lower(weights, state, tokens).compile()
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

    ours = functools.partial(jax_gemm.ragged_dot, implementation=implementation)
    products = jax_gemm.explain(functools.partial(layer, ours))(weights, tokens).products
    print(f"{count} tokens of width {width}, and {experts} experts, on {device.device_kind}")
    print(f"the experts ran on: {products[0].implementation}")
    losses = train("jax_gemm", ours, weights, tokens)
    expected = train("JAX", jax.lax.ragged_dot, weights, tokens)

    agrees = np.allclose(losses, expected, rtol=0.01) and losses[-1] < losses[0]
    print("the answer is right" if agrees else "THE ANSWER IS WRONG")
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
