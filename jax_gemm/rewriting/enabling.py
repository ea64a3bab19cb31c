"""Reroutes every program that the process compiles."""

import contextlib
import warnings
from typing import Any

import jax

from jax_gemm._compat import hook
from jax_gemm.lowering import devices, routes, transcript
from jax_gemm.lowering.loop_fusion import is_ours
from jax_gemm.lowering.neighbours import with_neighbours
from jax_gemm.lowering.site import Site
from jax_gemm.lowering.trial import takes_a_kernel
from jax_gemm.model.device import CPU
from jax_gemm.once import warn_once
from jax_gemm.rewriting import screen, switch
from jax_gemm.rewriting.rewrite import Settings, rewritten
from jax_gemm.routing import tunings
from jax_gemm.routing.request import Request, checked_request


def enable(
    *, implementation: str | None = None, batch_invariant: bool = False
) -> contextlib.AbstractContextManager[object]:
    """`accelerate` for every program that the process compiles from now on, in any thread.

    That includes the `jit`s inside libraries, and functions that have run already. Used in a
    `with`, it restores the setting before it. A program with nothing for us is left as it is.

    Args:
        implementation, batch_invariant: As for `matmul`. They also fill in for those that
            `accelerate` and our other products left at their defaults.

    Examples:
        >>> x = jax.numpy.ones((2, 2))
        >>> with enable(implementation="native"):
        ...     (x @ x).tolist()
        [[2.0, 2.0], [2.0, 2.0]]
    """
    request = checked_request("enable", implementation, batch_invariant)
    if (cause := hook.obstacle()) is None:
        return switch.Setting(request)
    warnings.warn(
        f"jax_gemm.enable does nothing under JAX {jax.__version__}, as {cause}. Upgrade jax_gemm, "
        "or wrap the function in jax_gemm.accelerate.",
        RuntimeWarning,
        stacklevel=2,
    )
    return contextlib.nullcontext()


def disable() -> contextlib.AbstractContextManager[object]:
    """Undoes `enable`, for good or within a `with`. `accelerate` and direct calls still work.

    Examples:
        >>> x = jax.numpy.ones((2, 2))
        >>> with enable(), disable():
        ...     (x @ x).tolist()
        [[2.0, 2.0], [2.0, 2.0]]
    """
    return switch.Setting(None)


def _lower_rerouted(program: hook.Program, lower: hook.Lower) -> Any:
    request = switch.current()
    # An export is to run anywhere, so by default it keeps XLA's products. A piece is lowered after
    # JAX has looked in its persistent cache, which therefore could not tell it from the plain one.
    if request is None or program.is_piece or (program.is_exported and request == Request(None)):
        return lower(program.jaxpr)
    try:
        if (rerouted := _rerouted(program, request)) is not None:
            return lower(rerouted)
    except Exception as error:
        if not request.allows_xla:
            raise
        cause = f"{type(error).__name__}: {error}"
        transcript.start_again()
    else:
        return lower(program.jaxpr)
    lowered = lower(program.jaxpr)  # if this fails too, the fault is the program's own
    name = program.jaxpr.jaxpr.debug_info.func_src_info
    warn_once(f"jax_gemm could not reroute {name}, which runs as in plain JAX. {cause}")
    return lowered


def _rerouted(program: hook.Program, request: Request) -> Any:
    """The program with our products in it, or None if it would run on XLA all the same."""
    closed, on_gpu = program.jaxpr, "cuda" in program.platforms
    if not (products := screen.products_in(closed.jaxpr)):
        return None
    is_wanted = not request.allows_xla or any(map(is_ours, products)) or routes.is_dry_run()
    if not (is_wanted or _may_gain(closed.jaxpr, on_gpu)):
        return None
    regroups = on_gpu if request.name is None else request.name != "xla"
    rerouted = rewritten(closed, Settings(request, regroups, fills_all=True))
    site = Site.of_program(program.platforms, program.axis_context)
    return rerouted if is_wanted or takes_a_kernel(with_neighbours(rerouted.jaxpr), site) else None


def _may_gain(jaxpr: Any, on_gpu: bool) -> bool:
    device = devices.usable_gpu(by_default=True) if on_gpu else CPU
    if isinstance(device, str):
        return False
    return (on_gpu and not screen.is_all_negligible(jaxpr, device)) or tunings.exist(device)


hook.around_each_lowering(_lower_rerouted)
