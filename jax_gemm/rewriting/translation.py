"""Translates the elementwise equations after a product into an epilogue."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jax.extend import core

from jax_gemm import _compat
from jax_gemm.lowering.views import IDENTITIES, row_major_strides
from jax_gemm.model.elements import ELEMENTS, FP8_RESULTS, HALF_FLOATS
from jax_gemm.model.epilogue import (
    MAX_STEPS,
    ON_SIGNED_WORDS,
    OPERATIONS,
    SIGNED_WORDS,
    Broadcast,
    Epilogue,
    Step,
    bits_of,
    kind_of,
)
from jax_gemm.rewriting.graph import Eqn

# For each axis of a value, its stride in the result.
Places = tuple[int, ...]

_RENAMED = {
    "add_any": "add",
    "convert_element_type": "convert",
    "select_n": "select",
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor", "not")},
}
# These primitives become several steps. Each accepts the same kinds as the operation named here.
_COMPOSITE = {"square": "mul", "integer_pow": "div", "one_minus_square": "div", "clamp": "max"}
_RESHAPES = ("reshape", "squeeze", "broadcast_in_dim")
# A custom_vjp is not among them: its rule need not be linear, so it must not be duplicated.
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}
_UNDERSTOOD = {"y", "rounding_method", "new_dtype", "weak_type", "sharding", "input_dtype"}
_MAX_DEPTH = MAX_STEPS + 32  # with room for equations that make no step


class TooDeepError(Exception):
    """A chain of equations is longer than any epilogue, and could overflow Python's stack."""


def body_of_call(eqn: Eqn) -> Any:
    return eqn.params[_CALLS[eqn.primitive.name]] if eqn.primitive.name in _CALLS else None


def only_rearranges(eqn: Eqn) -> bool:
    """Whether it keeps its operand's elements, in their order, perhaps repeating them."""
    name, params = eqn.primitive.name, eqn.params
    if name == "broadcast_in_dim":
        return list(params["broadcast_dimensions"]) == sorted(params["broadcast_dimensions"])
    if name == "reshard":
        before, after = (x.aval.sharding for x in (eqn.invars[0], eqn.outvars[0]))  # type: ignore[attr-defined]
        return bool(before.spec == after.spec and (before.mesh.empty or before.mesh == after.mesh))
    return name in (*IDENTITIES, "squeeze") or (name == "reshape" and not params["dimensions"])


def is_translatable(eqn: Eqn, on_words: bool = False) -> bool:
    """`on_words` also allows the integer steps that only an epilogue which reduces takes."""
    avals: list[Any] = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    if not _compat.is_plain(avals) or any(aval.dtype.name not in ELEMENTS for aval in avals):
        return False
    if (body := body_of_call(eqn)) is not None:
        size, eqns = max(aval.size for aval in avals), body.jaxpr.eqns
        is_short = len(eqns) <= _MAX_DEPTH
        return is_short and not body.consts and all(_fits_in_a_call(x, size) for x in eqns)
    if only_rearranges(eqn):
        return True
    name = eqn.primitive.name
    operation = OPERATIONS.get(_COMPOSITE.get(name) or _RENAMED.get(name, name))
    if operation is None or not eqn.invars:
        return False
    kinds = [kind_of(aval.dtype.name) for aval in avals]
    if any(value is not None and key not in _UNDERSTOOD for key, value in eqn.params.items()):
        return False  # such as a requested accuracy
    if on_words and _is_on_words(eqn):
        return True
    if name == "convert_element_type":
        return kinds[1] == "c" or (kinds[0] != "c" and kinds[1] in "fb")
    inputs = avals[name == "select_n" : -1]
    if name == "select_n" and (kinds[0] != "b" or len(inputs) != 2):
        return False
    return kinds[-2] in operation.kinds and len({aval.dtype for aval in inputs}) == 1


