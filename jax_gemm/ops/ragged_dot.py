import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_gemm import _compat
from jax_gemm.ops import operands
from jax_gemm.ops.bilinear import ProductOptions
from jax_gemm.ops.eager import jit_when_eager
from jax_gemm.ops.product_primitive import reroute
from jax_gemm.ops.quantized import Quantized, plain
from jax_gemm.ops.ragged_axes import RaggedAxes
from jax_gemm.ops.twin import frozen
from jax_gemm.routing.request import Request, checked_request

_NAME = "ragged_dot"
_PLAIN = lax.RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), (0,), (0,))


class RaggedOptions(NamedTuple):
    numbers: lax.RaggedDotDimensionNumbers
    precision: Any
    preferred_element_type: Any
    out_sharding: Any
    request: Request


def ragged_dot(
    lhs: ArrayLike | Quantized,
    rhs: ArrayLike | Quantized,
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: Any = None,
    *,
    implementation: str | None = None,
) -> jax.Array:
    """`jax.lax.ragged_dot`: each group of neighbouring rows times a matrix of its own.

    Args:
        lhs: The rows, of shape (m, k).
        rhs: A matrix for each group, of shape (g, k, n).
        group_sizes: The rows in each group. They may be traced. A negative size counts as zero,
            groups are cut off at the last row, and rows after the last group come out zero.
        group_offset: One integer, which may be traced. `rhs` then holds the groups of
            `group_sizes` from that one on, and the rows of all others come out zero.
        implementation: As for `matmul`.

    Examples:
        >>> rows, matrices = jax.numpy.ones((4, 1)), jax.numpy.array([[[2.0]], [[3.0]]])
        >>> ragged_dot(rows, matrices, jax.numpy.array([1, 2])).ravel().tolist()
        [2.0, 3.0, 3.0, 0.0]
        >>> ragged_dot(rows, matrices, jax.numpy.array([1, 1, 2]), group_offset=1).ravel().tolist()
        [0.0, 2.0, 3.0, 3.0]
    """
    options = (precision, preferred_element_type, group_offset, out_sharding)
    return ragged_dot_general(
        lhs, rhs, group_sizes, _PLAIN, *options, implementation=implementation
    )


def ragged_dot_general(
    lhs: ArrayLike | Quantized,
    rhs: ArrayLike | Quantized,
    group_sizes: ArrayLike,
    ragged_dot_dimension_numbers: lax.RaggedDotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: Any = None,
    *,
    implementation: str | None = None,
) -> jax.Array:
    """`jax.lax.ragged_dot_general`, with the rules of `ragged_dot` for sizes and `group_offset`.

    Examples:
        A sum over each group's rows, as in the gradient of the matrices.

        >>> numbers = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), (0,), ())
        >>> ones = jax.numpy.ones((4, 1))
        >>> ragged_dot_general(ones, ones, jax.numpy.array([1, 0, 3]), numbers).ravel().tolist()
        [1.0, 0.0, 3.0]
    """
    request = checked_request(_NAME, implementation)
    if not isinstance(ragged_dot_dimension_numbers, lax.RaggedDotDimensionNumbers):
        raise TypeError(
            f"{_NAME}: ragged_dot_dimension_numbers is {ragged_dot_dimension_numbers!r}, but must "
            "be a lax.RaggedDotDimensionNumbers."
        )
    arrays = [
        x if isinstance(x, Quantized) else operands.as_array(_NAME, name, x)
        for name, x in (("lhs", lhs), ("rhs", rhs))
    ]
    sizes = operands.as_integers(_NAME, "group_sizes", group_sizes)
    offset = None if group_offset is None else operands.as_offset(_NAME, group_offset)
    static = RaggedOptions(
        ragged_dot_dimension_numbers,
        frozen(precision),
        preferred_element_type,
        out_sharding,
        request,
    )
    return ragged_dot_of(static, *arrays, sizes, offset)


def _checked_type(lhs: Any, rhs: Any, sizes: Any, offset: Any, numbers: Any, **options: Any) -> Any:
    """The result's type, or JAX's own error. With an offset, `rhs` may have any count of groups."""
    shape = np.shape(sizes)
    held = [np.shape(rhs)[x] for x in numbers.rhs_group_dimensions if 0 <= x < np.ndim(rhs)]
    if held and shape and held[0] != shape[-1]:
        if offset is None:
            raise TypeError(
                f"{_NAME}: group_sizes has {shape[-1]} groups, but rhs has {held[0]}. Give a size "
                "for each, or pass group_offset."
            )
        shape = (*shape[:-1], held[0])
    avals = [jax.typeof(x) for x in (lhs, rhs)]
    unsharded = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in avals]
    function = functools.partial(
        lax.ragged_dot_general, ragged_dot_dimension_numbers=numbers, **options
    )
    with _compat.without_mesh():
        return jax.eval_shape(function, *unsharded, jax.ShapeDtypeStruct(shape, "int32")).dtype


def _traced(static: RaggedOptions, lhs: Any, rhs: Any, sizes: Any, offset: Any) -> jax.Array:
    """The ragged product of arguments that we have checked, or that JAX's own primitive took."""
    numbers, precision, preferred, out_sharding, request = static
    lhs, rhs = plain(_NAME, "lhs", lhs), plain(_NAME, "rhs", rhs)
    options = {"precision": precision, "preferred_element_type": preferred}
    dtype = _checked_type(lhs, rhs, sizes, offset, numbers, **options)
    (ragged,), (_, (batch, _)) = numbers.lhs_ragged_dimensions, numbers.dot_dimension_numbers
    if ragged in batch:  # every matrix is a product of its own, whatever its group
        options |= {
            "out_sharding": out_sharding,
            "dimension_numbers": numbers.dot_dimension_numbers,
        }
        return reroute(functools.partial(lax.dot_general, **options), lhs, rhs, request=request)

    product = ProductOptions(dtype, operands.settled_precision(precision), request)
    multiply = functools.partial(
        RaggedAxes.of(numbers, np.ndim(lhs), np.ndim(rhs)).multiply, product
    )
    if _compat.any_split([x for x in (lhs, rhs, sizes, offset) if x is not None]):
        if out_sharding is None:
            raise ValueError(
                f"{_NAME}: an operand is sharded, so give out_sharding, or use jax.shard_map."
            )
        return jax.sharding.auto_axes(multiply, out_sharding=out_sharding)(lhs, rhs, sizes, offset)
    result = multiply(lhs, rhs, sizes, offset)
    return result if out_sharding is None else jax.sharding.reshard(result, out_sharding)


ragged_dot_of = jit_when_eager(_NAME, _traced)
