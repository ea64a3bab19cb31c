"""Carries out a plan, in JAX operations: its copies, and its custom call."""

import functools
import math
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from jax_gemm.model.elements import STORED
from jax_gemm.model.narrow import bits_of
from jax_gemm.model.plan import BlasSteps, Call, HostLoops, Passes, Plan, Repack
from jax_gemm.runtime import module_pass, recipe
from jax_gemm.runtime.extension import target_name
from jax_gemm.runtime.fences import fenced


def run_plan(
    name: str,
    plan: Plan,
    operands: Sequence[jax.Array],
    results: Sequence[jax.ShapeDtypeStruct],
    addend: int | None = None,
    in_place: bool = False,
) -> Sequence[jax.Array]:
    """Emits a plan. With `in_place`, the result takes the buffer of the operand at `addend`.

    XLA copies that operand first if it is still in use.
    """
    repacks = dict(plan.repacks)
    repack = repacks.get(len(operands))
    if addend is not None and repack is not None:
        repacks[addend] = repack
    operands = [
        _as_bytes(_repacked(operand, repacks[position]) if position in repacks else operand)
        for position, operand in enumerate(operands)
    ]
    if (at := plan.rounded) is not None:
        operands[at] = lax.reduce_precision(operands[at], exponent_bits=8, mantissa_bits=10)
    # cuBLAS reads its addend from the result's buffer and nowhere else.
    in_place |= isinstance(plan.call, BlasSteps)
    aliases = {addend: 0} if addend is not None and in_place else {}
    if repack is None:
        return make_call(name, plan.call, operands, results, aliases)[: len(results)]
    (result,) = results
    buffer = jax.eval_shape(functools.partial(_repacked, repack=repack), result)
    packed = make_call(name, plan.call, operands, [buffer], aliases)[0]
    if repack.matrix_pitch != repack.matrix_length:
        packed = packed[:, : repack.matrix_length]
    packed = packed.reshape([repack.shape[axis] for axis in repack.permutation])
    return [lax.transpose(packed, np.argsort(repack.permutation).tolist()).reshape(result.shape)]


def _as_bytes(array: jax.Array) -> jax.Array:
    """Codes of 4 bits, whose size the FFI misreports, in pairs. XLA makes no copy for this."""
    if bits_of(array.dtype.name) >= 8:
        return array
    return lax.bitcast_convert_type(array.reshape(-1, 2), np.uint8)


def _repacked(operand: jax.Array, repack: Repack) -> jax.Array:
    packed = lax.transpose(operand.reshape(repack.shape), repack.permutation)
    packed = _padded(packed, repack.line_length, repack.line_pitch)
    if repack.matrix_pitch == repack.matrix_length:
        return packed
    return _padded(packed, repack.matrix_length, repack.matrix_pitch)


def _padded(array: jax.Array, length: int, pitch: int) -> jax.Array:
    padding = [(0, 0, 0), (0, pitch - length, 0)]
    return lax.pad(array.reshape(-1, length), np.zeros((), array.dtype), padding)


def _buffer_type(array: jax.Array | jax.ShapeDtypeStruct) -> tuple[int, int]:
    element = STORED[array.dtype.name]
    return element.xla_type, element.bytes * math.prod(array.shape)


def scratch_sizes(call: Call) -> tuple[int, ...]:
    if isinstance(call, BlasSteps):
        return (call.scratch_bytes,)
    return call.scratch_bytes if isinstance(call, Passes) else ()


def make_call(
    name: str,
    call: Call,
    operands: Sequence[jax.Array],
    wanted: Sequence[jax.ShapeDtypeStruct],
    aliases: dict[int, int],
) -> Sequence[jax.Array]:
    """Returns the wanted results, and then any scratch."""
    results = [*wanted, *(jax.ShapeDtypeStruct((size,), np.uint8) for size in scratch_sizes(call))]
    buffers = [*map(_buffer_type, operands), *map(_buffer_type, results)]
    function = jax.ffi.ffi_call(target_name(name), results, input_output_aliases=aliases)
    if isinstance(call, HostLoops):  # the CPU's compiler passes no slice in place
        module_pass.note_call()
        return function(*operands, recipe=recipe.encode_host_loops(call))
    attributes = module_pass.attributes_of(call, tuple(buffers))
    returned = function(*fenced(operands), **attributes)
    return [*fenced(returned[: len(wanted)]), *returned[len(wanted) :]]
