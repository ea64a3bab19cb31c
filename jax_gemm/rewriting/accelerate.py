import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from jax_gemm import _compat, planner
from jax_gemm.rewriting.nnx import NnxObjects
from jax_gemm.rewriting.rewrite import rewritten
from jax_gemm.runtime import discovery

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")


def accelerate(
    fn: Callable[Arguments, Returned],
    *,
    implementation: str | None = None,
    batch_invariant: bool = False,
) -> Callable[Arguments, Returned]:
    """`fn`, with each of its products on the fastest known implementation.

    Elementwise steps after a product are fused into its kernel where that is faster. Wrap a whole
    step, outside `grad` and `vmap` and inside `jit`. `fn` is traced, as by `jit`, but its arguments
    reach it as they are, so they may be anything.

    Args:
        implementation, batch_invariant: As for `matmul`. They apply to JAX's own products, and to
            our `matmul`, `dot_general` and `einsum`. Our other functions keep their own.

    Examples:
        >>> def layer(x, w):
        ...     return jax.nn.relu(x @ w - 1)
        >>> jax.jit(accelerate(layer))(jax.numpy.ones((1, 3)), jax.numpy.ones((3, 2))).tolist()
        [[2.0, 2.0]]
    """
    if not callable(fn):
        raise TypeError(
            f"accelerate: fn has the type {type(fn).__name__}, but must be a function. "
            "Write accelerate(fn)(*args)."
        )
    request = planner.checked_request("accelerate", implementation, batch_invariant)

    @functools.wraps(fn, updated=())
    def accelerated(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        objects = NnxObjects((fn, args, kwargs))
        returned: list[Any] = []

        def arrays_returned() -> list[jax.Array]:
            function, args, kwargs = objects.copied()
            returned[:] = jax.tree.flatten((function(*args, **kwargs), objects.changes()))
            return [leaf for leaf in returned[0] if isinstance(leaf, jax.Array)]

        closed = jax.make_jaxpr(arrays_returned)()
        # Where only XLA would run, the program keeps even the order of its operations.
        has_gpu = bool(discovery.target_override() or discovery.local_gpus())
        regroups = has_gpu if request.name is None else request.name != "xla"
        jaxpr, constants = _compat.without_dead_code(closed)
        arrays = iter(jax.core.eval_jaxpr(rewritten(jaxpr, request, regroups), (), *constants))
        leaves, tree = returned
        filled = (next(arrays) if isinstance(leaf, jax.Array) else leaf for leaf in leaves)
        result, changes = jax.tree.unflatten(tree, filled)
        objects.update(changes)
        return result

    return accelerated
