"""Finds the codes and the factors behind a widened operand, and lays out the factors."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_gemm.lowering.loop_fusion import WIDENED
from jax_gemm.lowering.views import (
    View,
    aval_behind,
    maker,
    marked_parts,
    rearrangement,
    row_major_strides,
)
from jax_gemm.model.elements import HALF_FLOATS
from jax_gemm.model.narrow import CODES, GROUP_MULTIPLE, Narrow
from jax_gemm.model.problem import Buffer, Problem

_WIDE_TYPES = (*HALF_FLOATS, "float32")  # each holds every code exactly


class Coded(NamedTuple):
    """Takes the place of a narrow operand's array."""

    codes: jax.Array
    factors: tuple[jax.Array, ...]


class _Piece(NamedTuple):
    """A part of one of the problem's axes, along which each factor either varies or does not."""

    size: int
    stride: int  # in the codes
    varies: tuple[bool, ...]


class Stored(NamedTuple):
    """How a widened operand is stored."""

    parts: Sequence[Any]  # the codes and then the factors, as MLIR values or `Unemitted` ones
    avals: Sequence[Any]
    narrow: Narrow
    batch_and_groups: Sequence[_Piece] = ()
    line: Sequence[_Piece] = ()

    def coded(self, codes: jax.Array, *factors: jax.Array) -> Coded:
        return Coded(codes, tuple(itertools.starmap(self._laid_out, enumerate(factors))))

    def _laid_out(self, kind: int, factor: jax.Array) -> jax.Array:
        """As `Narrow` describes. XLA makes no copy if the factor lies that way already."""
        wanted = (*self.batch_and_groups, *self.line)
        given = sorted(wanted, key=lambda x: -x.stride)
        factor = factor.reshape([x.size if x.varies[kind] else 1 for x in given])
        whole = jnp.broadcast_to(factor, [x.size for x in given]).astype(self.narrow.factor_dtype)
        length = math.prod(x.size for x in self.line)
        lines = whole.transpose(list(map(given.index, wanted))).reshape(-1, length)
        padding = self.narrow.factor_pitch(length) - length
        return jnp.pad(lines, [(0, 0), (0, padding)]) if padding else lines


def stored_as(view: View, problem: Problem, buffer: Buffer) -> Stored | None:
    """None unless the operand is widened from codes, by factors that a kernel can take."""
    if problem.dtype not in _WIDE_TYPES or len(problem.k) > 1 or problem.indexing:
        return None
    parts, avals = parts_behind(view.source)
    if not parts:
        return None
    codes, *factors = avals
    if not factors:
        return Stored(parts, avals, Narrow(codes.dtype.name, repeats=0))
    pieces = _pieces(codes.shape, [x.shape for x in factors], problem, buffer)
    if pieces is None:
        return None

    def pieces_of(axis: Any) -> list[_Piece]:
        stride = axis.stride(buffer)
        return [x for x in pieces if stride <= x.stride < stride * axis.size]

    batch = [piece for axis in problem.batch for piece in pieces_of(axis)]
    k, outer = pieces_of(problem.k[0]), pieces_of(problem.outer(buffer))
    for groups_k, grouped, line in ((True, k, outer), (False, outer, k)):
        (shared, group), (_, repeats) = _sharing(grouped), _sharing(line)
        if group % GROUP_MULTIPLE == 0:
            factor_dtype = _factor_dtype(problem.dtype, *(x.dtype.name for x in avals))
            narrow = Narrow(codes.dtype.name, len(factors), factor_dtype, group, groups_k, repeats)
            groups = [x for x in grouped if x not in shared]
            return Stored(parts, avals, narrow, [*batch, *groups], line)
    return None


def _sharing(axis: Sequence[_Piece]) -> tuple[list[_Piece], int]:
    """The innermost pieces along which no factor varies, and their size, or 0 if they are all."""
    shared = list(itertools.takewhile(lambda x: not any(x.varies), reversed(axis)))
    return shared, math.prod(x.size for x in shared) if len(shared) < len(axis) else 0


def _pieces(
    shape: Sequence[int], factor_shapes: Sequence[Sequence[int]], problem: Problem, buffer: Buffer
) -> list[_Piece] | None:
    """Cuts the codes wherever an axis or a block ends, or gives None if those do not nest."""
    axes = list(zip(shape, row_major_strides(shape), strict=True))
    spans = [  # for each factor, the ranges of strides along which it varies
        [
            (size // count * stride, size * stride)
            for (size, stride), count in zip(axes, x, strict=True)
        ]
        for x in factor_shapes
    ]
    ends = {math.prod(shape), *(axis.stride(buffer) for axis in problem.axes)}
    ends |= {end for each in spans for span in each if span[0] < span[1] for end in span}
    cuts = list(itertools.pairwise(sorted(ends - {0} | {1}, reverse=True)))
    if any(outer % stride for outer, stride in cuts):
        return None
    return [
        _Piece(outer // stride, stride, tuple(any(x <= stride < y for x, y in z) for z in spans))
        for outer, stride in cuts
    ]


def _factor_dtype(wide: str, codes: str, scales: str, zero_points: str | None = None) -> str:
    """The type that is multiplied in, if a weight is then still rounded only once."""
    if zero_points is None:
        return wide if scales == wide else "float32"
    types = (codes, zero_points)
    are_small = all(x in CODES and not CODES[x].exponent_bits for x in types)
    is_exact = are_small and (codes == zero_points or all(CODES[x].bits == 4 for x in types))
    return wide if scales == wide and is_exact else "float32"


def parts_behind(value: Any) -> tuple[Sequence[Any], list[Any]]:
    """The codes and any factors from which `value` comes, in its own order, and their types."""
    avals = list(map(aval_behind, parts := _parts(value)))
    return (parts, avals) if all(x and x.dtype.name != "float64" for x in avals) else ((), [])


def _parts(value: Any) -> Sequence[Any]:
    while aval := aval_behind(value):
        if aval.dtype.name in CODES:
            return [value]
        if aval.dtype.name not in _WIDE_TYPES:
            break
        if parts := marked_parts(value, WIDENED):
            return parts
        name, inputs = maker(value)
        step = rearrangement(value)
        if name not in ("convert_element_type", "stablehlo.convert") and not (
            step and step[0] == "reshape"
        ):
            break
        value = inputs[0]
    return ()
