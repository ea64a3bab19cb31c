"""Times a function and each of its distinct products, as routed and on XLA."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_gemm import _compat
from jax_gemm.model.narrow_forms import narrow_sides
from jax_gemm.reports import alone
from jax_gemm.reports.costs import best_of_ours
from jax_gemm.reports.products import Lowered, Product
from jax_gemm.reports.totals import Measured
from jax_gemm.routing.choice import insisting_on
from jax_gemm.routing.request import Pinned, RefusalError
from jax_gemm.runtime import discovery, timing

_ROUNDS = 5
_CHANGES_OF_STATE = {
    "WriteEffect": "writes to a Ref",
    "AccumEffect": "writes to a Ref",
    "IOEffect": "has an io_callback",
    "OrderedIOEffect": "has an io_callback",
    "OrderedDebugEffect": "has an ordered debug callback",  # JAX cannot run it with that dropped
}


def check_runnable(operation: str, arguments: Any) -> None:
    """Arrays are not made up, since their values set a loop's length and a group's size."""
    if discovery.target_override():
        raise ValueError(f"{operation}: it times the GPU that is here, so unset JAX_GEMM_TARGET.")
    for leaf in jax.tree.leaves(arguments):
        if isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer | jax.Ref):
            raise TypeError(
                f"{operation}: an argument is a {type(leaf).__name__}, but it runs fn, and so "
                "needs real arrays. Call it outside any transformation."
            )


def measure_function(trace: Callable[[], tuple[Any, Any]]) -> Measured:
    """`trace` gives a fresh trace, which donates nothing, and its arguments."""
    (routed, arrays), (plain, _) = trace(), trace()
    for effect in routed.jaxpr.effects:
        if change := _CHANGES_OF_STATE.get(type(effect).__name__):
            raise ValueError(f"explain: measure=True would run fn many times, but fn {change}.")
    arrays = jax.tree.map(jnp.asarray, arrays)
    programs = [_compiled(routed, None), _compiled(plain, "xla")]
    seconds, xla_seconds = _seconds(programs, [arrays])
    return Measured(seconds, xla_seconds, _is_on_gpu(programs[0]))


def measure_products(lowered: Sequence[Lowered]) -> tuple[Product, ...]:
    """Products that come from one equation, as a complex one's real parts may, share its time."""
    sharers = collections.Counter(id(x.place) for x in lowered if not x.is_repeat)
    known: dict[Any, dict[str, float]] = {}

    def measured(each: Lowered) -> Product:
        product, decision, place, _ = each
        if place is None or alone.is_on_a_mesh(place):
            return product
        question, count = decision.choice.question, sharers[id(place)] or 1
        key = (product, question and question.region.problem, decision.epilogue, count)
        if key not in known:
            function, arrays = alone.cut_out(place, question and question.unfused)
            ways = {"xla": "xla", **_rival(each)}
            programs = {}
            for name, way in ways.items():
                # The piece lacks an operand's codes if they were widened in another function.
                is_narrow = isinstance(way, Pinned) and way.narrow
                with contextlib.suppress(*[RefusalError] * bool(is_narrow)):
                    traced = jax.jit(functools.partial(function)).trace(*arrays)
                    programs[name] = _compiled(traced, way)
            seconds = _seconds(list(programs.values()), arrays)
            known[key] = {name: x / count for name, x in zip(programs, seconds, strict=True)}
        return dataclasses.replace(product, measured_seconds=known[key])

    return tuple(map(measured, lowered))


def _rival(lowered: Lowered) -> dict[str, str | Pinned]:
    """The implementation to time beside XLA: the one that it has, or else the likeliest of ours."""
    choice = lowered.decision.choice
    if choice.plan is None:
        if not (best := best_of_ours(choice.question)) or not best.fits:
            return {}
        choice = choice._replace(name=best.name, problem=best.problem)
    name, narrow = choice.name, narrow_sides(choice.problem)
    has_forms = choice.sorts_pairs or (choice.question and any(choice.question.region.narrows))
    return {
        name: Pinned(name, sorts_pairs=choice.sorts_pairs, narrow=narrow) if has_forms else name
    }


def _compiled(traced: Any, way: str | Pinned | None) -> Any:
    """Debug callbacks are dropped, or each would print for every run."""
    with insisting_on(way) if way else contextlib.nullcontext():
        return _compat.lowered_without_callbacks(traced, None, _compat.DEBUG_CALLBACKS).compile()


def _is_on_gpu(program: Any) -> bool:
    return bool(program.runtime_executable().local_devices()[0].platform == "gpu")


def _seconds(programs: Sequence[Any], arguments: Sequence[Any]) -> list[float]:
    calls = [functools.partial(program, *arguments) for program in programs]
    return timing.kernel_seconds(calls, _ROUNDS, on_cpu=not _is_on_gpu(programs[0]))
