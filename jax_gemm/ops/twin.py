"""Calls one of JAX's own functions with its products rerouted."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jax_gemm import planner
from jax_gemm.ops.primitive import reroute


def frozen(value: Any) -> Any:
    """`value` with its lists, ranges and arrays of axes as tuples, so that it can key a cache."""
    if hasattr(value, "tolist") and hasattr(value, "ndim") and not isinstance(value, type):
        value = value.tolist()
    return tuple(map(frozen, value)) if isinstance(value, list | tuple | range) else value


def twin(operation: str, function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """`call(*arrays, implementation, **options)`, where `function` takes the arrays and options."""

    def traced(implementation: str | None, options: Any, *arrays: Any) -> jax.Array:
        bound = functools.partial(function, **dict(options))
        return reroute(bound, *arrays, request=planner.Request(implementation))

    traced.__name__ = traced.__qualname__ = operation
    jitted = jax.jit(traced, static_argnums=(0, 1))

    def call(*arrays: Any, implementation: str | None, **options: Any) -> jax.Array:
        planner.check_name(operation, implementation)
        # Inside a transformation, a jit of our own would hide the caller's `a.T` from the lowering.
        run = traced if any(isinstance(x, jax.core.Tracer) for x in arrays) else jitted
        return run(implementation, tuple(options.items()), *arrays)

    return call
