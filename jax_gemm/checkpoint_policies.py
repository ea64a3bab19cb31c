"""JAX's policies that save products under `jax.checkpoint`, made to know ours too."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jax_gemm.lowering.gram import rows_by_rows
from jax_gemm.ops.gram import gram_p
from jax_gemm.ops.indexed_primitive import indexed_p
from jax_gemm.ops.product_primitive import product_p
from jax_gemm.ops.ragged_primitive import ragged_p
from jax_gemm.ops.scaled_primitive import scaled_p

Policy = Callable[..., Any]

__all__ = [
    "aware_of_our_products",
    "checkpoint_dots",
    "checkpoint_dots_with_no_batch_dims",
    "dots_saveable",
    "dots_with_no_batch_dims_saveable",
    "offload_dot_with_no_batch_dims",
]


@dataclasses.dataclass(frozen=True, eq=False)
class _Aware:
    policy: Policy

    def __call__(self, primitive: Any, *avals: Any, **params: Any) -> Any:
        if primitive is product_p:
            dot = {name: x for name, x in params.items() if name not in ("request", "result_axes")}
            return self.policy(lax.dot_general_p, *avals, **dot)
        if primitive is gram_p:
            avals, numbers = avals * 2, rows_by_rows(avals[0].ndim)
        elif primitive is scaled_p:
            numbers = params["product"].dot_params()["dimension_numbers"]
        elif primitive is indexed_p:
            numbers = ((2,), (1,)), ((0,), (0,))
        elif primitive is ragged_p:
            numbers = ((1,), (1,)) if avals[1].ndim == 3 else ((0,), (0,)), ((), ())
        else:
            return self.policy(primitive, *avals, **params)
        options = dict.fromkeys(("precision", "preferred_element_type", "out_sharding"))
        return self.policy(lax.dot_general_p, *avals[:2], dimension_numbers=numbers, **options)


def aware_of_our_products(policy: Policy) -> Policy:
    """`policy`, asked about each of our products as about the `dot_general` that it resembles.

    Examples:
        >>> policy = aware_of_our_products(jax.checkpoint_policies.dots_saveable)
        >>> policy(gram_p, jax.core.ShapedArray((2, 2), "float32"))
        True
    """
    return policy if isinstance(policy, _Aware) else _Aware(policy)


def offload_dot_with_no_batch_dims(offload_src: str, offload_dst: str) -> Policy:
    return _Aware(jax.checkpoint_policies.offload_dot_with_no_batch_dims(offload_src, offload_dst))


dots_saveable = checkpoint_dots = _Aware(jax.checkpoint_policies.dots_saveable)
dots_with_no_batch_dims_saveable = checkpoint_dots_with_no_batch_dims = _Aware(
    jax.checkpoint_policies.dots_with_no_batch_dims_saveable
)
