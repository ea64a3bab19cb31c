"""Our rules for `checkify`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax._src import ad_checkpoint, checkify, config, shard_map
from jax.extend import core

from jax_gemm import _compat


def register_checks(primitive: core.Primitive, checks: Callable[..., Any]) -> None:
    """`checks(checker, *operands, **params)` gives the results, and tells a `Checker` of errors."""

    def rule(*arguments: Any, **params: Any) -> tuple[Any, Any]:
        at = [isinstance(x, checkify.Error) for x in arguments].index(True)
        checker = Checker(arguments[:at], *arguments[at : at + 2])
        results = checks(checker, *arguments[at + 2 :], **params)
        return checker.error, results

    checkify.error_checks[primitive] = rule


@dataclasses.dataclass
class Checker:
    """The state of a `checkify` transformation."""

    context: tuple[Any, ...]  # leading arguments that only newer versions of JAX pass
    error: Any
    enabled: frozenset[Any]

    @property
    def is_automatic(self) -> bool:
        return not self.enabled <= checkify.user_checks

    def run(self, jaxpr: core.Jaxpr, consts: Any, *operands: Any) -> list[Any]:
        errors, tree = jax.tree.flatten(self.error)
        arguments: Any = (*self.context, jaxpr, consts, self.enabled, tree, *errors, *operands)
        self.error, results = checkify.checkify_jaxpr_flat(*arguments)
        return list(results)

    def check_product(self, result: jax.Array) -> jax.Array:
        arguments: Any = (lax.dot_general_p, *self.context, self.error, self.enabled, result)
        self.error = checkify.check_nans(*arguments)
        return result


def can_be_checked_twice(eqn: core.JaxprEqn) -> bool:
    """Whether it has no side effect but `checkify.check`, and no `shard_map`.

    That gives the error an axis of devices, on which JAX's later checks fail.
    """
    others = {x for x in eqn.effects if not isinstance(x, checkify.ErrorEffect)}
    return not (_compat.has_side_effects(eqn.replace(effects=others)) or _holds_shard_map(eqn))


def _holds_shard_map(eqn: core.JaxprEqn) -> bool:
    inner = (x for body in core.jaxprs_in_params(eqn.params) for x in body.eqns)
    return eqn.primitive is shard_map.shard_map_p or any(map(_holds_shard_map, inner))


def check_bodies_as_calls(is_ours: Callable[[core.JaxprEqn], bool]) -> None:
    """Has `checkify` see a `checkpoint` or `shard_map` with an equation of ours through a `jit`.

    JAX's rules fail on a gather or scatter that is in none, and we open that of `jnp.take`.
    """

    def rule(original: Any, *arguments: Any, jaxpr: core.Jaxpr, **params: Any) -> Any:
        if ours := next(filter(is_ours, jaxpr.eqns), None):
            call = jax.jit(functools.partial(jax.core.eval_jaxpr, jaxpr, ()))
            checks_vma = params.get("check_vma", config._check_vma.value)
            with _compat.context_of(ours), config._check_vma(checks_vma):
                jaxpr = jax.make_jaxpr(call)(*(x.aval for x in jaxpr.invars)).jaxpr
        return original(*arguments, jaxpr=jaxpr, **params)

    for holder in (ad_checkpoint.remat_p, shard_map.shard_map_p):
        checkify.error_checks[holder] = functools.partial(rule, checkify.error_checks[holder])
