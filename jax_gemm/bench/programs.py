"""Programs in plain JAX, which the benchmark times with and without `accelerate`."""

import dataclasses
import importlib.util
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gemm.runtime import timing

# `random(*shape, scale=1)` gives Gaussian values.
Random = Callable[..., jax.Array]


class Rival(NamedTuple):
    """Another way to a program's results."""

    name: str
    prepare: Callable[..., tuple[timing.Call, Any]]  # of the operands: a call, and its results


@dataclasses.dataclass(frozen=True)
class Program:
    name: str
    dtype: str
    function: Callable[..., Any]
    operands: Callable[..., Any]  # of `random` and the sizes
    sizes: tuple[int, ...]
    small_sizes: tuple[int, ...]
    tolerance: float  # of the relative difference from the plain program, in each result
    implementation: str | None = None
    # Of row numbers and the operands: those rows of the result in float64, to measure errors by.
    exact_rows: Callable[..., jax.Array] | None = None
    operations: Callable[..., int] | None = None  # of the sizes, where a rate is wanted
    rivals: tuple[Rival, ...] = ()
    by_our_api: Callable[..., Any] | None = None  # which then runs on our side, not `function`
    beside_xla = True

    def shrunk(self) -> "Program":
        return dataclasses.replace(self, sizes=self.small_sizes, implementation="host")


def _layer(random: Random, m: int, n: int, k: int) -> Any:
    return random(m, k), random(k, n, scale=k**-0.5), random(n)


def _gated_layer(random: Random, m: int, n: int, k: int) -> Any:
    return random(m, k), *(random(k, n, scale=k**-0.5) for _ in range(2))


