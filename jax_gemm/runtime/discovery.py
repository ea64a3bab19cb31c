"""Finds the GPU to plan for."""

import os

import jax

from jax_gemm.device import TARGETS, Device


class NoDeviceError(RuntimeError):
    """There is no one GPU to plan for. The message says why."""


def target_override() -> Device | None:
    target = os.environ.get("JAX_GEMM_TARGET")
    if not target:
        return None
    if target not in TARGETS:
        raise ValueError(f"JAX_GEMM_TARGET is {target!r}, but must be one of {', '.join(TARGETS)}.")
    return TARGETS[target]


def local_gpus() -> list[Device]:
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        return []
    return [
        Device(
            device.device_kind,
            int(device.compute_capability.replace(".", "")),
            device.core_count,
            device.shared_memory_per_block_optin,
        )
        for device in devices
    ]


def find_gpu() -> Device:
    if device := target_override():
        return device
    gpus = local_gpus()
    if not gpus:
        raise NoDeviceError("JAX has no CUDA GPU here, and JAX_GEMM_TARGET does not name one")
    # A lowering does not know which device it is for, so one cubin must serve them all.
    if len({gpu.capability for gpu in gpus}) > 1:
        raise NoDeviceError(
            "the GPUs are of different architectures; choose one with CUDA_VISIBLE_DEVICES"
        )
    return gpus[0]
