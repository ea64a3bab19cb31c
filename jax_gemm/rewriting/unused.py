"""Shows `checkify` the values that a function computes and does not use, such as a gradient's loss.

They are dropped before rewriting, or a kernel would store them. So automatic checks also run the
function as it was written.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from jax_gemm import _compat
from jax_gemm._compat.checks import can_be_checked_twice
from jax_gemm.ops.checked import checked_by
from jax_gemm.rewriting.graph import variables

_sizes: weakref.WeakKeyDictionary[core.Jaxpr, int] = weakref.WeakKeyDictionary()


def keep_for_checks(written: core.Jaxpr, live: core.Jaxpr, inputs: Sequence[Any]) -> None:
    if _size(live) == _size(written):
        return
    given = dict(zip(written.invars, inputs, strict=True))
    arrays = {var: x for var, x in given.items() if type(var.aval) is jax.core.ShapedArray}
    checked_by(functools.partial(_run_again, written, list(arrays)), *arrays.values())


def _size(jaxpr: core.Jaxpr) -> int:
    if jaxpr not in _sizes:
        bodies = (x for eqn in jaxpr.eqns for x in core.jaxprs_in_params(eqn.params))
        _sizes[jaxpr] = len(jaxpr.eqns) + sum(map(_size, bodies))
    return _sizes[jaxpr]


def _run_again(written: core.Jaxpr, invars: list[Any], *arrays: Any) -> Any:
    """Leaves out what cannot run twice, and what depends on that."""
    known, eqns = set(invars), []
    for eqn in written.eqns:
        if can_be_checked_twice(eqn) and known.issuperset(variables(eqn.invars)):
            eqns.append(eqn)
            known.update(eqn.outvars)
    return jax.core.eval_jaxpr(_compat.new_jaxpr(written, invars, eqns, []), (), *arrays)
