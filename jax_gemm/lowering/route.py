"""What every lowering shares: whether native code can run here at all, and the choice."""

import contextlib
import contextvars
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jax_gemm import _compat, planner
from jax_gemm.device import CPU, Device
from jax_gemm.lowering.views import View
from jax_gemm.planner import Choice, Request
from jax_gemm.problem import Problem
from jax_gemm.runtime import compiler, discovery, extension

extension.register_targets(planner.IMPLEMENTATIONS)


class Decision(NamedTuple):
    product: str
    choice: Choice


class Native(NamedTuple):
    """A product in the terms that the native implementations need."""

    problem: Problem
    views: Sequence[View]  # of the first two operands
    run: Callable[..., jax.Array]  # of the choice, the views' sources and the other operands


_decisions: contextvars.ContextVar[list[Decision] | None] = contextvars.ContextVar(
    "decisions", default=None
)


@contextlib.contextmanager
def dry_run() -> Iterator[list[Decision]]:
    """Collects the decision for each product lowered inside, and compiles no kernel."""
    decisions: list[Decision] = []
    token = _decisions.set(decisions)
    try:
        yield decisions
    finally:
        _decisions.reset(token)


def is_dry_run() -> bool:
    return _decisions.get() is not None


def lower(
    ctx: Any,
    operands: Sequence[Any],
    request: Request,
    meaning: Callable[..., jax.Array],
    as_native: Callable[[], Native | str],
) -> Any:
    """`meaning` is the primitive in JAX's operations. `as_native` may say why only XLA will do."""
    product = describe(*ctx.avals_in[:2], *ctx.avals_out)
    native = None
    if request.name == "xla":
        choice = Choice("xla", "asked for by name")
    elif any(size == 0 for aval in ctx.avals_in for size in aval.shape):
        choice = Choice("xla", "the product is empty")
    else:
        device = native_device(ctx, warn=request.name is None)
        found = device if isinstance(device, str) else as_native()
        if isinstance(found, Native) and isinstance(device, Device):
            native, choice = found, planner.choose(found.problem, device, request)
        elif request.name is None:
            choice = Choice("xla", str(found))
        else:
            raise planner.refuse(request, product, str(found), [])

    decisions = _decisions.get()
    if decisions is not None:
        decisions.append(Decision(product, choice))
    if native is None or choice.plan is None or decisions is not None:
        return _compat.lower_function(meaning, ctx, operands, ctx.avals_in)
    values = [*(view.source for view in native.views), *operands[2:]]
    shapes = [*(view.source_shape for view in native.views), *(x.shape for x in ctx.avals_in[2:])]
    avals = [
        jax.core.ShapedArray(shape, x.dtype) for shape, x in zip(shapes, ctx.avals_in, strict=True)
    ]
    return _compat.lower_function(functools.partial(native.run, choice), ctx, values, avals)


def describe(*avals: Any) -> str:
    """A product, from the types of its two operands and its result."""
    types = (f"{aval.dtype.name}[{','.join(map(str, aval.shape))}]" for aval in avals)
    return "{} by {} -> {}".format(*types)


def native_device(ctx: Any, warn: bool) -> Device | str:
    """The device to plan for, or why nothing but XLA can run this operation."""
    platform, *other_platforms = _compat.platforms(ctx)
    if other_platforms:
        return "it is lowered for several platforms at once"
    if platform not in ("cpu", "cuda"):
        return "jax_gemm has native code only for CUDA and the CPU"
    if not all(
        isinstance(size, int) for aval in (*ctx.avals_in, *ctx.avals_out) for size in aval.shape
    ):
        return "its sizes are symbolic"
    if _compat.may_be_sharded(ctx):
        return "its operands may be sharded, and a custom call would gather them; use jax.shard_map"
    return CPU if platform == "cpu" else usable_gpu(warn)


def usable_gpu(warn: bool) -> Device | str:
    try:
        device = discovery.find_gpu()
    except discovery.NoDeviceError as error:
        return str(error)
    obstacle = compiler.obstacle(device.capability)
    if obstacle and warn:
        _warn_once(obstacle)
    return obstacle or device


@functools.cache
def _warn_once(obstacle: str) -> None:
    warnings.warn(
        f"jax_gemm leaves every product to XLA: {obstacle}.", RuntimeWarning, stacklevel=1
    )
