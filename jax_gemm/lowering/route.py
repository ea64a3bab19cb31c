"""What every lowering shares: whether native code can run here, the choice, and the call."""

import contextlib
import contextvars
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_gemm import _compat, planner
from jax_gemm.device import CPU, Device
from jax_gemm.lowering.arithmetic import Arithmetic, choose_arithmetic, convert, is_highest
from jax_gemm.lowering.views import View
from jax_gemm.plan import Plan
from jax_gemm.planner import Choice, Request
from jax_gemm.problem import Problem
from jax_gemm.runtime import compiler, discovery, extension
from jax_gemm.runtime.custom_call import run_plan

extension.register_targets(planner.IMPLEMENTATIONS)


class Decision(NamedTuple):
    product: str
    choice: Choice


class Native(NamedTuple):
    """A product in the terms that the native implementations need."""

    problem: Problem
    views: Sequence[View]  # of the first two operands
    extras: Callable[..., list[jax.Array]]  # the call's other operands, from the primitive's
    finish: Callable[[Plan, jax.Array], jax.Array] = lambda _, result: result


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
    precision: Any,
    as_native: Callable[[Arithmetic], Native],
) -> Any:
    """`meaning` is the primitive in JAX's operations."""
    lhs, rhs = ctx.avals_in[:2]
    (out,) = ctx.avals_out
    product = describe(lhs, rhs, out)

    def on_xla() -> Any:
        return _compat.lower_function(meaning, ctx, operands, ctx.avals_in)

    def left_to_xla(reason: str) -> Any:
        _record(product, Choice("xla", reason))
        return on_xla()

    def only_xla_can(cause: str) -> Any:
        if request.name is not None:
            raise planner.refuse(request, product, cause, [])
        return left_to_xla(cause)

    if request.name == "xla":
        return left_to_xla("asked for by name")
    if any(size == 0 for aval in ctx.avals_in for size in aval.shape):
        return left_to_xla("the product is empty")
    device = native_device(ctx, warn=request.name is None)
    if isinstance(device, str):
        return only_xla_can(device)
    arithmetic = choose_arithmetic(lhs.dtype, rhs.dtype, out.dtype, precision)
    if isinstance(arithmetic, str):
        return only_xla_can(arithmetic)

    native = as_native(arithmetic)
    problem = _with_arithmetic(native, (lhs, rhs, out), precision)
    name, _, plan, real = choice = planner.choose(problem, device, request)
    _record(product, choice)
    if plan is None or is_dry_run():
        return on_xla()

    def run(a: jax.Array, b: jax.Array, *rest: jax.Array) -> jax.Array:
        inputs = [*map(arithmetic.to_operand, (a, b), real), *native.extras(*rest)]
        result = jax.ShapeDtypeStruct(out.shape, jnp.dtype(arithmetic.result))
        computed = run_plan(name, plan, inputs, result, problem.scaling)
        return convert(native.finish(plan, computed), out.dtype)

    values = [*(view.source for view in native.views), *operands[2:]]
    shapes = [*(view.source_shape for view in native.views), *(x.shape for x in ctx.avals_in[2:])]
    avals = [
        jax.core.ShapedArray(shape, x.dtype) for shape, x in zip(shapes, ctx.avals_in, strict=True)
    ]
    return _compat.lower_function(run, ctx, values, avals)


def _record(product: str, choice: Choice) -> None:
    if (decisions := _decisions.get()) is not None:
        decisions.append(Decision(product, choice))


def _with_arithmetic(native: Native, avals: Sequence[Any], precision: Any) -> Problem:
    problem = native.problem
    is_complex = problem.dtype.startswith("complex")
    first, second = (view.conjugated and is_complex for view in native.views)
    types = [aval.dtype.name for aval in avals]
    real = [is_complex and not name.startswith("complex") for name in types[:2]]
    return dataclasses.replace(
        problem,
        real=(real[0] and not real[1], real[1] and not real[0]),
        highest=is_highest(precision),
        converted=types != [problem.dtype, problem.dtype, problem.out_dtype],
        conjugated=(first, second),
    )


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
