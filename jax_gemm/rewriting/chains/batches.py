"""Finds the values that come from a batch of small products, and which axes are that batch."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from jax import lax

from jax_gemm import _compat
from jax_gemm.families import FAMILIES
from jax_gemm.lowering.arithmetic import choose_arithmetic
from jax_gemm.model.chain import MAX_DEPTH, MAX_SIDE
from jax_gemm.model.elements import FLOATS
from jax_gemm.model.problem import Feature
from jax_gemm.ops.product_primitive import product_p
from jax_gemm.rewriting.graph import Eqn, variables
from jax_gemm.rewriting.patterns import aval_of, result_axes, roles_of
from jax_gemm.rewriting.translation import (
    body_of_call,
    is_translatable,
    only_adds_or_drops_axes,
    only_rearranges,
)
from jax_gemm.routing.request import Request

LEAST_BATCH = 1024  # the products of a smaller one take little more than their launches
_NAMES = (None, "native", *(x.name for x in FAMILIES.values() if Feature.CHAIN in x.features))

Axes = tuple[int, ...]


class Batch(NamedTuple):
    axes: Axes  # in the order that the first product has them, and each longer than 1
    request: Request  # that the products have


def long_axes(atom: Any) -> Axes:
    return tuple(axis for axis, size in enumerate(aval_of(atom).shape) if size > 1)


def small_axes(atom: Any, batch: Axes) -> Axes:
    return tuple(axis for axis in long_axes(atom) if axis not in batch)


def size_along(atom: Any, axes: Iterable[int]) -> int:
    return math.prod(aval_of(atom).shape[axis] for axis in axes)


def operand_type(product: Eqn) -> str | None:
    """What a chain would multiply in, if it can give the product's types and precision."""
    lhs, rhs, out = dtypes = [aval_of(x).dtype for x in (*product.invars, *product.outvars)]
    if any(x.name not in FLOATS for x in dtypes):
        return None
    arithmetic = choose_arithmetic(lhs, rhs, out, product.params["precision"])
    if isinstance(arithmetic, str) or arithmetic.result != out.name:
        return None
    drops_a_part = "c" in (lhs.kind, rhs.kind) and out.kind != "c"  # no formula converts so
    return None if drops_a_part else arithmetic.operands


def _is_plain(eqn: Eqn) -> bool:
    avals = [aval_of(x) for x in (*eqn.invars, *eqn.outvars)]
    is_whole = _compat.is_plain(avals) and not _compat.has_split(avals)
    return is_whole and len(eqn.outvars) == 1 and all(x.size for x in avals)


def _keeps_its_axes(eqn: Eqn) -> bool:
    if (body := body_of_call(eqn)) is not None:
        return all(map(_keeps_its_axes, body.jaxpr.eqns))
    return eqn.primitive is not lax.reshape_p or only_adds_or_drops_axes(eqn)


def is_a_step(eqn: Eqn) -> bool:
    """Whether a stage's formula can hold it."""
    is_known = eqn.primitive is lax.transpose_p or is_translatable(eqn)
    return is_known and _is_plain(eqn) and _keeps_its_axes(eqn)


def is_a_view(eqn: Eqn) -> bool:
    """For a step: whether a product could read through it."""
    return eqn.primitive in (lax.transpose_p, lax.conj_p) or only_rearranges(eqn)


def _request_of(product: Eqn) -> Request | None:
    request: Request = product.params["request"]._replace(derived=False, recognised=False)
    return request if request.regroups and request.name in _NAMES else None


def _is_small(product: Eqn, batch: Axes) -> bool:
    """Whether each member of that batch is a small matrix, or the transpose of one."""
    (out,), origins = product.outvars, result_axes(product)
    small = small_axes(out, batch)
    rows = tuple(x for x in small if origins[x].rhs is None)
    columns = tuple(x for x in small if origins[x].lhs is None)
    return (
        small in (rows + columns, columns + rows)
        and max(size_along(out, rows), size_along(out, columns)) <= MAX_SIDE
        and size_along(product.invars[0], roles_of(product, 0).summed) <= MAX_DEPTH
    )


