"""Gives a primitive all that JAX's transformations ask of it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad

from jax_gemm import _compat
from jax_gemm._compat.checks import register_checks
from jax_gemm.lowering import trial
from jax_gemm.ops.eager import eager_rule

Rule = Callable[..., Any]


def define_rules(
    primitive: core.Primitive,
    *,
    abstract_eval: Rule,
    batch: Rule,
    decide: trial.Decide,
    on_xla: Rule,
    transpose: Rule | None = None,
    checks: Rule | None = None,
) -> None:
    """Registers every rule but the JVP, which callers define either whole or for each operand.

    `batch` is called only if some operand is mapped. Only a linear primitive has a `transpose`.
    `on_xla` is the primitive in other operations, and `checks` is for `checkify`.
    """

    def batch_if_mapped(
        axis_data: Any, operands: Sequence[Any], axes: Sequence[int | None], **params: Any
    ) -> Any:
        if all(axis is None for axis in axes):
            result = primitive.bind(*operands, **params)
            return result, [None] * len(result) if primitive.multiple_results else None
        return batch(axis_data, operands, axes, **params)

    # JAX traces some loops again as it lowers them, and so binds a primitive with its neighbours.
    primitive.def_abstract_eval(lambda *avals, neighbours=None, **x: abstract_eval(*avals, **x))
    primitive.def_impl(eager_rule(primitive))
    _compat.register_batching_rule(primitive, batch_if_mapped)
    if transpose is not None:
        ad.primitive_transposes[primitive] = transpose
    if checks is not None:
        register_checks(primitive, checks)
    _compat.register_partitioning(
        primitive, lambda *arrays, neighbours=None, **x: on_xla(*arrays, **x)
    )
    trial.register(primitive, decide)


def product_checks(primitive: core.Primitive) -> Rule:
    """`checkify` looks for NaN in the result, as it does in `dot_general`'s."""
    return lambda checker, *operands, **params: checker.check_product(
        primitive.bind(*operands, **params)
    )


def mapped_at(array: jax.Array, axis: int | None, place: int) -> jax.Array:
    """`array` with its mapped axis at `place`, of size 1 if it has none."""
    return jnp.expand_dims(array, place) if axis is None else jnp.moveaxis(array, axis, place)
