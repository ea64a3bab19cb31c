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

from jax_gemm.bench import rivals, timing
from jax_gemm.bench.operations import OPERATIONS, Matmul
from jax_gemm.bench.workloads import Workload
from jax_gemm.elements import BYTE_TYPES, HALF_FLOATS, is_exact
from jax_gemm.explain import explain

_POOL_SIZE = 1_000_003  # a prime, so that neighbouring matrices and rows are not alike
_STREAM_STEPS = (3, 5, 7, 11)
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
    tera_operations: float | None = None  # each second
    share_of_limit: float | None = None
    limit: str | None = None
    rivals_us: dict[str, float] = dataclasses.field(default_factory=dict)
    temporary_bytes: tuple[int, int] | None = None  # of a program: ours and XLA's


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A workload's compiled functions, ours first. Compiling needs no exclusive use of the GPU."""

    workload: Workload
    operation: Matmul
    ran: str
    default: str
    functions: list[Callable[..., jax.Array]]
    make_operands: Callable[..., tuple[jax.Array, ...]]
    sample: Callable[..., Any]


@functools.cache
def pool(dtype: str) -> jax.Array:
    rng = np.random.default_rng(0)
    if dtype == "bool":  # sparse, or every result would be true
        return jnp.asarray(rng.random(_POOL_SIZE) < 1 / 64)
    if is_exact(dtype):
        return jnp.asarray(rng.integers(-(2**63), 2**63, _POOL_SIZE).astype(dtype))
    real, imaginary = rng.standard_normal((2, _POOL_SIZE))
    return jnp.asarray(real + 1j * imaginary if dtype.startswith("complex") else real, dtype)


def drawn(values: jax.Array, shape: tuple[int, ...], stream: int, seed: Any) -> jax.Array:
    """From a pool, because a generator takes far longer to compile."""
    step = _STREAM_STEPS[stream % len(_STREAM_STEPS)]
    return values[((jnp.arange(math.prod(shape)) + seed) * step % _POOL_SIZE).reshape(shape)]


def _random_operands(operation: Matmul, values: jax.Array, bits: jax.Array, seed: jax.Array) -> Any:
    def random(shape: tuple[int, ...], stream: int, below: int | None = None) -> jax.Array:
        if below is None:
            return drawn(values, shape, stream, seed)
        return drawn(bits, shape, stream, seed) % below

    return operation.operands(random)


def _pools(workload: Workload) -> tuple[jax.Array, jax.Array]:
    return pool(workload.dtype), pool("int32")


def prepare(workload: Workload) -> Prepared:
    operation = OPERATIONS[workload.operation](workload)

    def compiled(function: Callable[..., Any], *arguments: Any, donated: Any = ()) -> Any:
        return jax.jit(function, donate_argnums=donated).lower(*arguments).compile()

    ours = functools.partial(operation.ours, workload.implementation)
    functions: list[Any] = [ours, operation.plain] if workload.beside_xla else [ours]
    make_operands = functools.partial(_random_operands, operation)
    with jax.enable_x64(True):
        operands = jax.eval_shape(make_operands, *_pools(workload), 0)

        def chosen(implementation: str | None) -> str:
            function = functools.partial(operation.ours, implementation)
            products = explain(jax.jit(function, donate_argnums=operation.updated))(
                *operands
            ).products
            return products[0].implementation if products else workload.operation

        return Prepared(
            workload,
            operation,
            chosen(workload.implementation),
            chosen(None),
            [compiled(function, *operands, donated=operation.updated) for function in functions],
            compiled(make_operands, *_pools(workload), 0),
            compiled(operation.sample, jax.eval_shape(ours, *operands), *operands),
        )


def _floor(workload: Workload, ran: str) -> tuple[float, str] | None:
    """The least time that the hardware allows, and what sets it, if we measure that limit."""
    copy = (workload.bytes / timing.copy_bandwidth(), "copy")
    if ran in ("tiny", "skinny", "to_complex", "host"):
        return copy
    if ran == "split":
        products = 3 if workload.precision else 1  # of 16-bit parts
        return (
            None
            if workload.data
            else (products * workload.operations / timing.tensor_core_rate(), "tensor")
        )
    if ran in ("simt", "half") or workload.dtype not in (*HALF_FLOATS, *BYTE_TYPES):
        return None
    rate = timing.tensor_core_rate() * (2 if workload.dtype in BYTE_TYPES else 1)
    return max(copy, (workload.operations / rate, "tensor"))


def measure(prepared: Prepared, rounds: int) -> Result:
    workload, operation, ran = prepared.workload, prepared.operation, prepared.ran
    with jax.enable_x64(True):

        def operand_set(number: int) -> list[Any]:
            return list(prepared.make_operands(*_pools(workload), 1009 * number))

        result = prepared.functions[0](*operand_set(0))
        correct = operation.check(ran, *jax.device_get(prepared.sample(result, *operand_set(0))))
        del result
        set_count = min(math.ceil(_CYCLED_BYTES / workload.bytes), 8)
        operand_sets = [*map(operand_set, range(set_count))]

        def cycling(function: Callable[..., jax.Array]) -> timing.Call:
            sets = itertools.cycle(operand_sets)

            def call() -> jax.Array:
                operands = next(sets)
                result = function(*operands)
                for position in operation.updated:
                    operands[position] = result
                return result

            return call

        rival_calls = rivals.calls(workload, ran, operand_sets[0]) if workload.beside_xla else {}
        calls = [*map(cycling, prepared.functions), *rival_calls.values()]
        ours, *others = timing.time_alternately(calls, rounds)
    xla = others[0] if others else None
    floor = _floor(workload, ran)
    return Result(
        workload=workload.name,
        implementation=ran,
        default=prepared.default,
        correct=correct,
        ours_us=ours.kernel * 1e6,
        ours_wall_us=ours.wall * 1e6,
        xla_us=xla.kernel * 1e6 if xla else None,
        xla_wall_us=xla.wall * 1e6 if xla else None,
        speedup=xla.kernel / ours.kernel if xla else None,
        tera_operations=workload.operations / ours.kernel / 1e12,
        share_of_limit=floor[0] / ours.kernel if floor else None,
        limit=floor[1] if floor else None,
        rivals_us={name: x.kernel * 1e6 for name, x in zip(rival_calls, others[1:], strict=True)},
    )
