"""Gaussian-process regression in float32, with a kernel of random Fourier features.

The kernel matrix is a Gram product, and its Cholesky factor magnifies any error in it. Checks the
posterior mean against the same solve in float64, beside plain JAX at both precisions.
"""

import functools
import sys
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_factor, cho_solve

import jax_gemm

Gram = Callable[[jax.Array], jax.Array]
NOISE = 0.1
INPUTS = 4


def make_data(points: int, features: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The features of the training points, noisy observations there, and those of test points."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (points + 256, INPUTS))
    angles = x @ rng.normal(size=(INPUTS, features // 2))
    phi = np.hstack([np.cos(angles), np.sin(angles)]) / np.sqrt(features // 2)
    observed = np.sin(x.sum(axis=1)) + NOISE * rng.normal(size=len(x))
    return (
        phi[:points].astype("float32"),
        observed[:points].astype("float32"),
        phi[points:].astype("float32"),
    )


def posterior_mean(gram: Gram, phi: jax.Array, observed: jax.Array, test: jax.Array) -> jax.Array:
    covariance = gram(phi) + NOISE**2 * jnp.eye(len(phi), dtype=phi.dtype)
    weights = cho_solve(cho_factor(covariance), observed)
    return jnp.matmul(test, jnp.matmul(weights, phi, precision="highest"), precision="highest")


def plain_gram(precision: str | None) -> Gram:
    return lambda a: jnp.matmul(a, a.T, precision=precision)


def main() -> int:
    jax.config.update("jax_enable_x64", True)
    device = jax.devices()[0]
    # On a GPU the default takes our kernel here. On a CPU only "native" leaves XLA.
    points, features, implementation = (
        (4096, 16384, None) if device.platform == "gpu" else (256, 512, "native")
    )
    data = [jnp.asarray(x) for x in make_data(points, features)]
    exact = posterior_mean(plain_gram(None), *(x.astype("float64") for x in data))

    gram = functools.partial(jax_gemm.gram, precision="highest", implementation=implementation)
    (product,) = jax_gemm.explain(gram)(data[0]).products
    print(f"{points} points and {features} features in float32 on {device.device_kind}")
    print(f"the kernel matrix ran on: {product.implementation}")

    errors = {}
    for name, method in {
        "jax_gemm highest": gram,
        "JAX highest": plain_gram("highest"),
        "JAX default": plain_gram(None),
    }.items():
        solve = jax.jit(functools.partial(posterior_mean, method))
        solve(*data).block_until_ready()
        start = time.perf_counter()
        mean = solve(*data).block_until_ready()
        milliseconds = (time.perf_counter() - start) * 1e3
        errors[name] = float(jnp.linalg.norm(mean - exact) / jnp.linalg.norm(exact))
        print(f"{name:17}{milliseconds:8.2f} ms, error of the posterior mean {errors[name]:.1e}")

    agrees = errors["jax_gemm highest"] < 1e-3
    print("the answer is right" if agrees else "THE ANSWER IS WRONG")
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
