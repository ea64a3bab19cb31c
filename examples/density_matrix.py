"""Evolves the density matrix of a kicked Ising chain, in complex128.

Checks that its trace stays 1, and the final state against NumPy.
"""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jax_gemm

STEPS = 6
KICK, COUPLING, FIELD = 0.8, 0.7, 0.45


def spins_of(count: int) -> np.ndarray:
    """For each basis state, whether each spin is up (1) or down (-1)."""
    return 1 - 2 * (np.arange(2**count)[:, None] >> np.arange(count) & 1)


def floquet_operator(spins: np.ndarray) -> np.ndarray:
    """One period: a kick turns every spin about x, and then neighbours interact."""
    turn = np.array([[np.cos(KICK), -1j * np.sin(KICK)], [-1j * np.sin(KICK), np.cos(KICK)]])
    fields = FIELD * np.random.default_rng(0).uniform(size=spins.shape[1])
    energies = COUPLING * (spins[:, 1:] * spins[:, :-1]).sum(1) + spins @ fields
    return np.exp(-1j * energies)[:, None] * functools.reduce(np.kron, [turn] * spins.shape[1])


def random_mixture(size: int, states: int = 8) -> np.ndarray:
    real, imaginary = np.random.default_rng(1).normal(size=(2, size, states))
    vectors = real + 1j * imaginary
    return vectors @ vectors.conj().T / np.linalg.norm(vectors) ** 2


def evolve(rho: Any, period: Any, adjoint: Any) -> Any:
    """Plain code, for NumPy and for JAX."""
    for _ in range(STEPS):
        rho = period @ rho @ adjoint
    return rho


def timed(function: Callable[..., jax.Array], *operands: jax.Array) -> tuple[np.ndarray, float]:
    """The result, and the milliseconds that it takes once compiled."""
    compiled = jax.jit(function)
    compiled(*operands).block_until_ready()
    start = time.perf_counter()
    result = compiled(*operands).block_until_ready()
    milliseconds = (time.perf_counter() - start) * 1e3
    return np.asarray(result), milliseconds


def main() -> int:
    jax.config.update("jax_enable_x64", True)
    device = jax.devices()[0]
    # On a GPU the default takes our kernel here. On a CPU only "native" leaves XLA.
    count, implementation = (11, None) if device.platform == "gpu" else (6, "native")
    spins = spins_of(count)
    period = floquet_operator(spins)
    operands = random_mixture(2**count), period, period.conj().T
    on_device = jax.device_put(operands)

    accelerated = jax_gemm.accelerate(evolve, implementation=implementation)
    ran = sorted({x.implementation for x in jax_gemm.explain(accelerated)(*on_device).products})
    (rho, ours), (_, theirs) = (timed(x, *on_device) for x in (accelerated, evolve))
    expected = evolve(*operands)
    drift = abs(np.trace(rho) - 1)
    distance = np.linalg.norm(rho - expected) / np.linalg.norm(expected)
    agrees = max(drift, distance) < 1e-13

    print(f"{count} spins, so {len(rho)}x{len(rho)} in complex128, on {device.device_kind}")
    print(f"the products ran on: {', '.join(ran)}")
    print(f"{STEPS} periods: jax_gemm {ours:.2f} ms, plain JAX {theirs:.2f} ms")
    magnetisation = rho.diagonal().real @ spins.mean(1)
    print(f"the magnetisation is {magnetisation:.4f}, and the trace moved by {drift:.1e}")
    print(f"relative distance from NumPy's state {distance:.1e}")
    print("the answer is right" if agrees else "THE ANSWER IS WRONG")
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
