"""Finds the equations that take a product, or a value as large that comes from it."""

import collections
import math
from collections.abc import Callable, Iterable
from typing import Any

from jax import lax

from jax_gemm import _compat
from jax_gemm.model.epilogue import MAX_WEIGHTED_SUMS
from jax_gemm.ops.product_primitive import product_p
from jax_gemm.rewriting.graph import Eqn, Graph
from jax_gemm.rewriting.patterns import aval_of, roles_of
from jax_gemm.rewriting.reducing.passes import REDUCTIONS
from jax_gemm.rewriting.reducing.rows import IrreducibleError
from jax_gemm.rewriting.translation import body_of_call, is_translatable
from jax_gemm.routing.request import Request

MOST_EQUATIONS = 128
PRODUCTS = (product_p, lax.dot_general_p)
_LEAST_PRODUCT = 2**18  # elements. Storing fewer takes XLA less time than a launch


def is_worth_a_search(result: Any, request: Request) -> bool:
    return request.regroups and is_large(result, 1 if request.name else _LEAST_PRODUCT)


def reached(
    starts: Iterable[Eqn], steps: Callable[[Eqn], Iterable[Any]], most: float = math.inf
) -> set[Eqn]:
    """The nearest come first, so that a search which must fail does so soon."""
    waiting = collections.deque(starts)
    found = set(waiting)
    while waiting:
        new = set(steps(waiting.popleft())) - found
        found |= new
        waiting += new
        if len(found) > most:
            raise IrreducibleError
    return found


def is_large(atom: Any, size: int) -> bool:
    return _compat.is_plain([atom.aval]) and atom.aval.size >= size


def is_a_loop(eqn: Eqn) -> bool:
    is_call = body_of_call(eqn) is not None
    return (
        is_call
        or eqn.primitive in (lax.transpose_p, lax.iota_p)
        or is_translatable(eqn, on_words=True)
    )


def _has_few_columns(eqn: Eqn) -> bool:
    """Whether it is a product, with an operand that is narrow enough to be the weights of sums."""
    if eqn.primitive not in PRODUCTS:
        return False
    kept = (roles_of(eqn, side).sizes(aval_of(x))[1] for side, x in enumerate(eqn.invars))
    return (
        _compat.is_plain([*map(aval_of, eqn.invars)])
        and min(map(math.prod, kept)) <= MAX_WEIGHTED_SUMS
    )


def takers_of(graph: Graph, maker: Eqn, size: int) -> set[Eqn]:
    """With the product's maker itself. Raises `IrreducibleError` unless all end in reductions."""

    def users_of_large(eqn: Eqn) -> list[Eqn]:
        large = [x for x in eqn.outvars if is_large(x, size)]
        shrinks = (
            eqn.primitive.name in REDUCTIONS
            or eqn.primitive is lax.gather_p
            or _has_few_columns(eqn)
        )
        may_take = eqn is maker or is_a_loop(eqn) or (shrinks and not large)
        if not may_take or any(map(graph.is_returned, large)):
            raise IrreducibleError
        return [user for var in large for user in graph.users(var)]

    return reached([maker], users_of_large, MOST_EQUATIONS)
