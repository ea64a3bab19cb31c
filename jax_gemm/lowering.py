"""Lowers a product once its shapes are final: to a custom call, or to XLA's own `dot_general`."""

import contextlib
import contextvars
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_gemm import _compat, planner
from jax_gemm.arithmetic import Arithmetic, choose_arithmetic, is_highest
from jax_gemm.device import CPU, Device
from jax_gemm.planner import Choice, Request
from jax_gemm.problem import Axis, Problem
from jax_gemm.runtime import compiler, discovery, extension
from jax_gemm.runtime.custom_call import run_plan
from jax_gemm.views import View, row_major_strides, view_of

extension.register_targets(planner.IMPLEMENTATIONS)


class Decision(NamedTuple):
    product: str
    choice: Choice


class _Native(NamedTuple):
    """A product in the terms that the native implementations need."""

    views: tuple[View, View]
    arithmetic: Arithmetic
    problem: Problem
    device: Device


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


def _xla_product(lhs: Any, rhs: Any, *, result_axes: tuple[int, ...], **dot: Any) -> jax.Array:
    """What the primitive means."""
    return lax.transpose(lax.dot_general_p.bind(lhs, rhs, **dot), result_axes)


def lower_product(ctx: Any, *operands: Any, request: Request, **params: Any) -> Any:
    product = describe(*ctx.avals_in, *ctx.avals_out)
    native = None
    if request.name == "xla":
        choice = Choice("xla", "asked for by name")
    elif any(size == 0 for aval in ctx.avals_in for size in aval.shape):
        choice = Choice("xla", "the product is empty")
    elif isinstance(found := _as_native(ctx, operands, request, params), _Native):
        native, choice = found, planner.choose(found.problem, found.device, request)
    elif request.name is None:
        choice = Choice("xla", found)
    else:
        raise planner.refuse(request, product, found, [])

    decisions = _decisions.get()
    if decisions is not None:
        decisions.append(Decision(product, choice))
    if native is None or choice.plan is None or decisions is not None:
        function = functools.partial(_xla_product, **params)
        return _compat.lower_function(function, ctx, operands, ctx.avals_in)
    return _lower_plan(ctx, native, choice)


def describe(*avals: Any) -> str:
    """A product, from the types of its two operands and its result."""
    types = (f"{aval.dtype.name}[{','.join(map(str, aval.shape))}]" for aval in avals)
    return "{} by {} -> {}".format(*types)


def _as_native(ctx: Any, operands: Sequence[Any], request: Request, params: Any) -> _Native | str:
    """The product for the planner, or why nothing but XLA can run it."""
    lhs, rhs = ctx.avals_in
    (out,) = ctx.avals_out
    platform, *other_platforms = _compat.platforms(ctx)
    if other_platforms:
        return "it is lowered for several platforms at once"
    if platform not in ("cpu", "cuda"):
        return "jax_gemm has native code only for CUDA and the CPU"
    if not all(isinstance(size, int) for size in (*lhs.shape, *rhs.shape)):
        return "its sizes are symbolic"
    if _compat.may_be_sharded(ctx):
        return "its operands may be sharded, and a custom call would gather them; use jax.shard_map"
    arithmetic = choose_arithmetic(lhs.dtype, rhs.dtype, out.dtype, params["precision"])
    if isinstance(arithmetic, str):
        return arithmetic
    device = CPU if platform == "cpu" else _usable_gpu(warn=request.name is None)
    if isinstance(device, str):
        return device

    _, (lhs_batch, rhs_batch) = params["dimension_numbers"]
    views = (view_of(operands[0], lhs.shape, lhs_batch), view_of(operands[1], rhs.shape, rhs_batch))
    axes = _axes(lhs.shape, rhs.shape, out.shape, views, params)
    highest = is_highest(params["precision"])
    problem = Problem.from_axes(axes, arithmetic.operands, arithmetic.result, highest)
    return _Native(views, arithmetic, problem, device)


def _usable_gpu(warn: bool) -> Device | str:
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


def _axes(
    lhs_shape: Sequence[int],
    rhs_shape: Sequence[int],
    out_shape: Sequence[int],
    views: tuple[View, View],
    params: Any,
) -> list[Axis]:
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = params["dimension_numbers"]
    a, b = (view.strides for view in views)
    # dot_general's own order of result axes: batch, then those of lhs, then those of rhs.
    kept = [
        *((lhs_shape[i], a[i], b[j]) for i, j in zip(lhs_batch, rhs_batch, strict=True)),
        *(
            (size, a[i], 0)
            for i, size in enumerate(lhs_shape)
            if i not in (*lhs_batch, *lhs_summed)
        ),
        *(
            (size, 0, b[j])
            for j, size in enumerate(rhs_shape)
            if j not in (*rhs_batch, *rhs_summed)
        ),
    ]
    c = row_major_strides(out_shape)
    return [
        *(Axis._make((*kept[i], step)) for i, step in zip(params["result_axes"], c, strict=True)),
        *(Axis(lhs_shape[i], a[i], b[j], 0) for i, j in zip(lhs_summed, rhs_summed, strict=True)),
    ]


def _convert(array: jax.Array, dtype: Any) -> jax.Array:
    if jnp.iscomplexobj(array) and not jnp.issubdtype(dtype, jnp.complexfloating):
        array = array.real
    return lax.convert_element_type(array, dtype)


def _lower_plan(ctx: Any, native: _Native, choice: Choice) -> Any:
    (out,) = ctx.avals_out
    arithmetic = native.arithmetic

    def product(*sources: jax.Array) -> jax.Array:
        assert choice.plan is not None
        if arithmetic.rounded_to is not None:
            sources = tuple(_convert(source, arithmetic.rounded_to) for source in sources)
        operands = [_convert(source, arithmetic.operands) for source in sources]
        result = jax.ShapeDtypeStruct(out.shape, jnp.dtype(arithmetic.result))
        return _convert(run_plan(choice.name, choice.plan, operands, result), out.dtype)

    avals = [
        jax.core.ShapedArray(view.source_shape, aval.dtype)
        for view, aval in zip(native.views, ctx.avals_in, strict=True)
    ]
    return _compat.lower_function(product, ctx, [view.source for view in native.views], avals)
