"""Runs operations and primitives outside any transformation."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from jax_gemm import _compat


def jit_when_eager(name: str, function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Jits `function(static, *arrays)` in eager calls, where each transposition would be a copy."""

    def named(static: Any, *arrays: Any) -> jax.Array:
        return function(static, *arrays)

    named.__name__ = named.__qualname__ = name
    jitted = jax.jit(named, static_argnums=0)

    def call(static: Any, *arrays: Any) -> jax.Array:
        # Inside a transformation, a jit of our own would hide the caller's `a.T` from the lowering.
        is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arrays))
        run = function if is_traced else jitted
        return run(static, *arrays)

    return call


def eager_rule(primitive: core.Primitive) -> Callable[..., jax.Array]:
    @functools.lru_cache(maxsize=1024)
    def jitted(**params: Any) -> Callable[..., jax.Array]:
        def apply(*operands: jax.Array) -> jax.Array:
            return primitive.bind(*operands, **params)

        apply.__name__ = apply.__qualname__ = primitive.name
        return jax.jit(apply)

    def run(*operands: Any, **params: Any) -> jax.Array:
        with _compat.really_jitted():
            return jitted(**params)(*operands)

    return run
