"""Sees through the transpositions, broadcasts, conjugations and complex casts behind an operand."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from jax_gemm import _compat


class View(NamedTuple):
    source: Any  # an MLIR value, stored row-major
    source_shape: tuple[int, ...]
    strides: tuple[int, ...]  # into the source, for each axis of the operand
    conjugated: bool = False
    real: bool = False  # though the operand is complex


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def view_of(value: Any, shape: Sequence[int], batch_axes: Collection[int]) -> View:
    """Sees through a broadcast only along `batch_axes`: kernels want no other stride of 0."""
    source_shape = tuple(shape)
    # Where each axis of the operand is in `value`, if it has more than one element there.
    places = {axis: axis for axis, size in enumerate(shape) if size > 1}
    conjugated = real = False
    while True:
        cast = _inputs(value, "stablehlo.convert")
        if cast and _compat.is_real_part_type(cast[0], value):
            value, real = cast[0], True
            continue
        if (plain := _before_conjugation(value)) is not None:
            value, conjugated = plain, not conjugated
            continue
        if (step := _step_back(value, source_shape)) is None:
            break
        earlier, earlier_shape, moves = step
        if any(place not in moves and axis not in batch_axes for axis, place in places.items()):
            break
        places = {axis: moves[place] for axis, place in places.items() if place in moves}
        value, source_shape = earlier, earlier_shape
    strides = row_major_strides(source_shape)
    operand_strides = (strides[places[axis]] if axis in places else 0 for axis in range(len(shape)))
    return View(value, source_shape, tuple(operand_strides), conjugated, real)


def _inputs(value: Any, name: str) -> Sequence[Any]:
    """The operands of the operation that made `value`, or none unless it has this name."""
    operation = _compat.producer(value)
    return list(operation.operands) if operation is not None and operation.name == name else []


def _before_conjugation(value: Any) -> Any:
    """x, if `value` is complex(real(x), -imag(x)), which is how JAX lowers a conjugate."""
    parts = _inputs(value, "stablehlo.complex")
    negated = parts and _inputs(parts[1], "stablehlo.negate")
    whole = negated and _inputs(negated[0], "stablehlo.imag")
    return whole[0] if whole and _inputs(parts[0], "stablehlo.real") == whole else None


def _step_back(
    value: Any, shape: tuple[int, ...]
) -> tuple[Any, tuple[int, ...], dict[int, int]] | None:
    """The value that `value` rearranges, its shape, and where each axis that it had came from."""
    operation = _compat.producer(value)
    name = None if operation is None else operation.name
    if name not in ("stablehlo.transpose", "stablehlo.broadcast_in_dim", "stablehlo.reshape"):
        return None
    earlier = operation.operands[0]
    earlier_shape = _compat.static_shape(earlier)
    if earlier_shape is None:
        return None
    long_axes = [axis for axis, size in enumerate(earlier_shape) if size > 1]

    if name == "stablehlo.transpose":
        moves = dict(enumerate(_compat.integer_list(operation, "permutation")))
    elif name == "stablehlo.broadcast_in_dim":
        targets = _compat.integer_list(operation, "broadcast_dimensions")
        moves = {targets[axis]: axis for axis in long_axes}
    else:
        targets = [axis for axis, size in enumerate(shape) if size > 1]
        if [shape[axis] for axis in targets] != [earlier_shape[axis] for axis in long_axes]:
            return None
        moves = dict(zip(targets, long_axes, strict=True))
    return earlier, earlier_shape, moves