def _kernel_matrix(x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.exp(jnp.matmul(0.01 * x, y.T, precision="highest") - 1)


def _gates(state: jax.Array, gates: jax.Array) -> jax.Array:
    qubits = state.size.bit_length() - 1
    pairs = [(0, 1), (qubits // 4, qubits // 2), (1, qubits - 2), (qubits - 2, qubits - 1)]
    for gate, (first, second) in zip(gates, pairs, strict=True):
        state = state.reshape(2**first, 2, 2 ** (second - first - 1), 2, -1)
        state = jnp.einsum("ijkl,akblc->aibjc", gate, state, precision="highest")
    return state.ravel()


def _plaquette_action(*links: jax.Array) -> jax.Array:
    action = jnp.zeros(())
    for (mu, u), (nu, v) in itertools.combinations(enumerate(links), 2):
        loop = u @ jnp.roll(v, -1, mu) @ jnp.roll(u, -1, nu).conj().mT @ v.conj().mT
        action += (1 - jnp.trace(loop, axis1=-2, axis2=-1).real / 3).sum()
    return action


@jax.vmap
def _covariances(f: jax.Array, p: jax.Array, q: jax.Array) -> jax.Array:
    return lax.fori_loop(0, 8, lambda _, p: f @ p @ f.T + q, p)


def _training_step(model: Callable[..., jax.Array]) -> Callable[..., Any]:
    def loss(weights: Any, x: jax.Array, *rest: Any) -> jax.Array:
        return jnp.mean(jnp.square(model(weights, x, *rest) - x), dtype="float32")

    # The gradients are returned, since a small step would leave bfloat16 weights as they are.
    return jax.value_and_grad(loss)


def _experts(weights: Any, x: jax.Array, sizes: jax.Array) -> jax.Array:
    up, down = weights
    return lax.ragged_dot(jax.nn.gelu(lax.ragged_dot(x, up, sizes)), down, sizes)


def group_sizes(groups: int, rows: int) -> jax.Array:
    rng = np.random.default_rng(0)
    return jnp.asarray(rng.multinomial(rows, rng.dirichlet([5] * groups)), "int32")


def _expert_operands(random: Random, experts: int, rows: int, width: int, hidden: int) -> Any:
    weights = [random(experts, k, n, scale=k**-0.5) for k, n in ((width, hidden), (hidden, width))]
    return weights, random(rows, width), group_sizes(experts, rows)


def _mlp(weights: Any, x: jax.Array) -> jax.Array:
    up, up_bias, down, down_bias = weights
    return jax.nn.gelu(x @ up + up_bias) @ down + down_bias


def _mlp_operands(random: Random, rows: int, width: int, hidden: int) -> Any:
    x, *up = _layer(random, rows, hidden, width)
    return (*up, *_layer(random, 1, width, hidden)[1:]), x


def _newton_schulz(x: jax.Array) -> jax.Array:
    x /= jnp.linalg.norm(x.astype("float32")).astype(x.dtype)
    for _ in range(5):
        a = x @ x.T
        x = 3.4445 * x + (-4.775 * a + 2.0315 * (a @ a)) @ x
    return x


@jax.vmap
def _kalman_filter(f: jax.Array, h: jax.Array, readings: jax.Array) -> Any:
    noise, error = (jnp.eye(size, dtype=f.dtype) for size in h.shape[::-1])

    def step(belief: Any, reading: jax.Array) -> tuple[Any, jax.Array]:
        mean, covariance = f @ belief[0], f @ belief[1] @ f.T + noise
        gain = jnp.linalg.solve(h @ covariance @ h.T + error, h @ covariance).T
        mean += gain @ (reading - h @ mean)
        return (mean, (noise - gain @ h) @ covariance), mean

    return lax.scan(step, (jnp.zeros_like(f[0]), noise), readings)


def _transformer(weights: Any, x: jax.Array) -> jax.Array:
    from jax_gemm.bench.transformer import Transformer

    return jnp.asarray(Transformer().apply(weights, x))


def _transformer_operands(random: Random, *shape: int) -> Any:
    from jax_gemm.bench.transformer import Transformer

    x = random(*shape)
    shapes = jax.eval_shape(Transformer().init, jax.random.key(0), x)
    return jax.tree.map(lambda leaf: random(*leaf.shape, scale=shape[-1] ** -0.5), shapes), x


_SMALL = (16, 24, 8)

FUSED = [
    Program(
        "bf16 gelu(x @ w + b), 16384x4096x1024",
        *("bfloat16", lambda x, w, b: jax.nn.gelu(x @ w + b), _layer),
        *((16384, 4096, 1024), _SMALL, 0.01),
    ),
    Program(
        "bf16 silu(x @ w + b), 16384x4096x1024",
        *("bfloat16", lambda x, w, b: jax.nn.silu(x @ w + b), _layer),
        *((16384, 4096, 1024), _SMALL, 0.01),
    ),
    Program(
        "bf16 silu(x @ w) * (x @ v), 8192x14336x4096",
        *("bfloat16", lambda x, w, v: jax.nn.silu(x @ w) * (x @ v), _gated_layer),
        *((8192, 14336, 4096), _SMALL, 0.01),
    ),
    Program(
        "f32 highest exp(0.01 * x @ y.T - 1), 16384x16384x64",
        *("float32", _kernel_matrix, lambda random, n, k: (random(n, k), random(n, k))),
        *((16384, 64), (16, 8), 1e-6),
    ),
]

WHOLE = [
    Program(
        "c64 highest, 4 two-qubit gates on 26 qubits",
        *("complex64", _gates, lambda random, n: (random(2**n), random(4, 2, 2, 2, 2))),
        *((26,), (8,), 1e-5),
    ),
    Program(
        "c128 plaquette action of a 32^4 lattice",
        "complex128",
        _plaquette_action,
        lambda random, side: [random(*[side] * 4, 3, 3, scale=0.4) for _ in range(4)],
        *((32,), (2,), 1e-12),
    ),
    Program(
        "f32 f @ p @ f.T + q, 2^20 of 6x6",
        "float32",
        lambda f, p, q: f @ p @ f.mT + q,
        lambda random, n: [random(n, 6, 6) for _ in "fpq"],
        *((2**20,), (16,), 1e-5),
    ),
    Program(
        "f64 8 steps of f @ p @ f.T + q, 2^20 of 3x3",
        *("float64", _covariances, lambda random, n: [random(n, 3, 3, scale=0.4) for _ in "fpq"]),
        *((2**20,), (16,), 1e-12),
    ),
    Program(
        "bf16 training step, 32 experts, 65536x1024x2048",
        *("bfloat16", _training_step(_experts), _expert_operands),
        *((32, 65536, 1024, 2048), (3, *_SMALL), 0.03),
    ),
    Program(
        "bf16 5 Newton-Schulz steps on 4096x11008",
        *("bfloat16", _newton_schulz, lambda random, *shape: [random(*shape)]),
        *((4096, 11008), (8, 24), 0.1),
    ),
    Program(
        "bf16 GELU MLP training step, 32768x1024x4096",
        *("bfloat16", _training_step(_mlp), _mlp_operands),
        *((32768, 1024, 4096), _SMALL, 0.03),
    ),
    Program(
        "f32 2^16 Kalman filters, 6 states, 16 steps",
        "float32",
        _kalman_filter,
        lambda random, n: (random(n, 6, 6, scale=0.3), random(n, 3, 6), random(n, 16, 3)),
        *((2**16,), (4,), 0.01),
    ),
]
if importlib.util.find_spec("flax"):
    WHOLE.append(
        Program(
            "bf16 Flax transformer training step, 16x1024x1024",
            *("bfloat16", _training_step(_transformer), _transformer_operands),
            *((16, 1024, 1024), (1, 8, 16), 0.1),
        )
    )
