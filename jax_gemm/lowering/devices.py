"""Whether native code can run an operation, and on which device."""

import functools
import warnings
from typing import Any

from jax_gemm import _compat
from jax_gemm.device import CPU, Device
from jax_gemm.runtime import compiler, discovery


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
        return (
            "its operands may be sharded, and a custom call would gather them; "
            "use jax.shard_map, or a mesh whose axes are all Explicit"
        )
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