def _is_on_words(eqn: Eqn) -> bool:
    name = _RENAMED.get(eqn.primitive.name, eqn.primitive.name)
    first, *_, out = dtypes = [x.aval.dtype.name for x in (*eqn.invars, *eqn.outvars)]  # type: ignore[attr-defined]
    if name == "convert":
        return out in SIGNED_WORDS and kind_of(first) in "bi"
    if first == "bool" and name in ("eq", "ne"):
        return True
    is_binary = len(eqn.invars) == 2 + (name == "select") and (name != "select" or first == "bool")
    return name in ON_SIGNED_WORDS and is_binary and dtypes[-3] == dtypes[-2] in SIGNED_WORDS


def rounds_to_fp8(eqn: Eqn) -> bool:
    """An epilogue can end with such an equation, though it cannot compute in fp8."""
    if eqn.primitive is not lax.convert_element_type_p:
        return False
    avals: list[Any] = [eqn.invars[0].aval, eqn.outvars[0].aval]
    types = avals[0].dtype.name in (*HALF_FLOATS, "float32") and avals[1].dtype.name in FP8_RESULTS
    return types and _compat.is_plain(avals)


def _fits_in_a_call(eqn: Eqn, size: int) -> bool:
    """Whether an equation in a call's body translates. None there can become an operand instead."""
    has_arrays = any(isinstance(x, core.Literal) and np.ndim(x.val) for x in eqn.invars)
    return is_translatable(eqn) and not has_arrays and can_follow(eqn, size)


def can_follow(eqn: Eqn, size: int) -> bool:
    """Whether the places of its input follow from those of its output, in a result of `size`."""
    if eqn.primitive.name != "reshape":
        return True
    return int(np.prod(_shape(eqn.invars[0]))) == size or only_adds_or_drops_axes(eqn)


def only_adds_or_drops_axes(eqn: Eqn) -> bool:
    """For a reshape: whether it keeps each axis that is longer than 1, and their order."""
    return _long(_shape(eqn.invars[0])) == _long(_shape(eqn.outvars[0]))


def _shape(atom: Any) -> tuple[int, ...]:
    return tuple(atom.aval.shape)


def _long(shape: Iterable[int]) -> list[int]:
    return [size for size in shape if size > 1]


class Scope(NamedTuple):
    producers: dict[Any, Eqn]
    arguments: dict[Any, tuple[Any, "Scope"]]


def _scope(eqns: Iterable[Eqn], arguments: dict[Any, Any]) -> Scope:
    return Scope({var: eqn for eqn in eqns for var in eqn.outvars}, arguments)


