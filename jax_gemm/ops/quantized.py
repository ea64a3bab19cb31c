"""An array that is stored as narrow values, with a scale for each block of them."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_gemm.lowering.widened import dequantized, mark_widened
from jax_gemm.model.narrow import CODES
from jax_gemm.ops import operands

VALUE_TYPES = tuple(CODES)
INTEGER_TYPES = tuple(name for name, code in CODES.items() if not code.exponent_bits)
SCALE_TYPES = ("float16", "bfloat16", "float32", "float64")

_FIELDS = ("values", "scales", "zero_points")


@jax.tree_util.register_pytree_with_keys_class
class Quantized:
    """A pytree that stands for `(values - zero_points) * scales`.

    It is an operand of `matmul`, `dot_general`, `einsum`, `ragged_dot`, `expert_mlp` and `@`.

    Args:
        values: Of int4, uint4, int8, uint8, float4_e2m1fn, float8_e4m3fn or float8_e5m2.
        scales: Floats of 16 bits or more, with as many axes. Each covers a block of the values, so
            each of its sizes must divide theirs.
        zero_points: Integers or floats, which cover blocks in the same way.

    Examples:
        >>> values, scales = jnp.array([[1, 2, 3, 4]], "int4"), jnp.array([[0.5, 10.0]])
        >>> Quantized(values, scales).dequantize().tolist()
        [[0.5, 1.0, 30.0, 40.0]]
    """

    __slots__ = _FIELDS
    __array_ufunc__ = None  # so that NumPy leaves `array @ quantized` to us

    def __init__(
        self, values: ArrayLike, scales: ArrayLike, zero_points: ArrayLike | None = None
    ) -> None:
        self.values: Any = values
        self.scales: Any = scales
        self.zero_points: Any = zero_points
        _check("Quantized", "", self)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        """The type of the array that it stands for, which is that of the scales."""
        return jax.dtypes.canonicalize_dtype(self.scales.dtype)

    def dequantize(self) -> jax.Array:
        """The array that it stands for."""
        _check("dequantize", "", self)
        return dequantized(self.dtype, self.values, self.scales, self.zero_points)

    def __matmul__(self, other: Any) -> jax.Array:
        wide = other.dequantize() if isinstance(other, Quantized) else other
        return jnp.matmul(self.dequantize(), wide)

    def __rmatmul__(self, other: ArrayLike) -> jax.Array:
        return jnp.matmul(other, self.dequantize())

    def __repr__(self) -> str:
        return f"Quantized({', '.join(f'{x}={getattr(self, x)!r}' for x in _FIELDS)})"

    def tree_flatten_with_keys(self) -> tuple[list[Any], None]:
        return [(jax.tree_util.GetAttrKey(x), getattr(self, x)) for x in _FIELDS], None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Any) -> Self:
        """Checks nothing, since JAX also puts axes, shardings and gradients in the leaves."""
        made = object.__new__(cls)
        made.values, made.scales, made.zero_points = leaves
        return made


jax.export.register_pytree_node_serialization(
    Quantized,
    serialized_name="jax_gemm.Quantized",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: None,
)


def plain(operation: str, name: str, operand: Any) -> Any:
    """The array that an operand stands for."""
    if not isinstance(operand, Quantized):
        return operand
    _check(operation, f"{name}.", operand)
    parts = (operand.values, operand.scales, operand.zero_points)
    return mark_widened(dequantized(operand.dtype, *parts), *parts)


def _check(operation: str, prefix: str, quantized: Quantized) -> None:
    for field in _FIELDS[: 2 if quantized.zero_points is None else 3]:
        part, name = getattr(quantized, field), prefix + field
        if not (hasattr(part, "shape") and hasattr(part, "dtype")):
            raise operands.not_an_array(operation, name, part)
        _check_type(f"{operation}: {name}", field, part.dtype)
        shape, whole = tuple(part.shape), quantized.shape
        if len(shape) != len(whole):
            raise ValueError(
                f"{operation}: {name} has the shape {shape}, but needs as many axes as the values' "
                f"{whole}. Give it a size of 1 along any axis that one block spans."
            )
        for axis, (count, size) in enumerate(zip(shape, whole, strict=True)):
            if count != size and (count == 0 or size % count):
                raise ValueError(
                    f"{operation}: {name} has the shape {shape}, but {count} equal blocks do not "
                    f"fit along axis {axis} of the values' {whole}."
                )


def _check_type(subject: str, field: str, dtype: Any) -> None:
    if field == "zero_points":
        is_right = jnp.issubdtype(dtype, jnp.integer) or jnp.issubdtype(dtype, jnp.floating)
        wanted = "integers or floats"
    else:
        allowed = VALUE_TYPES if field == "values" else SCALE_TYPES
        is_right, wanted = str(dtype) in allowed, f"one of {', '.join(allowed)}"
    if not is_right:
        raise TypeError(f"{subject} has the type {dtype}, but must be {wanted}.")
