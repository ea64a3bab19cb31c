"""Calls one of JAX's own functions with its products rerouted."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jax_gemm import planner
from jax_gemm.ops.eager import jit_when_eager
from jax_gemm.ops.product_primitive import reroute


def frozen(value: Any) -> Any:
    """`value` with its lists, ranges and arrays of axes as tuples, so that it can key a cache."""
    if hasattr(value, "tolist") and hasattr(value, "ndim") and not isinstance(value, type):
        value = value.tolist()
    return tuple(map(frozen, value)) if isinstance(value, list | tuple | range) else value


def twin(operation: str, function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """`call(*arrays, implementation, **options)`, where `function` takes the arrays and options."""

    def traced(static: Any, *arrays: Any) -> jax.Array:
        implementation, options = static
        bound = functools.partial(function, **dict(options))
        return reroute(bound, *arrays, request=planner.Request(implementation))

    run = jit_when_eager(operation, traced)

    def call(*arrays: Any, implementation: str | None, **options: Any) -> jax.Array:
        planner.check_name(operation, implementation)
        return run((implementation, tuple(options.items())), *arrays)

    return call
