"""Tells quickly that a program has nothing for us, since rewriting it would slow its lowering."""

import dataclasses
import functools
import weakref
from collections.abc import Iterator
from typing import Any

from jax.extend import core

from jax_gemm import _compat
from jax_gemm.families.parts.pace import pace_of
from jax_gemm.lowering.arithmetic import choose_arithmetic, is_highest
from jax_gemm.lowering.product import dense_native
from jax_gemm.lowering.views import Unemitted
from jax_gemm.model.device import Device
from jax_gemm.rewriting.rewrite import is_product
from jax_gemm.rewriting.widening import may_widen
from jax_gemm.routing import xla_speed

# A launch or two. No kernel can save enough of that to clear the route's margins.
_NEGLIGIBLE_SECONDS = 5e-6

_products: weakref.WeakKeyDictionary[Any, list[core.JaxprEqn]] = weakref.WeakKeyDictionary()


def products_in(jaxpr: core.Jaxpr) -> list[core.JaxprEqn]:
    """Its products and those nested in it, each once."""
    if (found := _products.get(jaxpr)) is None:
        found = _products[jaxpr] = list(dict.fromkeys(_each_product(jaxpr)))
    return found


def _each_product(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    for eqn in jaxpr.eqns:
        if is_product(eqn):
            yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from products_in(inner)


def is_all_negligible(jaxpr: core.Jaxpr, device: Device) -> bool:
    """Widening an operand may take much longer than the product itself."""
    return all(is_negligible(x, device) for x in products_in(jaxpr)) and not may_widen(jaxpr)


def is_negligible(eqn: core.JaxprEqn, device: Device) -> bool:
    if eqn.primitive.name != "dot_general":
        return False
    avals = tuple(x.aval for x in (*eqn.invars, *eqn.outvars))
    return _is_negligible(avals, eqn.params["dimension_numbers"], eqn.params["precision"], device)


@functools.lru_cache(maxsize=1024)
def _is_negligible(avals: tuple[Any, ...], numbers: Any, precision: Any, device: Device) -> bool:
    lhs, rhs, out = avals
    arithmetic = choose_arithmetic(lhs.dtype, rhs.dtype, out.dtype, precision)
    if isinstance(arithmetic, str) or not (_compat.is_plain(avals) and lhs.size and rhs.size):
        return True  # only XLA can run it
    params = {"dimension_numbers": numbers, "result_axes": range(out.ndim)}
    problem = dense_native(avals, [Unemitted(None, None)] * 2, params, arithmetic).problem
    launches = xla_speed.work(dataclasses.replace(problem, highest=is_highest(precision)), device)
    return xla_speed.seconds(launches, pace_of(device, problem.dtype)) < _NEGLIGIBLE_SECONDS
