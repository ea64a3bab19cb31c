"""What is certain about the integers in a program: their bounds, or their very values."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_gemm.rewriting.makers import Makers
from jax_gemm.rewriting.patterns import aval_of

Bounds = tuple[int, int]

_DEEPEST = 12  # equations
_MOST_ELEMENTS = 8  # a shift for each nibble of a word
_ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "shift_left": np.left_shift}
_RETYPINGS = ("convert_element_type", "copy", "pvary", "reshape", "squeeze")
_MOVES = (*_RETYPINGS, "broadcast_in_dim", "transpose", "slice")


def is_integer(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.integer))


def bounds_of_type(dtype: Any) -> Bounds:
    return int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)


def holds(dtype: Any, bounds: Bounds) -> bool:
    """Whether the type has every integer within the bounds."""
    if is_integer(dtype):
        least, most = bounds_of_type(dtype)
        return least <= bounds[0] and bounds[1] <= most
    is_wide = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1
    return bool(is_wide and max(map(abs, bounds)) <= 2 ** (jnp.finfo(dtype).nmant + 1))


def difference(left: Bounds, right: Bounds) -> Bounds:
    return left[0] - right[1], left[1] - right[0]


def negated(bounds: Bounds) -> Bounds:
    return -bounds[1], -bounds[0]


def bounds_of(makers: Makers, atom: Any, depth: int = _DEEPEST) -> Bounds:
    atom, eqn = makers.source(atom), makers.of(atom)
    if (known := makers.constant(atom)) is not None:
        return int(known.min()), int(known.max())
    found = widest = bounds_of_type(atom.aval.dtype)
    name = eqn.primitive.name if eqn and depth else ""
    if eqn and name in (*_MOVES, "and", "add", "sub"):
        if not is_integer(aval_of(eqn.invars[0]).dtype):
            return widest
        found, *others = each = [bounds_of(makers, x, depth - 1) for x in eqn.invars]
        if name == "and":
            masks = [most for least, most in each if least >= 0]
            found = (0, min(masks)) if masks else widest
        elif name not in _MOVES:
            found = difference(found, others[0] if name == "sub" else negated(others[0]))
    return found if holds(atom.aval.dtype, found) else widest


def constant(makers: Makers, atom: Any, depth: int = _DEEPEST) -> np.ndarray | None:
    """A few integers that are known while tracing. An axis that only repeats may have size 1."""
    atom, eqn = makers.source(atom), makers.of(atom)
    aval = aval_of(atom)
    if not (is_integer(aval.dtype) and depth):
        return None
    if (known := makers.constant(atom)) is not None:
        return known.astype(np.int64)
    name = eqn.primitive.name if eqn else ""
    if eqn is None or name not in (*_ARITHMETIC, *_RETYPINGS, "iota", "broadcast_in_dim"):
        return None
    inputs: list[Any] = [constant(makers, x, depth - 1) for x in eqn.invars]
    if any(x is None for x in inputs):
        return None
    if name == "broadcast_in_dim":
        sizes = dict(zip(eqn.params["broadcast_dimensions"], inputs[0].shape, strict=True))
        is_in_order = list(sizes) == sorted(sizes)
        shape = [sizes.get(x, 1) for x in range(aval.ndim)]
        return inputs[0].reshape(shape) if is_in_order else None
    if name in _ARITHMETIC:
        found = _ARITHMETIC[name](*inputs)
    elif aval.size > _MOST_ELEMENTS and aval.shape != aval_of((*eqn.invars, atom)[0]).shape:
        return None
    elif name == "iota":
        axis = eqn.params["dimension"]
        found = np.arange(aval.shape[axis])
        found = found.reshape([-1 if x == axis else 1 for x in range(aval.ndim)])
    elif name in ("reshape", "squeeze"):
        if eqn.params["dimensions"] and name == "reshape":
            return None
        found = np.broadcast_to(inputs[0], aval_of(eqn.invars[0]).shape).reshape(aval.shape)
    else:
        found = inputs[0]
    return np.asarray(found) if holds(aval.dtype, (found.min(), found.max())) else None
