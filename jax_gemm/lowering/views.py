"""Sees through the transpositions, broadcasts, conjugations and complex casts behind an operand."""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jax_gemm import _compat
from jax_gemm.model.elements import REAL_PARTS

IDENTITIES = ("copy", "name", "stop_gradient", "pvary")

# The operations that only rearrange, and the parameter in which each lists its axes.
_AXES = {"transpose": "permutation", "broadcast_in_dim": "broadcast_dimensions", "reshape": ""}

_Step = tuple[Any, tuple[int, ...], dict[int, int]]


@dataclasses.dataclass(frozen=True, eq=False)
class Unemitted:
    """A value in a function that is on trial, and so has no MLIR yet."""

    jaxpr: Any
    atom: Any
    eqn: Any = None  # the equation that makes it
    inputs: Sequence[Any] = ()


class View(NamedTuple):
    source: Any  # an MLIR value or an `Unemitted` one, stored row-major
    source_shape: tuple[int, ...]
    strides: tuple[int, ...]  # into the source, for each axis of the operand
    conjugated: bool = False
    real: bool = False  # the source is real, though the operand is complex

    def source_dtype(self, operand: Any) -> np.dtype:
        return np.dtype(REAL_PARTS[operand.dtype.name] if self.real else operand.dtype)


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def view_of(
    value: Any, shape: Sequence[int], batch_axes: Collection[int], is_typed: bool = False
) -> View:
    """`value` as a view. It sees through a broadcast only along `batch_axes`.

    Kernels take a stride of 0 along no other axis. `is_typed` says that the mesh is Explicit.
    """
    past = _past_its_type if is_typed else lambda x: x
    source_shape = tuple(shape)
    # Where each axis of the operand is in `value`, if it has more than one element there.
    places = {axis: axis for axis, size in enumerate(shape) if size > 1}
    conjugated = real = False
    while True:
        if (part := _before_promotion(past(value))) is not None:
            value, real = part, True
            continue
        if (plain := _before_conjugation(past(value), past)) is not None:
            value, conjugated = plain, not conjugated
            continue
        if (step := _step_back(past(value), source_shape)) is None:
            break
        earlier, earlier_shape, moves = step
        if any(place not in moves and axis not in batch_axes for axis, place in places.items()):
            break
        places = {axis: moves[place] for axis, place in places.items() if place in moves}
        value, source_shape = earlier, earlier_shape
    strides = row_major_strides(source_shape)
    operand_strides = (strides[places[axis]] if axis in places else 0 for axis in range(len(shape)))
    return View(value, source_shape, tuple(operand_strides), conjugated, real)


def aval_behind(value: Any) -> Any:
    aval = value.atom.aval if isinstance(value, Unemitted) else _compat.aval_of(value)
    return aval and jax.core.ShapedArray(aval.shape, aval.dtype)


def maker(value: Any) -> tuple[str, Sequence[Any]]:
    """The name of the primitive, operation or function that makes a value, and its operands."""
    if isinstance(value, Unemitted):
        return value.eqn.primitive.name if value.eqn else "", value.inputs
    if (operation := _compat.producer(value)) is None:
        return "", ()
    is_call = operation.name == "func.call"
    name = operation.attributes["callee"].value if is_call else operation.name
    return name, list(operation.operands)


def marked_parts(value: Any, mark: str) -> Sequence[Any]:
    """What the mark of this name says that a value is made of, or nothing if it has none."""
    name, inputs = maker(value)
    return inputs[1:] if mark in name else ()  # functions of one name are numbered


def _inputs(value: Any, name: str) -> Sequence[Any]:
    """The operands of the operation that made `value`, or none unless it has this name."""
    operation = _compat.producer(value)
    return list(operation.operands) if operation is not None and operation.name == name else []


def _past_its_type(value: Any) -> Any:
    """On an Explicit mesh a constraint follows each operation, and only restates its type."""
    constrained = [] if isinstance(value, Unemitted) else _inputs(value, "sdy.sharding_constraint")
    names = ("transpose", "convert", "complex", "negate", "real", "imag")
    is_restated = constrained and any(_inputs(constrained[0], f"stablehlo.{x}") for x in names)
    return constrained[0] if is_restated else value


def _keeps_type(value: Unemitted) -> bool:
    return bool(value.eqn.invars[0].aval.dtype == value.atom.aval.dtype)


def _before_promotion(value: Any) -> Any:
    """x, if `value` is the real x as a complex number."""
    if not isinstance(value, Unemitted):
        cast = _inputs(value, "stablehlo.convert")
        return cast[0] if cast and _compat.is_real_part_type(cast[0], value) else None
    if value.eqn is None or value.eqn.primitive is not lax.convert_element_type_p:
        return None
    is_promotion = value.eqn.invars[0].aval.dtype.name == REAL_PARTS.get(value.atom.aval.dtype.name)
    return value.inputs[0] if is_promotion else None


def _before_conjugation(value: Any, past: Callable[[Any], Any]) -> Any:
    """x, if `value` is its conjugate, which JAX lowers as complex(real(x), -imag(x))."""
    if isinstance(value, Unemitted):
        is_conjugate = value.eqn and value.eqn.primitive is lax.conj_p and _keeps_type(value)
        return value.inputs[0] if is_conjugate else None
    parts = _inputs(value, "stablehlo.complex")
    negated = parts and _inputs(past(parts[1]), "stablehlo.negate")
    whole = negated and _inputs(past(negated[0]), "stablehlo.imag")
    return whole[0] if whole and _inputs(past(parts[0]), "stablehlo.real") == whole else None


def rearrangement(value: Any) -> tuple[str, Any, tuple[int, ...] | None, Sequence[int]] | None:
    """If `value` only rearranges another: how, that other, its shape, and any list of axes."""
    if isinstance(value, Unemitted):
        name, params = (value.eqn.primitive.name, value.eqn.params) if value.eqn else ("", {})
        if name in (*IDENTITIES, "squeeze", "convert_element_type") and _keeps_type(value):
            name = "reshape"
        elif name not in _AXES or params.get("dimensions"):
            return None
        return name, value.inputs[0], value.eqn.invars[0].aval.shape, params.get(_AXES[name], ())
    operation = _compat.producer(value)
    name = "" if operation is None else operation.name.removeprefix("stablehlo.")
    if name not in _AXES:
        return None
    axes = _compat.integer_list(operation, _AXES[name]) if _AXES[name] else ()
    return name, operation.operands[0], _compat.static_shape(operation.operands[0]), axes


def _step_back(value: Any, shape: tuple[int, ...]) -> _Step | None:
    """The value that `value` rearranges, its shape, and where each axis that it had came from."""
    name, earlier, earlier_shape, axes = rearrangement(value) or ("", None, None, ())
    if earlier_shape is None:
        return None
    long_axes = [axis for axis, size in enumerate(earlier_shape) if size > 1]
    if name == "transpose":
        return earlier, earlier_shape, dict(enumerate(axes))
    if name == "broadcast_in_dim":
        return earlier, earlier_shape, {axes[axis]: axis for axis in long_axes}
    targets = [axis for axis, size in enumerate(shape) if size > 1]
    if [shape[axis] for axis in targets] != [earlier_shape[axis] for axis in long_axes]:
        return None
    return earlier, earlier_shape, dict(zip(targets, long_axes, strict=True))
