"""Lowers a product whose rows fall into groups that only the device knows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jax_gemm.lowering import native
from jax_gemm.lowering.arithmetic import Arithmetic
from jax_gemm.lowering.gathered import marked_operand
from jax_gemm.lowering.native import Native
from jax_gemm.lowering.routes import Route
from jax_gemm.lowering.site import Site
from jax_gemm.lowering.views import view_of
from jax_gemm.model.problem import Axis, Grouping, Problem, operands_of_type, or_unit
from jax_gemm.model.signature import Signature
from jax_gemm.routing.request import Request


def decide_ragged(
    site: Site,
    operands: Sequence[Any],
    request: Request,
    meaning: Callable[..., jax.Array],
    precision: Any,
) -> Route:
    """The operands are those of the ragged primitive: a, b and the starts."""
    as_native = functools.partial(ragged_native, (*site.avals_in[:2], *site.avals_out), operands)
    return native.decide(site, operands, request, meaning, precision, as_native)


def ragged_native(avals: Sequence[Any], operands: Sequence[Any], arithmetic: Arithmetic) -> Native:
    """`avals` are those of a, b and the result."""
    lhs, rhs, out = avals
    sums_groups = out.ndim == 3
    views = [view_of(operands[0], lhs.shape, ()), view_of(operands[1], rhs.shape, ())]
    (a_row, a_k), (*b_group, b_k, b_column) = (view.strides for view in views)
    rows, columns = out.shape[-2:]
    if sums_groups:
        a_row, a_k = a_k, a_row
        groups = Axis(out.shape[0], 0, 0, rows * columns)
    else:
        groups = Axis(rhs.shape[0], 0, b_group[0], 0)
    m, n = or_unit(Axis(rows, a_row, 0, columns)), or_unit(Axis(columns, 0, b_column, 1))
    k = or_unit(Axis(rhs.shape[-2], a_k, b_k, 0))
    types = (*operands_of_type(arithmetic.operands), arithmetic.result)
    problem = Problem((groups,), m, n, (k,), *types, grouping=Grouping(sums_groups))
    marked = marked_operand(problem, views, arithmetic)
    return Native(problem, views, lambda a, b, x: Signature(a, b, starts=x), marked=marked)
