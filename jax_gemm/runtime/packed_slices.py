"""Rewrites the slices of 4-bit codes that XLA would copy for a call, or could not compile."""

import math
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from jax_gemm import _compat
from jax_gemm.runtime.value_flow import Use, ValueFlow, is_packed


def widen_odd_slices(flow: ValueFlow) -> None:
    """XLA 0.11 fails on a loop's slice that may start within a byte, unless its dot reads it."""
    dialect: Any = stablehlo  # its type stubs lack these functions
    for operation in filter(_may_start_within_a_byte, flow.dynamic_slices):
        (whole, *starts), result = operation.operands, operation.results[0]
        with ir.InsertionPoint(operation), operation.location:
            wide = dialect.convert(
                ir.RankedTensorType.get(whole.type.shape, ir.BF16Type.get()), whole
            )
            sliced = dialect.dynamic_slice(wide, starts, result.type.shape)
            result.replace_all_uses_with(dialect.convert(result.type, sliced))
        operation.erase()


def _may_start_within_a_byte(operation: Any) -> bool:
    whole, part = map(_compat.static_shape, (operation.operands[0], operation.results[0]))
    if not (is_packed(operation.results[0]) and whole and part):
        return False
    return any(
        x != y and math.prod(whole[at:]) % 2
        for at, (x, y) in enumerate(zip(whole, part, strict=True), 1)
    )


def slice_as_bytes(flow: ValueFlow, call: Any) -> None:
    """Rewrites each slice of codes behind an operand of `call`, as of a `scan`'s stacked weights.

    XLA passes a slice in place only if its elements are whole bytes.
    """
    fences = filter(None, map(_compat.producer, call.operands))
    uses = (Use(x, 0) for x in fences if x.name == "stablehlo.optimization_barrier")
    sources = [_compat.producer(x.value) for use in uses for x in flow.sources(use)]
    for operation in dict.fromkeys(filter(None, sources)):
        is_slice = operation.name in ("stablehlo.slice", "stablehlo.dynamic_slice")
        if is_slice and is_packed(operation.results[0]):
            whole, part = map(_compat.static_shape, (operation.operands[0], operation.results[0]))
            if whole and part and whole[-1] == part[-1] and whole[-1] % 2 == 0:
                _rewrite(operation, whole, part)


def _rewrite(operation: Any, whole: tuple[int, ...], part: tuple[int, ...]) -> None:
    dialect: Any = stablehlo  # its type stubs lack these functions
    codes = ir.RankedTensorType(operation.results[0].type).element_type

    def types(shape: tuple[int, ...]) -> tuple[Any, Any]:
        """With the last axis in pairs: as codes, and as bytes."""
        halved, byte = [*shape[:-1], shape[-1] // 2], ir.IntegerType.get_unsigned(8)
        return ir.RankedTensorType.get([*halved, 2], codes), ir.RankedTensorType.get(halved, byte)

    with ir.InsertionPoint(operation), operation.location:
        (pairs, as_bytes), (own_pairs, own_bytes) = types(whole), types(part)
        packed = dialect.bitcast_convert(as_bytes, dialect.reshape(pairs, operation.operands[0]))
        if operation.name == "stablehlo.slice":
            names = ("start_indices", "limit_indices", "strides")
            starts, limits, strides = (_compat.integer_list(operation, x) for x in names)
            sliced = dialect.slice(packed, starts, [*limits[:-1], limits[-1] // 2], strides)
        else:
            sliced = dialect.dynamic_slice(packed, list(operation.operands)[1:], own_bytes.shape)
        unpacked = dialect.bitcast_convert(own_pairs, sliced)
        result = operation.results[0]
        result.replace_all_uses_with(dialect.reshape(result.type, unpacked))
    operation.erase()
