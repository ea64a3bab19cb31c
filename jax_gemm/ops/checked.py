"""Shows `checkify` a computation that rewriting has removed."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, mlir

from jax_gemm import _compat
from jax_gemm._compat.checks import Checker, register_checks

_checked_p = core.Primitive("checked_by")
_checked_p.multiple_results = True


@dataclasses.dataclass(frozen=True, eq=False)
class _Removed:
    """No jaxpr, so that nothing which searches a program for products finds these."""

    run: Callable[..., Any] = dataclasses.field(repr=False)


def checked_by(run: Callable[..., Any], *arrays: Any) -> Sequence[Any]:
    """The same arrays. Only under automatic checks is `run` applied to them, for its errors."""
    return _checked_p.bind(*arrays, removed=_Removed(run))


def _checks(checker: Checker, *arrays: Any, removed: _Removed) -> Sequence[Any]:
    if checker.is_automatic:
        closed = jax.make_jaxpr(removed.run)(*arrays)
        checker.run(closed.jaxpr, closed.consts, *arrays)
    return arrays


def _batch(axis: Any, arrays: Sequence[Any], places: Sequence[Any], removed: _Removed) -> Any:
    mapped = jax.vmap(removed.run, tuple(places), axis_name=axis.name, axis_size=axis.size)
    return checked_by(mapped, *arrays), places


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], removed: _Removed) -> Any:
    return checked_by(removed.run, *arrays), tangents


def _transpose(cotangents: Sequence[Any], *arrays: Any, removed: _Removed) -> list[Any]:
    pairs = zip(cotangents, arrays, strict=True)
    return [cotangent if ad.is_undefined_primal(x) else None for cotangent, x in pairs]


_checked_p.def_impl(lambda *arrays, removed: arrays)
_checked_p.def_abstract_eval(lambda *avals, removed: avals)
mlir.register_lowering(_checked_p, lambda _, *values, removed: values, cacheable=False)
ad.primitive_jvps[_checked_p] = _jvp
ad.primitive_transposes[_checked_p] = _transpose
_compat.register_batching_rule(_checked_p, _batch)
_compat.register_partitioning(_checked_p, lambda *arrays, removed: arrays)
register_checks(_checked_p, _checks)
