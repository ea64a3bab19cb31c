"""Our rules for `checkify`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax._src import ad_checkpoint, checkify
from jax.extend import core


def _place_of_error(arguments: Sequence[Any]) -> int:
    """A rule's arguments are a context, the error so far, the enabled checks and the operands."""
    return [isinstance(x, checkify.Error) for x in arguments].index(True)


def register_checks(primitive: core.Primitive, checks: Callable[..., Any]) -> None:
    """`checks(checker, *operands, **params)` gives the results, and tells a `Checker` of errors."""

    def rule(*arguments: Any, **params: Any) -> tuple[Any, Any]:
        at = _place_of_error(arguments)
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


def check_checkpoints_as_calls(is_ours: Callable[[core.JaxprEqn], bool]) -> None:
    """Has `checkify` see a `checkpoint` that holds an equation of ours through a `jit`.

    JAX's rule fails on a gather or scatter that is in none, and we open that of `jnp.take`.
    """
    original = checkify.error_checks[ad_checkpoint.remat_p]

    def rule(*arguments: Any, jaxpr: core.Jaxpr, **params: Any) -> Any:
        if any(map(is_ours, jaxpr.eqns)):
            call = jax.jit(functools.partial(jax.core.eval_jaxpr, jaxpr, ()))
            jaxpr = jax.make_jaxpr(call)(*arguments[_place_of_error(arguments) + 2 :]).jaxpr
        return original(*arguments, jaxpr=jaxpr, **params)

    checkify.error_checks[ad_checkpoint.remat_p] = rule
