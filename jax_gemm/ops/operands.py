"""Checks and promotions for the operations that have no twin in JAX to take them from."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gemm.lowering.arithmetic import kind_rank


def as_array(operation: str, name: str, value: Any) -> Any:
    """`value` as something that `jit` takes. NumPy arrays and numbers stay on the host."""
    if isinstance(value, np.ndarray | np.generic):
        if jnp.issubdtype(value.dtype, jnp.number) or value.dtype == bool:
            return value
        raise TypeError(f"{operation}: {name} has the type {value.dtype}, which is not a number.")
    if isinstance(value, jax.Array | jax.core.Tracer | int | float | complex):
        return value
    if getattr(value, "__jax_array__", None):
        return value.__jax_array__()
    raise not_an_array(operation, name, value)


def not_an_array(operation: str, name: str, value: Any) -> TypeError:
    remedy = "its dequantize()" if hasattr(value, "dequantize") else "jnp.asarray"
    return TypeError(
        f"{operation}: {name} is a {type(value).__name__}, not an array. Convert it with {remedy}."
    )


def as_integers(operation: str, name: str, value: Any) -> Any:
    """Like `as_array`, for indices and sizes, which may also be sequences."""
    if isinstance(value, list | tuple | range | int):
        leaves = jax.tree.leaves(list(value) if isinstance(value, range) else value)
        module = jnp if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves) else np
        try:
            value = module.asarray(value, None if leaves else np.int32)
        except ValueError:
            raise ValueError(f"{operation}: {name} has rows of different lengths.") from None
    value = as_array(operation, name, value)
    if not jnp.issubdtype(jnp.result_type(value), jnp.integer):
        raise TypeError(
            f"{operation}: {name} has the type {jnp.result_type(value)}, but must be integers."
        )
    if isinstance(value, np.ndarray | np.generic) and value.dtype.itemsize == 8:
        return as_int32(value, np)  # without x64, JAX would drop the upper half
    return value


def as_int32(value: Any, module: Any = jnp) -> Any:
    """Converts to int32 with saturation, so that an index that was out of range stays so."""
    own, wanted = jnp.iinfo(value.dtype), jnp.iinfo(np.int32)
    return module.clip(value, max(own.min, wanted.min), min(own.max, wanted.max)).astype(np.int32)


def as_offset(operation: str, value: Any) -> Any:
    offset = as_integers(operation, "group_offset", value)
    if np.shape(offset) not in ((), (1,)):
        raise ValueError(
            f"{operation}: group_offset has the shape {np.shape(offset)}, but must be one integer."
        )
    return offset


def check_floats(operation: str, name: str, array: Any, alternative: str = "") -> None:
    if not jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.itemsize < 2:
        raise TypeError(
            f"{operation}: {name} has the type {array.dtype}, but must be real floats of 16 bits "
            f"or more{alternative}."
        )


def check_matrices(operation: str, **operands: Any) -> None:
    for name, operand in operands.items():
        if np.ndim(operand) < 2:
            raise ValueError(
                f"{operation}: {name} has the shape {np.shape(operand)}, but must be a matrix or a "
                "batch of them."
            )


def check_contraction(operation: str, names: tuple[str, str], a: Any, b: Any) -> None:
    if a.shape[-1] != b.shape[-2]:
        raise TypeError(
            f"{operation}: {names[0]} has {a.shape[-1]} columns, but {names[1]} has "
            f"{b.shape[-2]} rows."
        )


def broadcast_batches(operation: str, shapes: dict[str, Sequence[int]]) -> tuple[int, ...]:
    try:
        return tuple(jnp.broadcast_shapes(*shapes.values()))
    except (ValueError, TypeError):
        listed = " and ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items())
        raise ValueError(f"{operation}: the batch shapes of {listed} do not broadcast.") from None


def result_type(operation: str, natural: Any, preferred: Any) -> np.dtype:
    if preferred is None:
        return jnp.dtype(natural)
    preferred = jax.dtypes.canonicalize_dtype(preferred)
    if kind_rank(preferred) < kind_rank(natural):
        raise TypeError(
            f"{operation}: preferred_element_type {preferred} cannot hold a result of "
            f"type {natural}. Leave it out, and cast the result."
        )
    return preferred


def promoted(a: Any, b: Any, result: np.dtype) -> tuple[jax.Array, jax.Array]:
    """a and b in one type, of the result's kind if that is inexact, so gradients have it too."""
    dtype = jnp.result_type(a, b)
    if jnp.issubdtype(result, jnp.inexact) and kind_rank(dtype) < kind_rank(result):
        dtype = result
    return lax.convert_element_type(a, dtype), lax.convert_element_type(b, dtype)


def settled_precision(precision: Any) -> Any:
    """`precision` as `dot_general` would record it, with `jax.default_matmul_precision` applied."""
    probe = jax.ShapeDtypeStruct((1,), np.float32)
    traced = jax.make_jaxpr(lambda x: lax.dot(x, x, precision=precision))(probe)
    return traced.eqns[-1].params["precision"]


def check_function(operation: str, fn: object) -> None:
    if not callable(fn):
        raise TypeError(
            f"{operation}: fn has the type {type(fn).__name__}, but must be a function. "
            f"Write {operation}(fn)(*args)."
        )
