"""Simulates a brickwork circuit of random two-qubit gates on a complex64 state vector.

Checks the final state against `jnp.einsum`, and that undoing the circuit gives back |0...0>.
"""

import functools
import sys
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jax_gemm

Einsum = Callable[..., jax.Array]
LAYERS = 4


def brickwork(qubits: int) -> list[int]:
    """The first qubit of each gate."""
    return [first for layer in range(LAYERS) for first in range(layer % 2, qubits - 1, 2)]


def random_unitaries(count: int) -> jax.Array:
    real, imaginary = np.random.default_rng(0).normal(size=(2, count, 4, 4))
    return jnp.asarray(np.linalg.qr(real + 1j * imaginary)[0], "complex64")


def simulate(einsum: Einsum, places: list[int], gates: jax.Array, state: jax.Array) -> jax.Array:
    for first, gate in zip(places, gates, strict=True):
        state = einsum("ij,ajb->aib", gate, state.reshape(2**first, 4, -1), precision="highest")
    return state.ravel()


def timed(circuit: Callable[..., jax.Array], *operands: jax.Array) -> tuple[jax.Array, float]:
    """The result, and the milliseconds that it takes once compiled."""
    compiled = jax.jit(circuit)
    compiled(*operands).block_until_ready()
    start = time.perf_counter()
    result = compiled(*operands).block_until_ready()
    return result, (time.perf_counter() - start) * 1e3


def main() -> int:
    device = jax.devices()[0]
    # On a GPU the default takes our kernel here. On a CPU only "native" leaves XLA.
    qubits, implementation = (24, None) if device.platform == "gpu" else (12, "native")
    einsum = functools.partial(jax_gemm.einsum, implementation=implementation)
    places = brickwork(qubits)
    gates, zero = random_unitaries(len(places)), jnp.zeros(2**qubits, "complex64").at[0].set(1)

    circuit = functools.partial(simulate, einsum, places)
    ran = sorted({x.implementation for x in jax_gemm.explain(circuit)(gates, zero).products})
    state, ours = timed(circuit, gates, zero)
    expected, theirs = timed(functools.partial(simulate, jnp.einsum, places), gates, zero)
    undo = jax.jit(functools.partial(simulate, einsum, places[::-1]))
    returned = undo(gates[::-1].conj().mT, state)
    errors = [float(jnp.linalg.norm(x)) for x in (state - expected, returned - zero)]
    agrees = max(errors) < 1e-5

    print(f"{qubits} qubits and {len(places)} gates in complex64 on {device.device_kind}")
    print(f"the gates ran on: {', '.join(ran)}")
    print(f"the circuit: jax_gemm {ours:.2f} ms, jnp.einsum {theirs:.2f} ms")
    print(f"distance from jnp.einsum's state {errors[0]:.1e}; undone, from |0> {errors[1]:.1e}")
    print("the answer is right" if agrees else "THE ANSWER IS WRONG")
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
