"""Follows the values of a lowered module through its calls and reshapes, which XLA removes."""

import collections
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.extend.mlir import ir

from jax_gemm import _compat


class Use(NamedTuple):
    """One operand of an operation, as reached through `calls`, the innermost last."""

    operation: Any
    place: int
    calls: tuple[Any, ...] = ()

    @property
    def value(self) -> Any:
        return self.operation.operands[self.place]


def _shape_of(value: Any) -> list[int]:
    return list(ir.RankedTensorType(value.type).shape)


def bytes_of(value: Any) -> int:
    element: Any = ir.RankedTensorType(value.type).element_type
    parts = 1
    if isinstance(element, ir.ComplexType):
        element, parts = element.element_type, 2
    bits = 4 if is_packed(value) else max(element.width, 8)  # a bool has a byte
    return int(parts * bits * math.prod(_shape_of(value)) // 8)


def is_packed(value: Any) -> bool:
    """Whether two of its elements share each byte."""
    return getattr(ir.RankedTensorType(value.type).element_type, "width", None) == 4


def owner_of_argument(value: Any) -> Any:
    """The function, loop or other operation whose region takes `value`, or None for a result."""
    return None if _compat.producer(value) else value.owner.owner.operation


def _argument_number(value: Any) -> int:
    return int(ir.BlockArgument(value).arg_number)


def before_sharding(use: Use) -> Use | None:
    """The use of the array that this value is a shard or a resharding of."""
    producer, owner = _compat.producer(use.value), owner_of_argument(use.value)
    if producer is not None and producer.name == "sdy.sharding_constraint":
        return Use(producer, 0, use.calls)
    if owner is not None and owner.name == "sdy.manual_computation":
        return Use(owner, _argument_number(use.value), use.calls)
    return None


def _name(function: Any) -> str:
    return str(function.attributes["sym_name"].value)


def is_main(operation: Any) -> bool:
    return operation is not None and operation.name == "func.func" and _name(operation) == "main"


def _only_reshapes(operation: Any) -> bool:
    if operation.name == "stablehlo.bitcast_convert":
        return is_packed(operation.operands[0]) or is_packed(operation.results[0])
    if operation.name != "stablehlo.broadcast_in_dim":
        return bool(operation.name == "stablehlo.reshape")
    axes = _compat.integer_list(operation, "broadcast_dimensions")
    before, after = operation.operands[0], operation.results[0]
    return axes == sorted(axes) and math.prod(_shape_of(before)) == math.prod(_shape_of(after))


class ValueFlow:
    def __init__(self, module: Any) -> None:
        self.custom_calls: list[Any] = []
        self.dynamic_slices: list[Any] = []
        self._bodies: dict[str, Any] = {}
        self._callers: dict[str, list[Any]] = collections.defaultdict(list)
        self._around: dict[str, set[str]] = {}
        module.operation.walk(self._note)

    def _note(self, operation: Any) -> Any:
        if operation.name == "stablehlo.custom_call":
            self.custom_calls.append(operation)
        elif operation.name == "stablehlo.dynamic_slice":
            self.dynamic_slices.append(operation)
        elif operation.name == "func.call":
            self._callers[operation.attributes["callee"].value].append(operation)
        elif operation.name == "func.func":
            self._bodies[_name(operation)] = operation.regions[0].blocks[0]
        return ir.WalkResult.ADVANCE

    def _body(self, call: Any) -> Any:
        return self._bodies[call.attributes["callee"].value]

    def enclosing(self, operation: Any) -> set[str]:
        """The names of the operations that it lies inside, on any way that the program takes."""
        parent = operation.parent
        if parent.name != "func.func":
            return {parent.name, *self.enclosing(parent)}
        if (name := _name(parent)) not in self._around:
            self._around[name] = set().union(*map(self.enclosing, self._callers[name]))
        return self._around[name]

    def sources(self, use: Use) -> Iterator[Use]:
        """The earliest uses of the same bytes: one for each way that the program reaches `use`."""
        waiting, seen = [use], set()
        while waiting:
            if (use := waiting.pop()) in seen:
                continue
            seen.add(use)
            value, calls = use.value, use.calls
            producer, owner = _compat.producer(value), owner_of_argument(value)
            if owner is not None and owner.name == "func.func" and not is_main(owner):
                callers = calls[-1:] or self._callers[_name(owner)]
                waiting += (Use(call, _argument_number(value), calls[:-1]) for call in callers)
            elif producer is not None and producer.name == "func.call":
                returned = self._body(producer).operations[-1].operation
                waiting.append(Use(returned, ir.OpResult(value).result_number, (*calls, producer)))
            elif producer is not None and _only_reshapes(producer):
                waiting.append(Use(producer, 0, calls))
            else:
                yield use

    def only_use(self, value: Any, calls: tuple[Any, ...] = ()) -> Use | None:
        """Where the bytes of `value` end up, if that is one place."""
        while len(uses := list(value.uses)) == 1:
            operation, index = uses[0].owner.operation, uses[0].operand_number
            if operation.name == "func.call":
                value, calls = self._body(operation).arguments[index], (*calls, operation)
            elif operation.name == "func.return" and not is_main(operation.parent):
                callers = calls[-1:] or self._callers[_name(operation.parent)]
                if len(callers) != 1:
                    break
                value, calls = callers[0].results[index], calls[:-1]
            elif _only_reshapes(operation):
                value = operation.results[0]
            else:
                return Use(operation, index, calls)
        return None
