from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_gemm.ops.operands import not_an_array
from jax_gemm.ops.twin import frozen, twin


def _einsum_of_arrays(*arrays: Any, subscripts: Any, optimize: Any, **options: Any) -> jax.Array:
    """`subscripts` is the string, or the axis lists that go between the arrays."""
    if isinstance(subscripts, str):
        arguments = [subscripts, *arrays]
    else:
        pairs = zip(arrays, subscripts, strict=False)
        arguments = [*(part for pair in pairs for part in pair), *subscripts[len(arrays) :]]
    path = list(optimize) if isinstance(optimize, tuple) else optimize
    return jnp.einsum(*arguments, optimize=path, **options)


_einsum = twin("einsum", _einsum_of_arrays)


def einsum(
    subscripts: Any,
    /,
    *operands: Any,
    out: None = None,
    optimize: str | bool | list[tuple[int, ...]] = "auto",
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    implementation: str | None = None,
    batch_invariant: bool = False,
) -> jax.Array:
    """`jax.numpy.einsum`, with each of its products on the fastest known implementation.

    Args:
        implementation, batch_invariant: As for `matmul`. They apply to each of its products.
            With `batch_invariant` these are taken in a fixed order, unless `optimize` is a path.

    Examples:
        >>> gate, state = jnp.ones((2, 2)), jnp.ones((8, 2, 4))
        >>> einsum("ij,ajb->aib", gate, state, implementation="native").shape
        (8, 2, 4)
    """
    if out is not None:
        raise NotImplementedError("einsum: the 'out' argument is not supported.")
    if not isinstance(subscripts, str):
        arguments = (subscripts, *operands)
        paired = len(arguments) // 2 * 2
        operands = arguments[:paired:2]
        subscripts = frozen([*arguments[1:paired:2], *arguments[paired:]])
    for position, operand in enumerate(operands):
        if isinstance(operand, list | tuple):
            raise not_an_array("einsum", f"operand {position}", operand)
    if batch_invariant and not isinstance(optimize, list | tuple):
        optimize = False  # the best order of several products depends on the batch
    return _einsum(
        *(x.__jax_array__() if getattr(x, "__jax_array__", None) else x for x in operands),
        implementation=implementation,
        batch_invariant=batch_invariant,
        subscripts=subscripts,
        optimize=frozen(optimize),
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )
