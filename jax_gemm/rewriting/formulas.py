"""Proves that an array is `(values - zero_points) * scales`, from the equations that make it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jax_gemm import _compat
from jax_gemm.lowering.arithmetic import sum_type
from jax_gemm.lowering.widened import widened_p
from jax_gemm.ops.quantized import SCALE_TYPES, VALUE_TYPES
from jax_gemm.rewriting import integers, packing
from jax_gemm.rewriting.calls import body_of, passed_by
from jax_gemm.rewriting.graph import Eqn, Graph
from jax_gemm.rewriting.integers import Bounds, is_integer
from jax_gemm.rewriting.makers import Makers
from jax_gemm.rewriting.parts import Part, combined, rearrangement
from jax_gemm.rewriting.patterns import aval_of
from jax_gemm.rewriting.scalings import as_scaling

_DEEPEST = 32  # equations, so that a long chain of sums is not followed to its start
_ELEMENTWISE = ("add", "sub", "mul", "div", "neg", "exp2", "pow", "max", "min")


class Formula(NamedTuple):
    values: Part
    scales: Part | None = None
    zero_points: Part | None = None
    bounds: Bounds | None = None  # of the array, while it has an integer type

    @classmethod
    def bare(cls, values: Part) -> "Formula":
        bounds = integers.bounds_of_type(values.dtype) if is_integer(values.dtype) else None
        return cls(values, bounds=bounds)

    @property
    def is_bare(self) -> bool:
        return self.scales is None and self.zero_points is None

    def parts(self) -> list[Part]:
        """The operands of its marker."""
        if self.zero_points is None:
            return [self.values] if self.scales is None else [self.values, self.scales]
        shape = (1,) * len(self.values.shape)
        ones = Part(shape, jnp.dtype("float32"), lambda: lax.full(shape, 1, "float32"))
        return [self.values, self.scales or ones, self.zero_points]

    def with_each(self, change: Callable[[Part], Part | None]) -> "Formula | None":
        """With each part changed, or None if one cannot be."""
        values, scales, zero_points = changed = [x and change(x) for x in self[:3]]
        if values is None or changed.count(None) > self[:3].count(None):
            return None
        return Formula(values, scales, zero_points, self.bounds)

    def scaled(self, factor: Part) -> "Formula":
        dtype = factor.dtype if is_wide(factor.dtype) else jnp.dtype("float32")
        if self.scales is None:
            return self._replace(scales=factor.astype(dtype))
        dtype = max(sum_type(dtype), sum_type(self.scales.dtype), key=lambda x: x.itemsize)
        factors = [self.scales.astype(dtype), factor.astype(dtype)]
        return self._replace(scales=combined(lax.mul, factors, dtype))


def is_narrow(dtype: Any) -> bool:
    return str(dtype) in VALUE_TYPES


def is_wide(dtype: Any) -> bool:
    return str(dtype) in SCALE_TYPES


def _is_lossless(before: Any, after: Any) -> bool:
    if is_integer(before):
        return before.itemsize <= 2 and integers.holds(after, integers.bounds_of_type(before))
    return is_wide(before) and is_wide(after) and after.itemsize > before.itemsize


class Formulas:
    def __init__(self, makers: Makers) -> None:
        self._makers = makers
        self._formulas: dict[Any, Formula | None] = {}
        self._compact: dict[Any, Part] = {}

    def of(self, atom: Any, depth: int = _DEEPEST) -> Formula | None:
        var = self._makers.source(atom)
        if not (isinstance(var, core.Var) and _compat.is_plain([var.aval]) and aval_of(var).size):
            return None
        if var not in self._formulas:
            eqn = self._makers.of(var)
            found = self._made_by(eqn, var, depth - 1) if eqn and depth else None
            if found is None and is_narrow(aval_of(var).dtype):
                found = Formula.bare(Part.of(var))
            self._formulas[var] = found
        return self._formulas[var]

    def compact(self, atom: Any, depth: int = _DEEPEST) -> Part:
        """One element of each block that is known to be constant, perhaps in a narrower type."""
        var, eqn = self._makers.source(atom), self._makers.of(atom)
        if eqn is None or not depth or not _compat.is_plain([x.aval for x in (*eqn.invars, var)]):
            return Part.of(var)
        if var not in self._compact:
            found = self._compact_result(eqn, var, functools.partial(self.compact, depth=depth - 1))
            self._compact[var] = found or Part.of(var)
        return self._compact[var]

    def _compact_result(self, eqn: Eqn, var: Any, compact: Callable[[Any], Part]) -> Part | None:
        name, dtype = eqn.primitive.name, var.aval.dtype
        if not all(aval_of(x).size for x in (*eqn.invars, var)):
            return None
        if rearrange := rearrangement(eqn, var):
            return rearrange(compact(eqn.invars[0]))
        if name == "convert_element_type":
            found = compact(eqn.invars[0])
            if _is_lossless(aval_of(eqn.invars[0]).dtype, dtype):
                return found  # a kernel can read what is stored
            return found.astype(aval_of(eqn.invars[0]).dtype).astype(dtype)
        if name not in _ELEMENTWISE:
            return None
        inputs = [compact(x).astype(aval_of(x).dtype) for x in eqn.invars]
        found = combined(functools.partial(eqn.primitive.bind, **eqn.params), inputs, dtype)
        return found if found.size < var.aval.size else None

    def factors(self, atom: Any, rank: int) -> list[Part]:
        """Parts whose product it is: a scale for the rows may be joined with one for columns."""
        eqn = self._makers.of(atom)
        is_product = eqn and eqn.primitive is lax.mul_p and is_wide(aval_of(atom).dtype)
        parts = map(self.compact, eqn.invars if eqn and is_product else [atom])
        return [x if x.shape else x.reshape((1,) * rank) for x in parts]

    def _made_by(self, eqn: Eqn, var: Any, depth: int) -> Formula | None:
        name, aval = eqn.primitive.name, var.aval
        if name in ("mul", "div", "add", "sub"):
            sides = (0, 1) if name in ("mul", "add") else (0,)
            return next(filter(None, (self._arithmetic(eqn, x, depth) for x in sides)), None)
        if eqn.primitive is widened_p:
            return Formula(*map(Part.of, eqn.invars[1:]))  # type: ignore[arg-type]
        if name == "scan":
            return _stacked(eqn, var, depth)
        if is_wide(aval.dtype) and (scaling := as_scaling(eqn, self.compact)):
            found = None if scaling.summed else self.of(scaling.array, depth)
            scaled = found and found._replace(bounds=None).scaled(scaling.factor)
            return scaled and scaled.with_each(lambda x: x.transpose(scaling.order))
        if is_integer(aval.dtype) and (values := packing.unpacked(self._makers, eqn, self.compact)):
            return Formula.bare(values)
        rearrange = rearrangement(eqn, var)
        if not (rearrange or name in ("convert_element_type", "bitcast_convert_type")):
            return None
        if (found := self.of(eqn.invars[0], depth)) is None:
            return None
        if rearrange:
            moved = found.with_each(rearrange)
            return moved if moved and moved.values.shape == aval.shape else None
        if name == "convert_element_type":
            return _converted(found, aval.dtype)
        before = aval_of(eqn.invars[0])
        is_retyped = (before.dtype, before.shape) == (found.values.dtype, aval.shape)
        if not (found.is_bare and is_retyped and is_narrow(aval.dtype)):
            return None
        retype = functools.partial(lax.bitcast_convert_type, new_dtype=aval.dtype)
        return Formula.bare(found.values.then(retype, dtype=aval.dtype))

    def _arithmetic(self, eqn: Eqn, side: int, depth: int) -> Formula | None:
        name, aval = eqn.primitive.name, aval_of(eqn.outvars[0])
        own, other = eqn.invars[side], eqn.invars[1 - side]
        is_uniform = aval_of(own).dtype == aval_of(other).dtype == aval.dtype
        if aval_of(own).shape != aval.shape or not is_uniform:
            return None
        if (found := self.of(own, depth)) is None:
            return None
        part = self.compact(other)
        part = part if part.shape else part.reshape((1,) * aval.ndim)
        if part.size == aval.size:
            return None
        if name in ("mul", "div"):
            if not is_wide(aval.dtype):
                return None
            if name == "div":
                part = part.astype(sum_type(aval.dtype)).then(lax.reciprocal)
            return found.scaled(part)
        if not found.is_bare:
            return None
        bounds = None
        if is_integer(aval.dtype):
            taken = integers.bounds_of(self._makers, other)
            taken = taken if name == "sub" else integers.negated(taken)
            bounds = found.bounds and integers.difference(found.bounds, taken)
            if not (bounds and integers.holds(aval.dtype, bounds)):
                return None  # it could wrap
            if not integers.holds(jnp.dtype("float32"), taken):
                return None
        elif not is_wide(aval.dtype):
            return None
        if name == "add":
            part = (part if is_wide(part.dtype) else part.astype("float32")).then(lax.neg)
        return found._replace(zero_points=part, bounds=bounds)


def _stacked(scan: Eqn, var: Any, depth: int) -> Formula | None:
    """A result that a scan stacks, if each step only widens its own slice of the operands."""
    body, number = body_of(scan), scan.outvars.index(var)
    if number < _compat.scan_counts(scan)[1] or not is_wide(var.aval.dtype):
        return None
    found = Formulas(Makers(Graph(body, body.eqns), ())).of(body.outvars[number], depth)
    passed = {x.inside: x for x in passed_by(scan)}

    def for_all_steps(part: Part) -> Part | None:
        if not passed.keys() >= set(atoms := part.atoms()):
            return None
        axes = [0 if passed[x].is_stacked else None for x in atoms]

        def step(*arrays: jax.Array) -> jax.Array:
            return part.computed(dict(zip(atoms, arrays, strict=True)))

        inputs = tuple(Part.of(passed[x].outside) for x in atoms)
        if 0 not in axes:
            return Part(part.shape, part.dtype, step, inputs).reshape((1, *part.shape))
        return Part(
            (var.aval.shape[0], *part.shape), part.dtype, jax.vmap(step, tuple(axes)), inputs
        )

    stacked = found and found.with_each(for_all_steps)
    return stacked if stacked and stacked.values.shape == var.aval.shape else None


def _converted(found: Formula, dtype: Any) -> Formula | None:
    if found.bounds:
        if not integers.holds(dtype, found.bounds):
            return None
        return found if is_integer(dtype) else found._replace(bounds=None)
    # Each wide type has all the narrow floats, and otherwise only rounds.
    return found if is_wide(dtype) else None