def first_batch(eqn: Eqn) -> Batch | None:
    """For a small product: all the axes but the last short one that each side has alone."""
    if eqn.primitive is not product_p or not _is_plain(eqn):
        return None
    (out,), origins = eqn.outvars, result_axes(eqn)
    short = [x for x in long_axes(out) if size_along(out, [x]) <= MAX_SIDE]
    small = [y for side in (0, 1) for y in [x for x in short if origins[x][side] is None][-1:]]
    axes = tuple(x for x in long_axes(out) if x not in small)
    # If each side lacks a part of the batch, that is the rows and columns of one large product.
    is_a_batch = any(all(origins[x][side] is not None for x in axes) for side in (0, 1))
    if not (is_a_batch and size_along(out, axes) >= LEAST_BATCH and _is_small(eqn, axes)):
        return None
    request = _request_of(eqn)
    return Batch(axes, request) if request and operand_type(eqn) else None


def _axes_after(eqn: Eqn, place: int, axes: Axes) -> Axes | None:
    """Where the batch of an operand is in the result, if a stage can take the equation."""
    source, out = eqn.invars[place], eqn.outvars[0]
    if eqn.primitive is product_p:
        moved = {x[place]: axis for axis, x in enumerate(result_axes(eqn))}
        after = tuple(moved[x] for x in axes if x in moved)
        return after if len(after) == len(axes) and _is_small(eqn, after) else None
    if eqn.primitive is lax.reduce_sum_p:
        summed = eqn.params["axes"]
        is_inside = set(summed).isdisjoint(axes) and aval_of(out).dtype.name in FLOATS
        return tuple(x - sum(int(y) < x for y in summed) for x in axes) if is_inside else None
    if eqn.primitive is lax.transpose_p:
        return tuple(map(eqn.params["permutation"].index, axes))
    if eqn.primitive is lax.broadcast_in_dim_p:
        return tuple(int(eqn.params["broadcast_dimensions"][x]) for x in axes)
    if only_rearranges(eqn):
        return tuple(long_axes(out)[long_axes(source).index(x)] for x in axes)
    # A call may broadcast its operands in any way.
    return None if body_of_call(eqn) and aval_of(source).shape != aval_of(out).shape else axes


class Batches:
    """Goes through equations in their order, and hands each value's batch on to its users."""

    def __init__(self, eqns: Iterable[Eqn]) -> None:
        self.of: dict[Any, Batch] = {}
        self._inherited: set[Any] = set()
        for eqn in eqns:
            if batch := self._handed_to(eqn):
                self._inherited.add(eqn.outvars[0])
            if batch := batch or first_batch(eqn):
                self.of[eqn.outvars[0]] = batch

    def has(self, eqn: Eqn) -> bool:
        return len(eqn.outvars) == 1 and eqn.outvars[0] in self.of

    def continues(self, eqn: Eqn) -> bool:
        """Whether it has the batch of those of its operands that have one."""
        return self.has(eqn) and eqn.outvars[0] in self._inherited

    def _handed_to(self, eqn: Eqn) -> Batch | None:
        known = {id(x): self.of[x] for x in variables(eqn.invars) if x in self.of}
        requests = {x.request for x in known.values()}
        if len(requests) != 1 or not _is_plain(eqn):
            return None
        (request,) = requests
        if eqn.primitive is product_p:
            can_be_taken = operand_type(eqn) is not None and _request_of(eqn) == request
        else:
            can_be_taken = eqn.primitive is lax.reduce_sum_p or is_a_step(eqn)
        if not can_be_taken:
            return None
        given = [(at, known[id(x)]) for at, x in enumerate(eqn.invars) if id(x) in known]
        axes, *others = {_axes_after(eqn, place, x.axes) for place, x in given}
        if others or axes is None:
            return None
        is_small = size_along(eqn.outvars[0], small_axes(eqn.outvars[0], axes)) <= MAX_SIDE**2
        return Batch(axes, request) if is_small else None
