"""Visits our calls once their whole module is lowered, since a rule sees only its own function.

It compiles their kernels, all at once, moves their fences, and has like calls share their cubins. A
module that has none of them is not looked at.
"""

import contextvars
import dataclasses
from typing import Any

from jax_gemm import _compat
from jax_gemm._compat import hook
from jax_gemm.model.plan import BlasSteps, Launch, Passes
from jax_gemm.runtime import compiler, recipe
from jax_gemm.runtime.extension import target_name
from jax_gemm.runtime.fences import move_fences
from jax_gemm.runtime.packed_slices import widen_odd_slices
from jax_gemm.runtime.sharing import share_like_calls
from jax_gemm.runtime.value_flow import ValueFlow

# XLA compiles the bodies of these for single elements, and aborts on a custom call.
_COMBINERS = {
    f"stablehlo.{name}" for name in ("reduce", "reduce_window", "scatter", "select_and_scatter")
}

_KernelCall = tuple[Launch | Passes | BlasSteps, tuple[tuple[int, int], ...]]  # with its buffers


@dataclasses.dataclass
class _Lowering:
    has_calls: bool = False
    waiting: dict[_KernelCall, int] = dataclasses.field(default_factory=dict)  # numbers the calls


_lowering: contextvars.ContextVar[_Lowering | None] = contextvars.ContextVar(
    "lowering", default=None
)


def note_call() -> None:
    if lowering := _lowering.get():
        lowering.has_calls = True


def attributes_of(
    call: Launch | Passes | BlasSteps, buffers: tuple[tuple[int, int], ...]
) -> dict[str, Any]:
    """A call's attributes. During a lowering they hold only a number, and are filled in later."""
    if (lowering := _lowering.get()) is None:
        return recipe.attributes(call, buffers, compiler.cubins(recipe.kernels_of(call)))
    lowering.has_calls = True
    return {"waiting": str(lowering.waiting.setdefault((call, buffers), len(lowering.waiting)))}


def _lower_and_visit(program: hook.Program, lower: hook.Lower) -> Any:
    token = _lowering.set(lowering := _Lowering())
    try:
        lowered = lower(program.jaxpr)
    finally:
        _lowering.reset(token)
    if lowering.has_calls:
        runs_alone = not (program.is_exported or program.is_piece)
        with lowered.module.context:
            _visit(lowered.module, list(lowering.waiting), runs_alone)
    return lowered


def _visit(module: Any, waiting: list[_KernelCall], runs_alone: bool) -> None:
    flow = ValueFlow(module)
    calls = [x for x in flow.custom_calls if _target(x).startswith(target_name(""))]
    for call in calls:
        if combiners := flow.enclosing(call) & _COMBINERS:
            raise ValueError(
                f"jax_gemm: {_target(call)} cannot run inside the function that a {min(combiners)} "
                "applies to each element. Use JAX's own operation there, or implementation='xla'."
            )

    numbers = {call: int(x) for call in calls if (x := _compat.ffi_attribute(call, "waiting"))}
    wanted = {number: waiting[number] for number in numbers.values()}
    compiled = compiler.cubins(x for call, _ in wanted.values() for x in recipe.kernels_of(call))
    filled = {
        at: _compat.ffi_attributes(recipe.attributes(*x, compiled)) for at, x in wanted.items()
    }
    for call, number in numbers.items():
        _compat.set_ffi_attributes(call, filled[number])

    on_gpu = [x for x in calls if _compat.has_ffi_attribute(x, "cubin")]
    if on_gpu:
        widen_odd_slices(flow)
    for call in on_gpu:
        move_fences(flow, call, runs_alone)
    sizes = {
        at: sum(len(compiled[x]) for x in recipe.kernels_of(call))
        for at, (call, _) in wanted.items()
    }
    share_like_calls(module, {call: sizes[number] for call, number in numbers.items()})


def _target(call: Any) -> str:
    return str(call.attributes["call_target_name"].value)


hook.around_each_lowering(_lower_and_visit)
