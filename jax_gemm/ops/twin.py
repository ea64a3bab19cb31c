"""Calls one of JAX's own functions with its products rerouted."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jax_gemm.ops import quantized
from jax_gemm.ops.eager import jit_when_eager
from jax_gemm.ops.product_primitive import reroute
from jax_gemm.routing.request import checked_request


def frozen(value: Any) -> Any:
    """`value` with its lists, ranges and arrays of axes as tuples, so that it can key a cache."""
    if isinstance(value, jax.lax.DotAlgorithm):  # which is a tuple too
        return value
    if hasattr(value, "tolist") and hasattr(value, "ndim") and not isinstance(value, type):
        value = value.tolist()
    return tuple(map(frozen, value)) if isinstance(value, list | tuple | range) else value


def twin(
    operation: str, function: Callable[..., jax.Array], names: Sequence[str] = ()
) -> Callable[..., jax.Array]:
    """Wraps `function` to reroute its products. Pass arrays by position, and options by keyword.

    `names` are those of the arrays in errors, which otherwise number them.
    """

    def traced(static: Any, *arrays: Any) -> jax.Array:
        request, options = static
        bound = functools.partial(function, **dict(options))
        labels = names or [f"operand {position}" for position in range(len(arrays))]
        widened = map(functools.partial(quantized.plain, operation), labels, arrays)
        return reroute(bound, *widened, request=request)

    run = jit_when_eager(operation, traced)

    def call(
        *arrays: Any, implementation: str | None, batch_invariant: bool, **options: Any
    ) -> jax.Array:
        request = checked_request(operation, implementation, batch_invariant)
        return run((request, tuple(options.items())), *arrays)

    return call
