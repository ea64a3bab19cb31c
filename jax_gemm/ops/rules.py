"""Gives a primitive all that JAX's transformations ask of it."""

from collections.abc import Callable
from typing import Any

from jax.extend import core
from jax.interpreters import ad, mlir

from jax_gemm import _compat
from jax_gemm.ops.eager import eager_rule

Rule = Callable[..., Any]


def define_rules(
    primitive: core.Primitive, *, abstract_eval: Rule, batch: Rule, transpose: Rule, lower: Rule
) -> None:
    """All but the JVP, which is given either whole or for each operand."""
    primitive.def_abstract_eval(abstract_eval)
    primitive.def_impl(eager_rule(primitive))
    _compat.register_batching_rule(primitive, batch)
    ad.primitive_transposes[primitive] = transpose
    # A cached rule would not see the operations that made its operands.
    mlir.register_lowering(primitive, lower, cacheable=False)
