"""Carries out a plan, in JAX operations: its copies, and its custom call."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from jax_gemm.elements import ELEMENTS
from jax_gemm.plan import HostLoops, Launch, Plan, Repack
from jax_gemm.runtime import compiler, recipe
from jax_gemm.runtime.extension import target_name


def run_plan(
    name: str, plan: Plan, operands: Sequence[jax.Array], result: jax.ShapeDtypeStruct
) -> jax.Array:
    operands = [
        _repacked(operand, plan.repacks[position]) if position in plan.repacks else operand
        for position, operand in enumerate(operands)
    ]
    repack = plan.repacks.get(len(operands))
    if repack is None:
        return _call(name, plan.call, operands, result)
    packed_shape = [repack.shape[axis] for axis in repack.permutation]
    packed = _call(name, plan.call, operands, jax.ShapeDtypeStruct(packed_shape, result.dtype))
    return lax.transpose(packed, np.argsort(repack.permutation).tolist()).reshape(result.shape)


def _repacked(operand: jax.Array, repack: Repack) -> jax.Array:
    lines = lax.transpose(operand.reshape(repack.shape), repack.permutation)
    padding = [(0, 0, 0), (0, repack.line_pitch - repack.line_length, 0)]
    return lax.pad(lines.reshape(-1, repack.line_length), np.zeros((), operand.dtype), padding)


def _buffer_type(array: jax.Array | jax.ShapeDtypeStruct) -> tuple[int, int]:
    element = ELEMENTS[array.dtype.name]
    return element.xla_type, element.bytes * math.prod(array.shape)


def _call(
    name: str, call: Launch | HostLoops, operands: Sequence[jax.Array], result: jax.ShapeDtypeStruct
) -> jax.Array:
    if isinstance(call, HostLoops):
        attributes = {"recipe": recipe.encode_host_loops(call)}
    else:
        cubin = compiler.cubin(call.kernel)
        buffers = [*map(_buffer_type, operands), _buffer_type(result)]
        attributes = {"recipe": recipe.encode_launch(call, cubin, buffers), "cubin": cubin}
    return jax.ffi.ffi_call(target_name(name), result)(*operands, **attributes)
