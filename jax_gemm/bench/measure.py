"""Checks and times one workload."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_gemm.bench import timing
from jax_gemm.bench.workloads import Workload
from jax_gemm.elements import HALF_FLOATS
from jax_gemm.explain import explain
from jax_gemm.ops.matmul import matmul

_SAMPLES = 48  # along each axis of the result
_POOL_SIZE = 1_000_003  # a prime, so that neighbouring matrices and rows are not alike
_CYCLED_BYTES = 200 << 20  # well past any L2


@dataclasses.dataclass(frozen=True)
class Result:
    workload: str
    implementation: str
    default: str  # what implementation=None takes
    correct: bool
    ours_us: float
    ours_wall_us: float
    xla_us: float | None
    xla_wall_us: float | None
    speedup: float | None
    share_of_limit: float
    limit: str


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A workload's compiled functions, ours first. Compiling needs no exclusive use of the GPU."""

    workload: Workload
    default: str
    functions: list[Callable[..., jax.Array]]
    make_operands: Callable[..., tuple[jax.Array, jax.Array]]
    sample: Callable[..., Any]


@functools.cache
def _pool(dtype: str) -> jax.Array:
    real, imaginary = np.random.default_rng(0).standard_normal((2, _POOL_SIZE))
    return jnp.asarray(real + 1j * imaginary if dtype.startswith("complex") else real, dtype)


def _random_operands(workload: Workload, pool: jax.Array, seed: jax.Array) -> tuple[jax.Array, ...]:
    """Gaussian values, drawn from a pool because a generator takes far longer to compile."""

    def operand(shape: tuple[int, ...], step: int) -> jax.Array:
        return pool[((jnp.arange(math.prod(shape)) + seed) * step % _POOL_SIZE).reshape(shape)]

    return tuple(map(operand, workload.operand_shapes, (3, 5)))


def _upright(workload: Workload, a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    return a.mT if workload.a_transposed else a, b.mT if workload.b_transposed else b


def _sample(workload: Workload, a: jax.Array, b: jax.Array, c: jax.Array) -> Any:
    """Some matrices, rows and columns of the product, the first and last among them."""
    batch, rows, columns = (
        np.linspace(0, size - 1, min(size, _SAMPLES)).astype(int)
        for size in (workload.batch, workload.m, workload.n)
    )
    a, b, c = (x.reshape(-1, *x.shape[-2:])[batch] for x in (*_upright(workload, a, b), c))
    return a[:, rows], b[:, :, columns], c[:, rows][:, :, columns]


def is_correct(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> bool:
    """Whether each element is within the rounding of its sum, and of itself, of float64's."""
    out_epsilon = float(jnp.finfo(c.dtype).eps)
    least = float(jnp.finfo(c.dtype).smallest_subnormal)
    sum_epsilon = min(out_epsilon, 2.0**-23)
    wide = np.complex128 if np.iscomplexobj(c) else np.float64
    a, b, c = (x.astype(wide) for x in (a, b, c))
    exact = a @ b
    in_sum = (a.shape[-1] + 2) * sum_epsilon * (np.abs(a) @ np.abs(b))
    return bool((np.abs(c - exact) <= in_sum + out_epsilon * np.abs(exact) + least).all())


def prepare(workload: Workload) -> Prepared:
    def product(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        return lambda a, b: function(*_upright(workload, a, b), precision=workload.precision)

    def compiled(function: Callable[..., Any], *arguments: Any) -> Any:
        return jax.jit(function).lower(*arguments).compile()

    ours = product(functools.partial(matmul, implementation=workload.implementation))
    functions = [ours, product(jnp.matmul)] if workload.beside_xla else [ours]
    with jax.enable_x64(True):
        a, b = (jax.ShapeDtypeStruct(shape, workload.dtype) for shape in workload.operand_shapes)
        return Prepared(
            workload,
            explain(product(matmul))(a, b).products[0].implementation,
            [compiled(function, a, b) for function in functions],
            compiled(functools.partial(_random_operands, workload), _pool(workload.dtype), 0),
            compiled(functools.partial(_sample, workload), a, b, jax.eval_shape(ours, a, b)),
        )


def _floor(workload: Workload) -> tuple[float, str]:
    """The least time that the hardware allows, and what sets it."""
    floors = [(workload.bytes / timing.copy_bandwidth(), "copy")]
    if workload.dtype in HALF_FLOATS and workload.implementation != "tiny":
        floors.append((workload.operations / timing.tensor_core_rate(), "tensor"))
    return max(floors)


def measure(prepared: Prepared, rounds: int) -> Result:
    workload = prepared.workload
    with jax.enable_x64(True):
        set_count = min(math.ceil(_CYCLED_BYTES / workload.bytes), 8)
        operand_sets = [
            prepared.make_operands(_pool(workload.dtype), 1009 * seed) for seed in range(set_count)
        ]
        first = operand_sets[0]
        correct = is_correct(
            *jax.device_get(prepared.sample(*first, prepared.functions[0](*first)))
        )

        def cycling(function: Callable[..., jax.Array]) -> timing.Call:
            operands = itertools.cycle(operand_sets)
            return lambda: function(*next(operands))

        ours, *others = timing.time_alternately(list(map(cycling, prepared.functions)), rounds)
    xla = others[0] if others else None
    floor, limit = _floor(workload)
    return Result(
        workload=workload.name,
        implementation=workload.implementation,
        default=prepared.default,
        correct=correct,
        ours_us=ours.kernel * 1e6,
        ours_wall_us=ours.wall * 1e6,
        xla_us=xla.kernel * 1e6 if xla else None,
        xla_wall_us=xla.wall * 1e6 if xla else None,
        speedup=xla.kernel / ours.kernel if xla else None,
        share_of_limit=floor / ours.kernel,
        limit=limit,
    )
