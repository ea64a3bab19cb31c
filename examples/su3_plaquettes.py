"""The action of a batch of SU(3) plaquettes and its gradient, as in lattice gauge theory.

Checks both against `jnp.matmul`, and says which implementation ran.
"""

import functools
import sys
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jax_gemm

Matmul = Callable[[jax.Array, jax.Array], jax.Array]


def random_su3(rng: np.random.Generator, count: int) -> jax.Array:
    """Two orthonormal rows, and the third that makes the determinant 1."""
    u, v = rng.normal(size=(2, count, 3)) + 1j * rng.normal(size=(2, count, 3))
    u /= np.linalg.norm(u, axis=1, keepdims=True)
    v -= np.sum(u.conj() * v, axis=1, keepdims=True) * u
    v /= np.linalg.norm(v, axis=1, keepdims=True)
    return jnp.asarray(np.stack([u, v, np.cross(u, v).conj()], axis=1))


def action(matmul: Matmul, links: list[jax.Array]) -> jax.Array:
    def plaquette(u1: jax.Array, u2: jax.Array, u3: jax.Array, u4: jax.Array) -> jax.Array:
        loop = matmul(matmul(u1, u2), matmul(u4, u3).conj().T)
        return 1 - jnp.trace(loop).real / 3

    return jax.vmap(plaquette)(*links).sum()


def run(matmul: Matmul, links: list[jax.Array]) -> tuple[jax.Array, jax.Array, float]:
    """The action, its gradient, and the milliseconds that a step takes once compiled."""
    step = jax.jit(jax.value_and_grad(functools.partial(action, matmul)))
    jax.block_until_ready(step(links))
    start = time.perf_counter()
    value, gradient = jax.block_until_ready(step(links))
    return value, jnp.stack(gradient), (time.perf_counter() - start) * 1e3


def main() -> int:
    jax.config.update("jax_enable_x64", True)
    device = jax.devices()[0]
    count = 2**20 if device.platform == "gpu" else 2**12
    rng = np.random.default_rng(0)
    links = [random_su3(rng, count) for _ in range(4)]

    # On a GPU the default takes our kernel here. On a CPU only "native" leaves XLA.
    implementation = None if device.platform == "gpu" else "native"
    matmul = functools.partial(jax_gemm.matmul, implementation=implementation)
    report = jax_gemm.explain(jax.value_and_grad(functools.partial(action, matmul)))(links)
    ran = ", ".join(sorted({product.implementation for product in report.products}))

    value, gradient, ours = run(matmul, links)
    expected_value, expected_gradient, theirs = run(jnp.matmul, links)
    error = max(abs(value / expected_value - 1), abs(gradient - expected_gradient).max())
    agrees = bool(error < 1e-12)

    print(f"{count} SU(3) plaquettes in complex128 on {device.device_kind}")
    print(f"{len(report.products)} products, forward and backward, ran on: {ran}")
    print(f"mean action {value / count:.6f}")
    print(f"one step: jax_gemm {ours:.2f} ms, jnp.matmul {theirs:.2f} ms")
    print(f"{'matches' if agrees else 'DIFFERS FROM'} jnp.matmul: largest error {error:.1e}")
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
