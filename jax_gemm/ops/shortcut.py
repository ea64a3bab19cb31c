"""A piece of a program, beside a faster way to its results that only a kernel can take.

Which of the two runs is decided when it is lowered, as for any product. A transformation such as
`grad` replaces it with the faster way if that has rules, and otherwise with the plain piece.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad

from jax_gemm import _compat
from jax_gemm._compat.checks import Checker
from jax_gemm.lowering.mesh.explicit import with_auto_axes
from jax_gemm.lowering.neighbours import with_neighbours
from jax_gemm.lowering.routes import Route
from jax_gemm.lowering.site import Site
from jax_gemm.lowering.trial import DeclinedError, natively_or_else
from jax_gemm.ops.rules import define_rules
from jax_gemm.routing.request import Request

shortcut_p = core.Primitive("jax_gemm_shortcut")
shortcut_p.multiple_results = True


class Shortcut(abc.ABC):
    is_optional = True  # if refused, run the plain piece, which also obeys `implementation`
    takes_split_types = False  # it can be traced with the types of an Explicit mesh

    @property
    def has_rules(self) -> bool:
        """Whether JAX's transformations apply to it, and not to the plain piece."""
        return True

    @abc.abstractmethod
    def __call__(self, *inputs: Any) -> Sequence[jax.Array]: ...

    def is_worth(self, route: Route) -> bool:
        """Whether to take it, given that its own products would all run on kernels."""
        return True

    def on_a_mesh(self) -> "Shortcut":
        """This shortcut, for a program that runs on several devices."""
        return self

    def on_xla(self, plain: Callable[..., Any], *inputs: Any) -> Any:
        """Runs the plain piece where only XLA can, or raises if `implementation` forbids that."""
        return plain(*inputs)

    @abc.abstractmethod
    def inside(self, outer: Request) -> "Shortcut":
        """This shortcut, with the settings of an enclosing `accelerate` applied."""


class Withdrawn(Shortcut):
    """Always leaves the plain piece to run."""

    has_rules = False

    def __call__(self, *inputs: Any) -> Sequence[jax.Array]:
        raise DeclinedError

    def inside(self, outer: Request) -> Shortcut:
        return self


def _as_function(plain: core.Jaxpr) -> Callable[..., Any]:
    return functools.partial(jax.core.eval_jaxpr, plain, ())


def _unfolded(plain: core.Jaxpr, fast: Shortcut) -> Callable[..., Any]:
    return fast if fast.has_rules and _can_trace(plain, fast) else _as_function(plain)


def _can_trace(plain: core.Jaxpr, fast: Shortcut) -> bool:
    avals: list[Any] = [var.aval for var in (*plain.invars, *plain.outvars)]
    if fast.takes_split_types:
        return True
    meshes = {x.sharding.mesh for x in avals if not x.sharding.mesh.empty}
    return len(meshes) < 2 and not _compat.has_split(avals)


def _of_some(operands: Sequence[Any], places: Sequence[int], **params: Any) -> Callable[..., Any]:
    def function(*chosen: Any) -> list[Any]:
        given = dict(zip(places, chosen, strict=True))
        return list(_unfolded(**params)(*(given.get(at, x) for at, x in enumerate(operands))))

    return function


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    places = [at for at, x in enumerate(tangents) if not isinstance(x, ad.Zero)]
    function = _of_some(primals, places, **params)
    return jax.jvp(function, [primals[at] for at in places], [tangents[at] for at in places])


def _transpose(cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
    places = [at for at, x in enumerate(operands) if ad.is_undefined_primal(x)]
    zeros = (ad.zeros_like_aval(operands[at].aval) for at in places)
    _, pull_back = jax.vjp(_of_some(operands, places, **params), *zeros)
    pulled = dict(zip(places, pull_back(list(map(ad.instantiate_zeros, cotangents))), strict=True))
    return [pulled.get(at) for at in range(len(operands))]


def _batch(_: Any, operands: Sequence[Any], axes: Sequence[int | None], **params: Any) -> Any:
    results = jax.vmap(_unfolded(**params), tuple(axes))(*operands)
    return results, [0] * len(results)


def _decide(site: Site, *operands: Any, plain: core.Jaxpr, fast: Shortcut) -> Route:
    told = _as_function(with_neighbours(plain, site.neighbours))
    fast = fast.on_a_mesh() if site.may_be_sharded else fast
    faster = (
        fast if _can_trace(plain, fast) else with_auto_axes(fast, site.avals_in, site.avals_out)
    )
    first, second = (Route.of(x, site, operands) for x in (faster, told))
    route = natively_or_else(first, second, site, fast.is_optional)
    return route if fast.is_worth(route) else second


def _checks(checker: Checker, *operands: Any, plain: core.Jaxpr, fast: Shortcut) -> Any:
    if checker.is_automatic:  # a kernel would hide the indices and the values in between
        return checker.run(plain, (), *operands)
    return shortcut_p.bind(*operands, plain=plain, fast=fast)


define_rules(
    shortcut_p,
    abstract_eval=lambda *_, plain, fast: [var.aval for var in plain.outvars],
    batch=_batch,
    transpose=_transpose,
    decide=_decide,
    on_xla=lambda *operands, plain, fast: fast.on_xla(_as_function(plain), *operands),
    checks=_checks,
)
ad.primitive_jvps[shortcut_p] = _jvp
# Each trace makes new pieces, so compiling one would be work thrown away.
shortcut_p.def_impl(lambda *operands, **params: _unfolded(**params)(*operands))
