"""Imports the native module, checks that this jaxlib can run it, and registers its handlers."""

import re
from collections.abc import Iterable

import jax
import jaxlib

try:
    import _jax_gemm_ffi as native
except ModuleNotFoundError as error:
    raise ImportError(
        "jax_gemm's native module is not built. In a checkout, run `pip install .` or `make demo`."
    ) from error

__all__ = ["native", "register_targets", "target_name"]


def _release(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]


# XLA would refuse the handlers much later, saying only that it cannot initialize a backend.
if _release(jaxlib.__version__) < _release(native.jaxlib_version):
    raise ImportError(
        f"jax_gemm was built against jaxlib {native.jaxlib_version}, and cannot run on the older "
        f"jaxlib {jaxlib.__version__}. Upgrade jax and jaxlib, or reinstall jax_gemm."
    )


def target_name(implementation: str) -> str:
    return f"jax_gemm_{implementation}"


def register_targets(implementations: Iterable[str]) -> None:
    """All kernels share one launcher, under their own names so that profiles say what ran."""
    for name in implementations:
        if name == "host":
            jax.ffi.register_ffi_target(target_name(name), native.host_handler(), platform="cpu")
        else:
            # Under a lower-case "cuda" the handler would wait for ever, with no error.
            jax.ffi.register_ffi_target(
                target_name(name), native.launch_handlers(), platform="CUDA"
            )
