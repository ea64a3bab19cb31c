"""Sees a product as rows to be reduced, and relates other arrays' axes to those rows."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import lax

from jax_gemm.lowering.fused import Factors
from jax_gemm.lowering.views import row_major_strides
from jax_gemm.rewriting.graph import Eqn
from jax_gemm.rewriting.patterns import aval_of, roles_of
from jax_gemm.rewriting.translation import Places


class IrreducibleError(Exception):
    """The program does something with the product that no reducing epilogue can."""


class Piece(NamedTuple):
    """A part of an array's axis that lies within one axis of the product."""

    axis: int
    size: int
    place: int  # its stride in the rows, laid end to end


class Rows(NamedTuple):
    """The product, with the axes that come from the operand on one `side` along its rows."""

    product: Eqn
    side: int

    @property
    def _order(self) -> list[int]:
        """The product's axes: the batch, those across the rows, and those along them."""
        batch, lhs = len(roles_of(self.product, 0).batch), len(roles_of(self.product, 0).kept)
        natural = [*range(aval_of(self.product.outvars[0]).ndim)]
        if self.side == 0:
            natural = [*natural[:batch], *natural[batch + lhs :], *natural[batch : batch + lhs]]
        return [self.product.params["result_axes"].index(x) for x in natural]

    @property
    def length(self) -> int:
        operand = aval_of(self.product.invars[self.side])
        return math.prod(roles_of(self.product, self.side).sizes(operand)[1])

    @property
    def operands(self) -> Sequence[Any]:
        return self.product.invars[:: 1 if self.side else -1]

    @property
    def factors(self) -> Factors:
        params, out = self.product.params, aval_of(self.product.outvars[0])
        numbers = tuple(x[:: 1 if self.side else -1] for x in params["dimension_numbers"])
        shape, axes = tuple(out.shape[x] for x in self._order), tuple(range(out.ndim))
        return Factors(params["request"], params["precision"], shape, out.dtype, numbers, axes)

    def pieces(self, shape: Sequence[int], places: Places) -> list[Piece]:
        """Of an array whose axes have these strides in the product, in the array's own order."""
        own = aval_of(self.product.outvars[0]).shape
        moved = dict(zip(self._order, row_major_strides(self.factors.shape), strict=True))
        pieces = []
        for axis, (size, place) in enumerate(zip(shape, places, strict=True)):
            for number, stride in enumerate(row_major_strides(own) if size > 1 else ()):
                starts, ends = (place, stride), (size * place, own[number] * stride)
                start, end = max(starts), min(ends)
                if start >= end:
                    continue
                if end % start or start % min(starts) or max(ends) % end:
                    raise IrreducibleError
                pieces.append(Piece(axis, end // start, moved[number] * start // stride))
        return pieces

    def spread(self, rows: jax.Array, shape: Sequence[int], places: Places) -> jax.Array:
        """One element for each row, with the axes of such an array, less what lies along rows."""
        across = [x for x in self.pieces(shape, places) if x.place >= self.length]
        ordered = outermost_first(across)
        moved = lax.transpose(
            rows.reshape([x.size for x in ordered]), [*map(ordered.index, across)]
        )
        return moved.reshape(
            [math.prod(x.size for x in across if x.axis == y) for y in range(len(shape))]
        )


def outermost_first(pieces: Sequence[Piece]) -> list[Piece]:
    return sorted(pieces, key=lambda x: -x.place)
