"""PyTorch's quantised products and expert layer, in the layouts that PyTorch 2.11 asks for."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_gemm.bench.programs import Rival
from jax_gemm.runtime import timing

_MIDPOINT = 8  # PyTorch's weight is (unsigned code - 8) * scale + offset
_INNER_K_TILES = 8  # the most, which gives its widest loads


class Queued:
    """Lets `jax.block_until_ready` wait for PyTorch."""

    def __init__(self, torch: Any) -> None:
        self.block_until_ready = torch.cuda.synchronize


def _torch() -> Any:
    torch = importlib.import_module("torch")
    if not torch.cuda.is_available():
        raise RuntimeError("PyTorch sees no GPU")
    return torch


def _call_and_result(torch: Any, product: Callable[[], Any]) -> tuple[timing.Call, Any]:
    def call() -> Queued:
        product()
        return Queued(torch)

    result = product()
    torch.cuda.synchronize()
    return call, jax.tree.map(jnp.from_dlpack, result)


@jax.jit
def _int4_layout(w: jax.Array, scales: jax.Array, zeros: jax.Array | None = None) -> Any:
    """Bytes [N, K / 2], the even code in the high half, and (scale, offset) [groups, N, 2]."""
    unsigned = (w.astype("int8") - jnp.iinfo(w.dtype).min).astype("uint8").T
    zero_codes = _MIDPOINT if zeros is None else zeros.astype(scales.dtype)
    offsets = (_MIDPOINT - zero_codes) * scales
    return unsigned[:, ::2] << 4 | unsigned[:, 1::2], jnp.stack([scales, offsets], -1)


def _int4(x: jax.Array, weights: Any) -> tuple[timing.Call, jax.Array]:
    torch, group = _torch(), len(weights[0]) // len(weights[1])
    arrays = jax.block_until_ready((x, *_int4_layout(*weights)))
    rows, pairs, factors = map(torch.from_dlpack, arrays)
    packed = torch._convert_weight_to_int4pack(pairs, _INNER_K_TILES)
    torch.cuda.synchronize()  # before JAX may reuse the memory of `pairs`
    return _call_and_result(torch, lambda: torch._weight_int4pack_mm(rows, packed, group, factors))


def _transposed_int4(x: jax.Array, weights: Any) -> tuple[timing.Call, jax.Array]:
    return _int4(x, [each.T for each in weights])


@jax.jit
def _fp8_layout(a: jax.Array, a_scales: jax.Array, b: jax.Array, b_scales: jax.Array) -> Any:
    """As bytes, since only recent versions of DLPack have fp8."""
    a, b = (lax.bitcast_convert_type(x, "uint8") for x in (a, b))
    return a, a_scales.T, b, b_scales


def _fp8_blocks(lhs: Any, rhs: Any) -> tuple[timing.Call, jax.Array]:
    torch = _torch()
    arrays = jax.block_until_ready(_fp8_layout(*lhs, *rhs))
    a, a_scales, b, b_scales = map(torch.from_dlpack, arrays)
    # All but the first must be stored by columns.
    arguments = a.view(torch.float8_e4m3fn), b.view(torch.float8_e4m3fn).T, a_scales.T, b_scales.T
    return _call_and_result(torch, lambda: torch._scaled_mm(*arguments, out_dtype=torch.bfloat16))


def _experts(trains: bool, *operands: jax.Array) -> tuple[timing.Call, Any]:
    """In eager mode, on its grouped product, with no wait for the host."""
    torch = _torch()
    *arrays, experts = map(torch.from_dlpack, jax.block_until_ready(operands))
    x, w_in, w_out, weights = arrays = [each.requires_grad_(trains) for each in arrays]
    numbers = torch.arange(len(w_in), dtype=experts.dtype, device=x.device)

    def layer() -> Any:
        keys, order = experts.flatten().sort()
        ends = torch.searchsorted(keys, numbers, right=True, out_int32=True)
        gate, up = torch._grouped_mm(x[order // experts.shape[1]], w_in, ends).chunk(2, 1)
        y = torch._grouped_mm(torch.nn.functional.silu(gate) * up, w_out, ends)
        y = torch.bmm(weights[:, None], y[order.argsort()].view(*experts.shape, -1))[:, 0]
        if not trains:
            return y.contiguous()
        return tuple(x.contiguous() for x in torch.autograd.grad((y.float() ** 2).mean(), arrays))

    return _call_and_result(torch, layer)


def expert_layer(trains: bool) -> Rival:
    return Rival("torch", functools.partial(_experts, trains))


INT4 = Rival("torch", _int4)
TRANSPOSED_INT4 = Rival("torch", _transposed_int4)
FP8_BLOCKS = Rival("torch", _fp8_blocks)
