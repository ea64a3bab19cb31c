"""Models XLA's loop fusion: how one equation changes the origins and fates of its values."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax_gemm.model.elements import CHUNK_BYTES, REAL_PARTS
from jax_gemm.model.epilogue import FOLDED_BY_XLA, OPERATIONS
from jax_gemm.model.narrow import CODES
from jax_gemm.model.region import Fate, Origin

MOST_SOURCES = 8  # a value that is made from more arrays than this is taken to be stored
WIDENED = "widened.by_jax_gemm"  # a primitive, and the function that it is lowered to

# These sets hold the names of JAX's primitives.
_VIEWS = {"transpose", "reshape", "squeeze", "conj", "copy", "name", "stop_gradient", "pvary"}
_VIEWS |= {"sharding_constraint", "reshard", WIDENED}
_SLICES = {"slice", "dynamic_slice", "split"}
_SCALINGS = {*FOLDED_BY_XLA, "add_any", "convert_element_type"}
_LOOPS = {*OPERATIONS, *_SCALINGS, *_VIEWS, *_SLICES, "broadcast_in_dim", "select_n", "clamp"}
_LOOPS |= {"and", "or", "xor", "not", "square", "integer_pow", "erf_inv", "bitcast_convert_type"}
_LOOPS |= {"shift_left", "shift_right_logical", "shift_right_arithmetic", "reduce_precision"}
_LOOPS |= {"gather", "concatenate", "pad", "rev", "stack", "tile", "one_minus_square", "iota"}
_REDUCTIONS = {f"reduce_{x}" for x in ("sum", "prod", "max", "min", "and", "or")}
_REDUCTIONS |= {"argmax", "argmin"}


def is_ours(eqn: Any) -> bool:
    return bool(eqn.primitive.name.startswith("jax_gemm"))


def _size(aval: Any) -> int:
    shape = getattr(aval, "shape", ())
    return math.prod(shape) if all(isinstance(size, int) for size in shape) else 1


def bytes_of(aval: Any) -> int:
    dtype = getattr(aval, "dtype", None)
    if (code := CODES.get(getattr(dtype, "name", ""))) is not None:
        return _size(aval) * code.bits // 8
    return _size(aval) * int(getattr(dtype, "itemsize", 1))


def stored(aval: Any) -> Origin:
    """The origin of an array that is in memory."""
    is_narrow = bytes_of(aval) <= 2 * _size(aval) and hasattr(aval, "dtype")
    return Origin(bytes_of(aval), narrow_dtype=aval.dtype.name if is_narrow else None)


class Made(NamedTuple):
    origin: Origin
    sources: dict[Any, int]  # the bytes read from each array, so one that is read twice counts once
    has_new_axes: bool = False  # it was broadcast or reshaped since it was stored


def passed_back(eqn: Any, fate: Fate) -> Fate:
    """The fate that an equation gives its operands, from that of its results."""
    name = eqn.primitive.name
    if name in _REDUCTIONS or name in ("slice", "dynamic_slice"):
        return Fate.REDUCED
    if name in ("dot_general", "ragged_dot_general") or is_ours(eqn):
        return Fate.MULTIPLIED
    if name not in _LOOPS or name == "gather":
        return Fate.STORED
    if name in _VIEWS or fate == Fate.REDUCED:
        return fate
    return Fate.SCALED if name in _SCALINGS and fate != Fate.MAPPED else Fate.MAPPED


def _is_aligned_slice(eqn: Any) -> bool:
    """Whether it takes whole entries of the first axis, which a call can read where they lie."""
    whole, part = eqn.invars[0].aval, eqn.outvars[0].aval
    if whole.shape[1:] != part.shape[1:] or not _size(whole) or eqn.params.get("strides"):
        return False
    first = (eqn.params.get("start_indices") or (1,))[0]
    entry_bytes = bytes_of(whole) * math.prod(whole.shape[1:]) // _size(whole)
    offset = first * entry_bytes
    return isinstance(offset, int) and offset % CHUNK_BYTES == 0


def made_by(eqn: Any, inputs: Sequence[Made], var: Any) -> Made:
    name, out = eqn.primitive.name, var.aval
    if name == WIDENED:
        return inputs[0]
    origins = [x.origin for x in inputs]
    large = [x for x, atom in zip(origins, eqn.invars, strict=True) if _size(atom.aval) > 1]
    if name in ("add", "add_any", "sub", "max"):
        ranges_widely = all(x.ranges_widely for x in origins)
    else:
        ranges_widely = name in ("exp", "exp2") or any(x.ranges_widely for x in large)
        ranges_widely &= name in _LOOPS and name not in ("log", "log1p")
    sources = {source: size for x in inputs for source, size in x.sources.items()}
    if name in _SLICES or name == "gather":
        share = min(1, _size(out) / max(1, _size(eqn.invars[0].aval)))
        sources = {var: round(share * origins[0].read_bytes)}
    if name not in _LOOPS or len(sources) > MOST_SOURCES:
        return Made(stored(out)._replace(ranges_widely=ranges_widely), {var: bytes_of(out)})

    is_promotion = name == "convert_element_type" and (
        eqn.invars[0].aval.dtype.name == REAL_PARTS.get(out.dtype.name)
    )
    is_view = name in _VIEWS or name == "broadcast_in_dim" or is_promotion
    is_view = is_view or (name in _SLICES and _is_aligned_slice(eqn))
    keeps_values = is_view or name in _SLICES or name in ("convert_element_type", "mul", "div")
    narrow_dtype = large[0].narrow_dtype if keeps_values and len(large) == 1 else None
    origin = Origin(
        sum(sources.values()),
        not is_view or origins[0].is_computed,
        narrow_dtype or stored(out).narrow_dtype,
        ranges_widely,
        any(x.is_stretched for x in origins) or (name in _SCALINGS and _stretches(eqn, inputs)),
    )
    has_new_axes = name in ("broadcast_in_dim", "reshape") or any(x.has_new_axes for x in inputs)
    return Made(origin, sources, has_new_axes)


def _stretches(eqn: Any, inputs: Sequence[Made]) -> bool:
    sizes = (
        _size(atom.aval) for atom, x in zip(eqn.invars, inputs, strict=True) if not x.has_new_axes
    )
    return any(1 < size < _size(eqn.outvars[0].aval) for size in sizes)


def resized(origin: Origin, before: Any, after: Any) -> Origin:
    """The origin with its bytes rescaled, from a whole array to its shard or the other way."""
    return origin._replace(
        read_bytes=origin.read_bytes * _size(after.aval) // max(1, _size(before.aval))
    )
