"""Decodes a batch in which each row has a low-rank adapter (LoRA) of its own choice.

Plain JAX first copies every row's adapter. `gather_matmul` reads them where they lie. Checks the
states of a few steps against plain JAX's.
"""

import functools
import sys
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jax_gemm

Chosen = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
Weights = tuple[jax.Array, jax.Array, jax.Array]
RANK = 16
STEPS = 8


def decode(chosen: Chosen, weights: Weights, adapters: jax.Array, state: jax.Array) -> jax.Array:
    base, down, up = weights
    for _ in range(STEPS):
        update = chosen(chosen(state[:, None], down, adapters), up, adapters)[:, 0]
        state = jnp.tanh(state @ base + update)
    return state


def main() -> int:
    device = jax.devices()[0]
    # On a GPU the default takes our kernel here. On a CPU only "native" leaves XLA.
    rows, count, width, implementation = (
        (1024, 64, 4096, None) if device.platform == "gpu" else (16, 4, 64, "native")
    )
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> jax.Array:
        return jnp.asarray(rng.standard_normal(shape, "float32") * shape[-2] ** -0.5, "bfloat16")

    weights = normal(width, width), normal(count, width, RANK), normal(count, RANK, width)
    operands = weights, jnp.asarray(rng.integers(0, count, rows)), normal(rows, 1, width)[:, 0]

    def ours(row: jax.Array, stack: jax.Array, adapters: jax.Array) -> jax.Array:
        return jax_gemm.gather_matmul(row, stack, None, adapters, implementation=implementation)

    def plain(row: jax.Array, stack: jax.Array, adapters: jax.Array) -> jax.Array:
        return row @ stack[adapters]

    products = jax_gemm.explain(functools.partial(decode, ours))(*operands).products
    print(f"{rows} rows of width {width}, and {count} adapters, on {device.device_kind}")
    print(f"the adapters ran on: {products[0].implementation}")

    states = []
    for name, chosen in {"jax_gemm": ours, "JAX": plain}.items():
        run = jax.jit(functools.partial(decode, chosen))
        states.append(np.asarray(run(*operands), "float32"))
        start = time.perf_counter()
        run(*operands).block_until_ready()
        print(f"{name:9}{(time.perf_counter() - start) * 1e6 / STEPS:9.1f} us a step")

    error = np.linalg.norm(states[0] - states[1]) / np.linalg.norm(states[1])
    print(f"the last states differ by {error:.1e}")
    agrees = error < 0.02  # bfloat16 rounds each step by up to 0.004
    print("the answer is right" if agrees else "THE ANSWER IS WRONG")
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
