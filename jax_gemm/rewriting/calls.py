"""How the operands of a `jit` or a `scan` reach its body, and the constants among them."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jax_gemm import _compat
from jax_gemm.rewriting.graph import Eqn

Constants = tuple[tuple[Any, tuple[int, ...]], ...]  # variables, each with its elements


class Passed(NamedTuple):
    outside: Any
    inside: Any
    is_stacked: bool  # the body gets one entry of its first axis at a time


class Carry(NamedTuple):
    """The inputs of a loop's body that its first results replace."""

    start: int = 0
    length: int = 0

    @classmethod
    def of(cls, eqn: Eqn) -> "Carry":
        if eqn.primitive.name == "while":
            return cls(eqn.params["body_nconsts"], len(eqn.outvars))
        return cls(*_compat.scan_counts(eqn)) if eqn.primitive.name == "scan" else cls()

    def pairs(self, inputs: Sequence[Any], results: Sequence[Any]) -> list[tuple[Any, Any]]:
        return list(zip(inputs[self.start : self.start + self.length], results, strict=False))


def body_of(call: Eqn) -> core.Jaxpr:
    body = call.params["jaxpr"]
    return getattr(body, "jaxpr", body)


def passed_by(eqn: Eqn) -> list[Passed]:
    """The operands that a body gets as they are, or slice by slice. A carry is neither."""
    if eqn.primitive.name not in ("jit", "scan", "remat2", "checkpoint"):
        return []
    pairs = list(zip(eqn.invars, body_of(eqn).invars, strict=True))
    fixed, carried = _compat.scan_counts(eqn) if eqn.primitive.name == "scan" else (len(pairs), 0)
    stacked = [Passed(*x, True) for x in pairs[fixed + carried :]]
    return [Passed(*x, False) for x in pairs[:fixed]] + stacked


def orders_among(variables: Iterable[Any], values: Iterable[Any]) -> Constants:
    """Those that list the fields of a word, or their shifts. Others would only defeat a cache."""
    found = []
    for var, value in zip(variables, values, strict=True):
        is_short = _compat.is_plain([var.aval]) and var.aval.size in (2, 4, 8)
        if not (is_short and jnp.issubdtype(var.aval.dtype, jnp.integer)):
            continue
        if isinstance(value, jax.core.Tracer) or not getattr(value, "is_fully_addressable", True):
            continue
        elements = np.asarray(value).ravel().tolist()
        if any(sorted(elements) == list(range(0, x * len(elements), x)) for x in (1, 4, 8)):
            found.append((var, tuple(elements)))
    return tuple(found)


def constants_of(closed: Any) -> Constants:
    values = getattr(closed, "consts", ())
    return orders_among(closed.jaxpr.constvars, values) if values else ()


def constants_inside(eqn: Eqn, constants: Constants) -> Constants:
    known = dict(constants)
    whole = [x for x in (passed_by(eqn) if known else ()) if not x.is_stacked]
    given = (x for x in whole if isinstance(x.outside, core.Var) and x.outside in known)
    return tuple((x.inside, known[x.outside]) for x in given)
