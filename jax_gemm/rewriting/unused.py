"""Shows `checkify` the values that a function computes and does not use, such as a gradient's loss.

They are dropped before rewriting, or a kernel would store them. In their place stands an equation
that does nothing, except that automatic checks run the function as it was written.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, mlir

from jax_gemm import _compat
from jax_gemm._compat.checks import Checker, only_checks, register_checks
from jax_gemm.rewriting.graph import variables

_only_checked_p = core.Primitive("only_checked")
_only_checked_p.multiple_results = True

_sizes: weakref.WeakKeyDictionary[core.Jaxpr, int] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True, eq=False)
class _Written:
    """No jaxpr, so that nothing which searches a program for products finds these."""

    run: Callable[..., Any] = dataclasses.field(repr=False)


def keep_for_checks(written: core.Jaxpr, live: core.Jaxpr, inputs: Sequence[Any]) -> None:
    if _size(live) == _size(written):
        return
    given = dict(zip(written.invars, inputs, strict=True))
    arrays = {var: x for var, x in given.items() if type(var.aval) is jax.core.ShapedArray}
    run = functools.partial(_run_without_effects, written, list(arrays))
    _only_checked_p.bind(*arrays.values(), written=_Written(run))


def _size(jaxpr: core.Jaxpr) -> int:
    if jaxpr not in _sizes:
        bodies = (x for eqn in jaxpr.eqns for x in core.jaxprs_in_params(eqn.params))
        _sizes[jaxpr] = len(jaxpr.eqns) + sum(map(_size, bodies))
    return _sizes[jaxpr]


def _run_without_effects(written: core.Jaxpr, invars: list[Any], *arrays: Any) -> Any:
    """An effect must not happen twice, so what depends on one is left out too."""
    known, eqns = set(invars), []
    for eqn in written.eqns:
        if only_checks(eqn) and known.issuperset(variables(eqn.invars)):
            eqns.append(eqn)
            known.update(eqn.outvars)
    return jax.core.eval_jaxpr(_compat.new_jaxpr(written, invars, eqns, []), (), *arrays)


def _checks(checker: Checker, *arrays: Any, written: _Written) -> list[Any]:
    if not checker.is_automatic:
        return []
    closed = jax.make_jaxpr(written.run)(*arrays)
    return checker.run(closed.jaxpr, closed.consts, *arrays)


def _batch(axis: Any, arrays: Sequence[Any], places: Sequence[Any], written: _Written) -> Any:
    mapped = jax.vmap(written.run, tuple(places), axis_name=axis.name, axis_size=axis.size)
    return _only_checked_p.bind(*arrays, written=_Written(mapped)), []


_only_checked_p.def_impl(lambda *_, written: [])
_only_checked_p.def_abstract_eval(lambda *_, written: [])
mlir.register_lowering(_only_checked_p, lambda *_, written: [], cacheable=False)
ad.primitive_jvps[_only_checked_p] = lambda arrays, _, **x: (_only_checked_p.bind(*arrays, **x), [])
ad.primitive_transposes[_only_checked_p] = lambda _, *arrays, written: [None] * len(arrays)
_compat.register_batching_rule(_only_checked_p, _batch)
register_checks(_only_checked_p, _checks)
