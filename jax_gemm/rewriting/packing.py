"""Reads the shifts and masks that unpack words as one bitcast, which needs no copy."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gemm.rewriting.graph import Eqn
from jax_gemm.rewriting.integers import constant
from jax_gemm.rewriting.makers import Makers
from jax_gemm.rewriting.parts import Part
from jax_gemm.rewriting.patterns import aval_of

MASKS = {15: "uint4", 255: "uint8"}

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]


class _Field(NamedTuple):
    """The bits of `words` from `shifts` upwards, read as `dtype`."""

    words: Any
    shifts: np.ndarray
    dtype: str


def _shifted(makers: Makers, atom: Any, *names: str) -> tuple[Any, np.ndarray]:
    """What `atom` is a known shift of, and by how much."""
    eqn = makers.of(atom)
    amounts = constant(makers, eqn.invars[1]) if eqn and eqn.primitive.name in names else None
    if eqn is None or amounts is None:
        return makers.source(atom), np.array(0)
    return makers.source(eqn.invars[0]), amounts


def _field(makers: Makers, eqn: Eqn | None) -> _Field | None:
    name = eqn.primitive.name if eqn else ""
    if eqn is None or name not in ("and", "shift_right_logical", "shift_right_arithmetic"):
        return None
    for side in (0, 1) if name == "and" else (0,):
        known, atom = constant(makers, eqn.invars[1 - side]), eqn.invars[side]
        if known is None or known.size != 1:
            continue
        if name == "and" and known.item() in MASKS:
            rightwards = _shifted(makers, atom, "shift_right_logical", "shift_right_arithmetic")
            return _Field(*rightwards, MASKS[known.item()])
        dtype = aval_of(atom).dtype
        bits, is_signed = jnp.iinfo(dtype).bits - known.item(), name == "shift_right_arithmetic"
        if name != "and" and bits in (4, 8) and is_signed == (dtype.kind == "i"):
            words, leftwards = _shifted(makers, atom, "shift_left")
            return _Field(words, known.item() - leftwards, f"{'' if is_signed else 'u'}int{bits}")
    return None


def _bitcast(words: Part, shifts: Sequence[int], dtype: str, axis: int) -> Part | None:
    """The fields of each word along a new axis, if they are all there and in an order we know."""
    bits, count = jnp.iinfo(dtype).bits, len(shifts)
    if count < 2 or count * bits != jnp.iinfo(words.dtype).bits:
        return None
    shape, rank = words.shape, len(words.shape)
    # A bitcast gives the lowest bits first.
    fields = words.then(lambda x: lax.bitcast_convert_type(x, dtype), (*shape, count), dtype)
    if list(shifts) == [bits * x for x in _AWQ_ORDER]:
        fields = fields.reshape((*shape, 2, 4)).transpose((*range(rank), rank + 1, rank))
        fields = fields.reshape((*shape, count))
    elif list(shifts) != [bits * x for x in range(count)]:
        return None
    return fields.transpose((*range(axis), rank, *range(axis, rank)))


def _joined(makers: Makers, eqn: Eqn) -> Part | None:
    """Fields that are cut out one by one, and then stacked or concatenated."""
    fields = []
    for atom in eqn.invars:
        maker = makers.of(atom)
        if maker and maker.primitive.name == "broadcast_in_dim":  # as in `low[..., None]`
            atom, axes = maker.invars[0], list(maker.params["broadcast_dimensions"])
            if aval_of(atom).size != aval_of(maker.outvars[0]).size or axes != sorted(axes):
                return None
        field = _field(makers, makers.of(atom))
        if field is None or field.shifts.size != 1 or field.words.aval.shape != aval_of(atom).shape:
            return None
        fields.append(field)
    first, piece = fields[0], aval_of(eqn.invars[0])
    are_alike = all(x.words is first.words and x.dtype == first.dtype for x in fields)
    if not are_alike or any(aval_of(x).shape != piece.shape for x in eqn.invars):
        return None
    axis = eqn.params["axis" if eqn.primitive.name == "stack" else "dimension"]
    words = Part.of(first.words).reshape(piece.shape, piece)
    values = _bitcast(words, [x.shifts.item() for x in fields], first.dtype, axis)
    return values and values.reshape(aval_of(eqn.outvars[0]).shape, eqn.outvars[0].aval)


def unpacked(makers: Makers, eqn: Eqn, compact: Callable[[Any], Part]) -> Part | None:
    """The result of `eqn` in a narrow type, if it is every field of some words."""
    if eqn.primitive.name in ("stack", "concatenate"):
        return _joined(makers, eqn)
    field = _field(makers, eqn)
    if field is None or field.shifts.size == 1 or field.shifts.size not in field.shifts.shape:
        return None
    axis, shape = field.shifts.shape.index(field.shifts.size), aval_of(eqn.outvars[0]).shape
    words = compact(field.words)
    if words.shape != (*shape[:axis], 1, *shape[axis + 1 :]):
        return None
    words = words.reshape((*shape[:axis], *shape[axis + 1 :]))
    return _bitcast(words, field.shifts.ravel().tolist(), field.dtype, axis)
