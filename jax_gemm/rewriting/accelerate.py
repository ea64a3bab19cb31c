import copy
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

from jax_gemm import _compat
from jax_gemm.ops.operands import check_function
from jax_gemm.rewriting.calls import orders_among
from jax_gemm.rewriting.rewrite import Settings, rewritten
from jax_gemm.rewriting.screen import products_in
from jax_gemm.rewriting.tracing import call_through_jaxpr
from jax_gemm.rewriting.unused import keep_for_checks
from jax_gemm.rewriting.widening import may_widen
from jax_gemm.routing.request import Request, checked_request
from jax_gemm.runtime import discovery

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

# The accelerated versions of each jitted function, so that wrapping it again compiles nothing.
_jitted: weakref.WeakKeyDictionary[Any, dict[Request, Any]] = weakref.WeakKeyDictionary()


def _clear_versions(jitted: Any) -> None:
    for version in list(_jitted.get(jitted, {}).values()):
        version.clear_cache()


_compat.after_clear_cache(_clear_versions)


def accelerate(
    fn: Callable[Arguments, Returned],
    *,
    implementation: str | None = None,
    batch_invariant: bool = False,
) -> Callable[Arguments, Returned]:
    """`fn`, with each of its products on the fastest known implementation.

    Elementwise steps after a product are fused into its kernel where that is faster. Wrap a whole
    step, outside `grad` and `vmap` and inside `jit`. `fn` is traced, as by `jit`, but its arguments
    reach it as they are, so they may be anything, as may its results. If `fn` is jitted, the result
    is too, with the same options.

    Args:
        implementation, batch_invariant: As for `matmul`. They apply to JAX's own products, and to
            our `matmul`, `dot_general` and `einsum`. Our other functions keep their own.

    Examples:
        >>> def layer(x, w):
        ...     return jax.nn.relu(x @ w - 1)
        >>> jax.jit(accelerate(layer))(jax.numpy.ones((1, 3)), jax.numpy.ones((3, 2))).tolist()
        [[2.0, 2.0]]
    """
    check_function("accelerate", fn)
    return _accelerated(fn, checked_request("accelerate", implementation, batch_invariant))


def _accelerated(fn: Any, request: Request) -> Any:
    if _compat.is_jitted(fn):
        versions = _jitted.setdefault(fn, {})
        if request not in versions:
            versions[request] = _compat.jitted_alike(fn, lambda inner: _accelerated(inner, request))
        return versions[request]
    if name := _jitted_attribute(fn):
        return _with_jitted_accelerated(fn, name, request)

    @functools.wraps(fn, updated=())
    def accelerated(*args: Any, **kwargs: Any) -> Any:
        return call_through_jaxpr(fn, args, kwargs, functools.partial(_run_rewritten, request))

    return accelerated


def _jitted_attribute(fn: Any) -> str | None:
    """Where the result of `nnx.jit` or `eqx.filter_jit` keeps the function that it calls."""
    if not (type(fn).__module__.startswith(("flax.", "equinox.")) and hasattr(type(fn), "lower")):
        return None
    held = (name for name, x in vars(fn).items() if _compat.is_jitted(x) and name != "__wrapped__")
    return next(held, None)


def _with_jitted_accelerated(holder: Any, name: str, request: Request) -> Any:
    twin = copy.copy(holder)

    def accelerated(inner: Any) -> Any:
        # NNX finds its context by the identity of the holder.
        if back := {key: twin for key, x in vars(inner).items() if x is holder}:
            inner = copy.copy(inner)
            vars(inner).update(back)
        return _accelerated(inner, request)

    vars(twin)[name] = _compat.jitted_alike(vars(holder)[name], accelerated)
    return twin


def _run_rewritten(request: Request, closed: Any) -> Sequence[jax.Array]:
    # Where only XLA would run, the program keeps even the order of its operations.
    has_gpu = bool(discovery.target_override() or discovery.local_gpus())
    regroups = has_gpu if request.name is None else request.name != "xla"
    written, constants = _compat.with_constants_as_arguments(closed), list(closed.consts)
    jaxpr = _compat.without_dead_code(written) if products_in(written) else written
    keep_for_checks(written, jaxpr, constants)
    orders = orders_among(jaxpr.invars, constants) if regroups and may_widen(jaxpr) else ()
    settings = Settings(request, regroups, constants=orders)
    results = jax.core.eval_jaxpr(rewritten(jaxpr, settings), (), *constants)
    # A constant comes back as a NumPy array or a number.
    return [jnp.asarray(x) if _compat.is_constant(x) else x for x in results]
