"""Keeps XLA from handing our calls slices that they cannot take.

XLA passes a slice of a larger buffer in place, and has a result written straight into one. Such a
slice may be off 16 bytes, and such a result may lie over an operand. A lowering rule cannot tell,
since XLA first inlines and simplifies. So every operand and result gets a fence, an optimization
barrier, which costs nothing unless there is a slice to copy.

Once the whole module is lowered, fences are moved out of the way of the slices that are safe, such
as a `scan`'s inputs and outputs. Without that step a program is still right.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from jax_gemm import _compat
from jax_gemm.model.elements import CHUNK_BYTES
from jax_gemm.runtime.packed_slices import slice_as_bytes
from jax_gemm.runtime.value_flow import (
    Use,
    ValueFlow,
    before_sharding,
    bytes_of,
    is_main,
    is_packed,
    owner_of_argument,
)

_FENCE = "stablehlo.optimization_barrier"
_SLICES = ("stablehlo.slice", "stablehlo.dynamic_slice")
# XLA stores the results of these whole in any case, so a fence after one costs nothing.
_STORED = (_FENCE, "stablehlo.while", "stablehlo.custom_call", "stablehlo.dot_general")


def fenced(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Each array behind its own barrier, since XLA can be set to look through one on a tuple."""
    return [lax.optimization_barrier(array) for array in arrays]


def move_fences(flow: ValueFlow, call: Any, runs_alone: bool) -> None:
    """Moves or removes the fences around `call` wherever the slices are safe.

    Unless the module `runs_alone`, its own arguments and results may turn out to be slices.
    """
    slice_as_bytes(flow, call)
    _free_operands(flow, call, runs_alone)
    for result in call.results:
        _free_result(flow, result, runs_alone)


def _is_fence(operation: Any) -> bool:
    return operation is not None and operation.name == _FENCE and len(operation.operands) == 1


def _only_fence(value: Any) -> Any:
    """The fence that gives `value` to one user alone, or None."""
    fence = _compat.producer(value)
    return fence if _is_fence(fence) and len(list(value.uses)) == 1 else None


def _remove(fence: Any) -> None:
    fence.results[0].replace_all_uses_with(fence.operands[0])
    fence.erase()


def _put_fence(use: Use) -> None:
    if not _is_fence(_compat.producer(use.value)):
        with ir.InsertionPoint(use.operation), use.operation.location:
            (behind,) = stablehlo.OptimizationBarrierOp([use.value]).results
        use.operation.operands[use.place] = behind


class _Whole(NamedTuple):
    """A buffer that an operand is, or is an aligned part of."""

    use: Use
    is_sliced: bool = False
    is_sharded: bool = False


def _free_operands(flow: ValueFlow, call: Any, runs_alone: bool) -> None:
    def is_given(whole: _Whole) -> bool:
        return runs_alone and is_main(owner_of_argument(whole.use.value))

    # Only a buffer of the result's size can be the one that the result takes over.
    aliased = _compat.aliased_operand(call)
    size, has_slices, may_be_read_twice = bytes_of(call.results[0]), False, False
    for index in range(len(call.operands)):
        fence = _only_fence(operand := call.operands[index])
        wholes = [] if fence is None else _whole_buffers(flow, Use(fence, 0))
        sliced = [x for x in wholes if x.is_sliced]
        has_slices |= bool(sliced)
        may_be_read_twice |= index != aliased and (
            any(x.is_sharded or bytes_of(x.use.value) == size for x in sliced)
            or (bytes_of(operand) == size and (not wholes or sliced != wholes))
        )
        if sliced or (wholes and all(map(is_given, wholes))):
            for whole in itertools.filterfalse(is_given, wholes):
                _put_fence(whole.use)
            _remove(fence)
    # If a call takes a slice, XLA does not copy an aliased buffer that is also another operand.
    # The result would overwrite that operand, so the alias is dropped.
    if aliased is not None and has_slices and may_be_read_twice:
        del call.attributes["output_operand_aliases"]


def _whole_buffers(flow: ValueFlow, use: Use) -> list[_Whole]:
    """The whole buffers behind an operand, or none if moving its fence to them would cost time."""
    found, waiting = [], [_Whole(use)]
    while waiting:
        reached = waiting.pop()
        for source in flow.sources(reached.use):
            producer = _compat.producer(source.value)
            name = None if producer is None else producer.name
            if name in _SLICES and _is_aligned(producer, reached.is_sharded):
                waiting.append(reached._replace(use=Use(producer, 0, source.calls), is_sliced=True))
            elif (unsharded := before_sharding(source)) and _is_whole_chunks(source.value):
                waiting.append(reached._replace(use=unsharded, is_sharded=True))
            elif reached.is_sliced and name not in (None, *_STORED):
                return []  # a fence here would make XLA compute the whole, and not only the slice
            else:
                found.append(reached._replace(use=source))
    return found


def _is_whole_chunks(value: Any) -> bool:
    return _compat.static_shape(value) is not None and bytes_of(value) % CHUNK_BYTES == 0


def _is_aligned(operation: Any, is_sharded: bool = False) -> bool:
    """Whether a slice or an update is contiguous, and starts on a chunk whatever its indices.

    Of a sharded array, only a slice of one index is known to start where a shard does.
    """
    is_update = operation.name == "stablehlo.dynamic_update_slice"
    whole, part = (
        operation.operands[0],
        operation.operands[1] if is_update else operation.results[0],
    )
    whole_shape, part_shape = _compat.static_shape(whole), _compat.static_shape(part)
    if whole_shape is None or part_shape is None or is_packed(part):
        return False
    cut = [axis for axis, size in enumerate(whole_shape) if size != part_shape[axis]]
    if not cut:
        return True
    last, start = cut[-1], 1
    if operation.name == "stablehlo.slice":
        if set(_compat.integer_list(operation, "strides")) != {1}:
            return False
        start = _compat.integer_list(operation, "start_indices")[last]
    step = bytes_of(part) // part_shape[last]
    offsets = [start * step, *(whole_shape[last] * step for _ in cut[:-1])]
    return math.prod(part_shape[: last + is_sharded]) == 1 and math.gcd(*offsets) % CHUNK_BYTES == 0


def _free_result(flow: ValueFlow, result: Any, runs_alone: bool) -> None:
    users = [use.owner.operation for use in result.uses]
    if len(users) != 1 or not _is_fence(fence := users[0]):
        return
    use = flow.only_use(fence.results[0])
    if use is None:
        return
    if use.operation.name == "func.return" and runs_alone:
        _remove(fence)
    elif (stack := _stack_filled_by(flow, use)) is not None:
        for later in list(stack.uses):  # if XLA unrolls the loop, these uses follow the call
            _put_fence(Use(later.owner.operation, later.operand_number))
        _remove(fence)


def _stack_filled_by(flow: ValueFlow, use: Use) -> Any:
    """A loop's stacked result, if the loop only writes aligned slices of it and `use` is one."""
    update = use.operation
    if update.name != "stablehlo.dynamic_update_slice" or use.place != 1 or not _is_aligned(update):
        return None
    carried = flow.only_use(update.results[0], use.calls)
    if carried is None or carried.operation.name != "stablehlo.return":
        return None
    if (loop := carried.operation.parent).name != "stablehlo.while":
        return None
    before = loop.regions[1].blocks[0].arguments[carried.place]
    is_only_written = flow.only_use(before, carried.calls) == use._replace(place=0)
    return loop.results[carried.place] if is_only_written else None
