"""Other libraries' kernels, timed beside ours where they are installed."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Sequence

import jax

from jax_gemm import _compat
from jax_gemm.bench.console import progress
from jax_gemm.bench.torch_rivals import Queued
from jax_gemm.bench.workloads import Workload
from jax_gemm.model.elements import HALF_FLOATS
from jax_gemm.runtime import cutlass_headers, timing

# Rows, columns and stages. Pallas does not choose for itself, so it gets the best of these.
_PALLAS_TILINGS = ((128, 128, 4), (128, 128, 6), (192, 128, 4), (64, 128, 4), (64, 256, 4))
_CUDNN_WITH_RAGGED_DOT = 9_22_00


def among_ours(workload: Workload) -> list[str]:
    """CUTLASS's kernel is made of the same instructions as `mma`."""
    is_alike = (workload.implementation, workload.operation) == ("mma", "matmul")
    if not (is_alike and workload.dtype in HALF_FLOATS):
        return []
    try:
        cutlass_headers.find()
    except cutlass_headers.MissingHeadersError as error:
        progress(f"`cutlass` is left out: {error.cause}")
        return []
    return ["cutlass"]


def calls(
    workload: Workload, ran: str, make_operands: Callable[[], Sequence[jax.Array]]
) -> dict[str, timing.Call]:
    is_theirs = (workload.operation, ran, workload.dtype) == ("ragged_dot", "hopper", "bfloat16")
    if not (is_theirs and workload.beside_xla):
        return {}
    operands = make_operands()
    found = {"torch": _torch(*operands), "Pallas": _pallas(*operands), "cuDNN": _cudnn(*operands)}
    return {name: call for name, call in found.items() if call is not None}


def _torch(*operands: jax.Array) -> timing.Call | None:
    if importlib.util.find_spec("torch") is None:
        return None
    torch = importlib.import_module("torch")
    if not (hasattr(torch, "_grouped_mm") and torch.cuda.is_available()):
        return None
    lhs, rhs, sizes = map(torch.from_dlpack, jax.block_until_ready(operands))
    ends = sizes.cumsum(0, dtype=torch.int32)

    def call() -> Queued:
        torch._grouped_mm(lhs, rhs, ends)
        return Queued(torch)

    return call


def _cudnn(*operands: jax.Array) -> timing.Call | None:
    """As XLA calls it. JAX 0.12.2 does so by default."""
    if _compat.cudnn_version() < _CUDNN_WITH_RAGGED_DOT:
        return None
    lowered = jax.jit(jax.lax.ragged_dot).lower(*operands)
    try:
        compiled = lowered.compile({"xla_gpu_experimental_use_ragged_dot_fusion": True})
    except jax.errors.JaxRuntimeError as error:
        progress(f"cuDNN's ragged product is left out: {str(error).splitlines()[0]}")
        return None
    return functools.partial(compiled, *operands) if "__cudnn" in str(compiled.as_text()) else None


def _pallas(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> timing.Call | None:
    try:
        module = importlib.import_module("jax.experimental.pallas.ops.gpu.ragged_dot_mgpu")
    except ImportError:
        return None
    candidates = []
    for rows, columns, stages in _PALLAS_TILINGS:
        if rhs.shape[2] % columns:
            continue
        band = max(x for x in range(1, 17) if rhs.shape[2] // columns % x == 0)
        tiling = {"block_m": rows, "block_n": columns, "block_k": 64, "grid_block_n": band}
        product = functools.partial(module.ragged_dot, max_concurrent_steps=stages, **tiling)
        with jax.enable_x64(False):
            compiled = jax.jit(product).lower(lhs, rhs, group_sizes=sizes).compile()
        candidates.append(functools.partial(compiled, lhs, rhs, group_sizes=sizes))
    times = timing.time_alternately(candidates, rounds=1)
    return candidates[times.index(min(times))] if candidates else None