class Translation:
    """Builds `epilogue` from equations. `arrays` are the atoms that become its operands."""

    def __init__(
        self, products: Sequence[Any], eqns: Sequence[Eqn], results: Sequence[Any]
    ) -> None:
        self._size = products[0].aval.size
        self._steps: dict[Step, int] = {}
        self._operands: dict[tuple[int, Broadcast], int] = {}
        self._known: dict[Any, int] = {}
        self._calls: dict[Any, Scope] = {}
        self._products = products
        self._depth = 0
        self.arrays: list[Any] = []
        self._top = _scope(eqns, {})
        stored = [*map(self._result, results)]
        operands = tuple(operand for _, operand in self._operands)
        self.epilogue = Epilogue(tuple(self._steps), operands, tuple(stored))

    def _result(self, atom: Any, /) -> int:
        return self._value(atom, row_major_strides(_shape(atom)), self._top)

    def _step(self, operation: str, dtype: str, *inputs: int, number: int = 0) -> int:
        return self._steps.setdefault(Step(operation, dtype, inputs, number), len(self._steps))

    def _constant(self, value: Any, dtype: str) -> int:
        if kind_of(dtype) == "c":
            parts = np.asarray(value, dtype)
            halves = (self._constant(x, x.dtype.name) for x in (parts.real, parts.imag))
            return self._step("complex", dtype, *halves)
        return self._step("constant", dtype, number=bits_of(float(np.asarray(value).astype(dtype))))

    def _operand(self, atom: Any, places: Places) -> int:
        walk: list[tuple[int, int]] = []
        outer, shape = self._size, _shape(atom)
        for size, place, stride in zip(shape, places, row_major_strides(shape), strict=True):
            if size == 1:
                continue
            if outer > size * place:
                walk.append((outer // (size * place), 0))
            elif walk:
                size *= walk.pop()[0]
            walk.append((size, stride))
            outer = place
        dtype = atom.aval.dtype.name
        key = (id(atom), Broadcast(dtype, (*walk, (outer, 0)) if outer > 1 else tuple(walk)))
        if key not in self._operands:
            self._operands[key] = len(self.arrays)
            self.arrays.append(atom)
        return self._step("operand", dtype, number=self._operands[key])

    def _value(self, atom: Any, places: Places, scope: Scope) -> int:
        key = (id(atom), places, id(scope))
        if key not in self._known:
            if self._depth == _MAX_DEPTH:
                raise TooDeepError
            self._depth += 1
            self._known[key] = self._translated(atom, places, scope)
            self._depth -= 1
        return self._known[key]

    def _translated(self, atom: Any, places: Places, scope: Scope) -> int:
        dtype = atom.aval.dtype.name
        if isinstance(atom, core.Literal):
            return self._operand(atom, places) if _shape(atom) else self._constant(atom.val, dtype)
        if atom in scope.arguments:
            outer_atom, outer_scope = scope.arguments[atom]
            return self._value(outer_atom, places, outer_scope)
        if scope is self._top and atom in self._products:
            return self._step("product", dtype, number=self._products.index(atom))
        if (eqn := scope.producers.get(atom)) is None:
            return self._operand(atom, places)
        if (body := body_of_call(eqn)) is not None:
            given = zip(body.jaxpr.invars, ((x, scope) for x in eqn.invars), strict=True)
            inner = self._calls.setdefault((eqn, id(scope)), _scope(body.jaxpr.eqns, dict(given)))
            return self._value(body.jaxpr.outvars[eqn.outvars.index(atom)], places, inner)
        if eqn.primitive.name in _RESHAPES:
            return self._value(eqn.invars[0], self._places_before(eqn, places), scope)
        inputs = [self._value(x, places if _shape(x) else (), scope) for x in eqn.invars]
        return self._applied(eqn, dtype, inputs)

    def _places_before(self, eqn: Eqn, places: Places) -> Places:
        before, after = _shape(eqn.invars[0]), _shape(eqn.outvars[0])
        if eqn.primitive.name == "broadcast_in_dim":
            return tuple(places[axis] for axis in eqn.params["broadcast_dimensions"])
        if _long(before) != _long(after):
            return row_major_strides(before)
        long = iter(place for size, place in zip(after, places, strict=True) if size > 1)
        return tuple(next(long) if size > 1 else 0 for size in before)

    def _applied(self, eqn: Eqn, dtype: str, inputs: list[int]) -> int:
        name, first = eqn.primitive.name, inputs[0]

        def step(operation: str, *arguments: int) -> int:
            return self._step(operation, dtype, *arguments)

        source: Any = eqn.invars[0].aval
        is_same_type = name == "convert_element_type" and source.dtype.name == dtype
        if name in (*IDENTITIES, "reshard", "sharding_constraint") or is_same_type:
            return first
        if name == "square":
            return step("mul", first, first)
        if name == "one_minus_square":
            one = self._constant(1, dtype)
            return step("mul", step("sub", one, first), step("add", one, first))
        if name == "clamp":
            return step("min", step("max", inputs[1], first), inputs[2])
        if name == "select_n":
            return step("select", first, inputs[2], inputs[1])
        if name == "round" and eqn.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
            return step("round_to_even", first)
        if name != "integer_pow":
            return step(_RENAMED.get(name, name), *inputs)
        power = first if eqn.params["y"] else self._constant(1, dtype)
        for digit in f"{abs(eqn.params['y']):b}"[1:]:
            power = step("mul", power, power)
            power = step("mul", power, first) if digit == "1" else power
        return step("div", self._constant(1, dtype), power) if eqn.params["y"] < 0 else power
