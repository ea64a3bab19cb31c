"""Compiles a workload's functions, and makes the operands to check and time them on."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_gemm.bench.operations import OPERATIONS, Matmul
from jax_gemm.bench.workloads import Workload
from jax_gemm.model.elements import is_exact
from jax_gemm.reports.explain import explain
from jax_gemm.runtime import timing

_POOL_SIZE = 1_000_003  # a prime, so that neighbouring matrices and rows are not alike
_STREAM_STEPS = (3, 5, 7, 11)
_CYCLED_BYTES = 200 << 20  # well past any L2

Function = Callable[..., jax.Array]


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


def _pool_types(workload: Workload) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct((_POOL_SIZE,), jnp.dtype(x)) for x in (workload.dtype, "int32")]


def _operand_types(operation: Matmul) -> Any:
    make_operands = functools.partial(_random_operands, operation)
    return jax.eval_shape(make_operands, *_pool_types(operation.workload), 0)


def _jitted(operation: Matmul, implementation: str | None) -> Any:
    function = functools.partial(operation.ours, implementation)
    return jax.jit(function, donate_argnums=operation.updated)


def chosen(workload: Workload, implementation: str | None) -> str:
    """What runs if `implementation` is asked for."""
    operation = OPERATIONS[workload.operation](workload)
    with jax.enable_x64(True):
        report = explain(_jitted(operation, implementation))(*_operand_types(operation))
    return report.products[0].implementation if report.products else workload.operation


class Harness:
    """Several may compile side by side."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self._operation = operation = OPERATIONS[workload.operation](workload)
        with jax.enable_x64(True):
            self._types = _operand_types(operation)
            result = jax.eval_shape(operation.plain, *self._types)
        make_operands = jax.jit(functools.partial(_random_operands, operation))
        self._make_operands = compiled_with_x64(
            make_operands, *_pool_types(workload), 0, tuned=False
        )
        self._sample = compiled_with_x64(
            jax.jit(operation.sample), result, *self._types, tuned=False
        )

    def ours(self, implementation: str | None) -> Function:
        return compiled_with_x64(_jitted(self._operation, implementation), *self._types)

    def plain(self) -> Function:
        jitted = jax.jit(self._operation.plain, donate_argnums=self._operation.updated)
        with timing.TUNING:
            return compiled_with_x64(jitted, *self._types)

    def operands(self, number: int = 0) -> list[Any]:
        with jax.enable_x64(True):
            pools = pool(self.workload.dtype), pool("int32")
            return list(self._make_operands(*pools, 1009 * number))

    def is_right(self, function: Function, ran: str) -> bool:
        with jax.enable_x64(True):
            sample = self._sample(function(*self.operands()), *self.operands())
        return self._operation.check(ran, *jax.device_get(sample))

    def calls(self, functions: Sequence[Function]) -> list[timing.Call]:
        """To run with x64 on. Each cycles through operands, to keep them out of L2."""
        set_count = min(math.ceil(_CYCLED_BYTES / self.workload.bytes), 8)
        operand_sets = [*map(self.operands, range(set_count))]

        def cycling(function: Function) -> timing.Call:
            sets = itertools.cycle(operand_sets)

            def call() -> jax.Array:
                operands = next(sets)
                result = function(*operands)
                for position in self._operation.updated:
                    operands[position] = result
                return result

            return call

        return [*map(cycling, functions)]


def compiled_with_x64(jitted: Any, *arguments: Any, tuned: bool = True) -> Any:
    with jax.enable_x64(True):
        return jitted.lower(*arguments).compile(None if tuned else {"xla_gpu_autotune_level": 0})
