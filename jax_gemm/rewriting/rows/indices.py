"""Works out which values an index holds, where a program makes it from constants and sorts."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend import core

from jax_gemm.lowering.views import IDENTITIES
from jax_gemm.rewriting.calls import body_of
from jax_gemm.rewriting.graph import Eqn, Graph
from jax_gemm.rewriting.patterns import aval_of

_MOST_ENTRIES = 2**24
_MOST_DEPTH = 32  # equations


class _Known(NamedTuple):
    values: np.ndarray
    # If set, the values lie in an order that only the device knows, the same for equal `shuffle`s.
    shuffle: object = None


def _truncated(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a - np.fmod(a, b)) // b


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": _truncated, "rem": np.fmod},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal, "and": np.bitwise_and, "or": np.bitwise_or},
    **{"min": np.minimum, "max": np.maximum, "sign": np.sign},
    "select_n": lambda which, *cases: np.choose(which, cases),
    **dict.fromkeys(("convert_element_type", *IDENTITIES), np.asarray),
}


class Indices:
    """What is known of the integer arrays in one graph."""

    def __init__(self, graph: Graph, given: dict[Any, _Known | None] | None = None) -> None:
        self._graph, self._known = graph, given or {}

    def counts(self, atom: Any, rows: int) -> np.ndarray | None:
        """How often an index names each row, if that is known and it names nothing else."""
        if (known := self._of(atom, _MOST_DEPTH)) is None or known.values.dtype == bool:
            return None
        values = known.values.ravel()
        is_in_range = values.min() >= 0 and int(values.max()) < rows <= _MOST_ENTRIES
        return np.bincount(values.astype(np.intp), minlength=rows) if is_in_range else None

    def repeats(self, atom: Any, rows: int) -> int | None:
        """How often it names every row, if that is the same for all: 1 for a permutation."""
        counts = self.counts(atom, rows)
        return int(counts[0]) if counts is not None and counts.min() == counts.max() else None

    def _of(self, atom: Any, depth: int) -> _Known | None:
        if not _is_small_and_exact(aval_of(atom)):
            return None
        if isinstance(atom, core.Literal):
            return _Known(np.asarray(atom.val, aval_of(atom).dtype))
        if atom not in self._known and depth and (eqn := self._graph.producer(atom)):
            self._known[atom] = self._made(eqn, atom, depth - 1)
        return self._known.get(atom)

    def _made(self, eqn: Eqn, var: Any, depth: int) -> _Known | None:
        name, out, place = eqn.primitive.name, var.aval, eqn.outvars.index(var)
        if name == "iota" and out.ndim == 1:
            return _Known(np.arange(out.size).astype(out.dtype))
        if name == "sort":
            unsorted = self._of(eqn.invars[place], depth) if out.ndim == 1 else None
            return unsorted and _Known(unsorted.values, object())
        if name not in (*_ELEMENTWISE, *_RULES, "jit"):
            return None
        inputs = [self._of(x, depth) for x in eqn.invars]
        if name == "jit":
            body = body_of(eqn)
            inner = Indices(Graph(body, body.eqns), dict(zip(body.invars, inputs, strict=True)))
            return inner._of(body.outvars[place], _MOST_DEPTH)
        if not all(inputs):
            return None
        rule: Any = _RULES.get(name, _elementwise)
        return rule(eqn, out, *inputs)


def _is_small_and_exact(aval: Any) -> bool:
    shape, kind = getattr(aval, "shape", None), getattr(getattr(aval, "dtype", None), "kind", "")
    is_sized = shape is not None and all(isinstance(size, int) for size in shape)
    return is_sized and kind in ("i", "u", "b") and 0 < aval.size <= _MOST_ENTRIES


def _is_uniform(known: _Known) -> bool:
    return bool((known.values == known.values.flat[0]).all())


def _elementwise(eqn: Eqn, out: Any, *inputs: _Known) -> _Known | None:
    varying = [x for x in inputs if not _is_uniform(x)]
    shuffles = {x.shuffle for x in varying}
    is_stretched = any(x.shuffle and x.values.size != out.size for x in varying)
    divides_by_zero = eqn.primitive.name in ("div", "rem") and not inputs[1].values.all()
    if len(shuffles) > 1 or is_stretched or divides_by_zero:
        return None
    with np.errstate(over="ignore"):  # it wraps around, as on the device
        values = np.asarray(_ELEMENTWISE[eqn.primitive.name](*(x.values for x in inputs)))
    return _Known(np.broadcast_to(values.astype(out.dtype), out.shape), next(iter(shuffles), None))


def _reshaped(eqn: Eqn, out: Any, known: _Known) -> _Known | None:
    if eqn.params.get("dimensions") and eqn.primitive.name == "reshape":
        return None
    return known._replace(values=known.values.reshape(out.shape))


def _broadcast(eqn: Eqn, out: Any, known: _Known) -> _Known | None:
    axes: Sequence[int] = eqn.params["broadcast_dimensions"]
    if list(axes) != sorted(axes) or (known.shuffle and known.values.size != out.size):
        return None
    values = np.expand_dims(known.values, [x for x in range(out.ndim) if x not in axes])
    return known._replace(values=np.broadcast_to(values, out.shape))


def _looked_up(eqn: Eqn, out: Any, table: _Known, index: _Known) -> _Known | None:
    """Entries of a vector. A shuffled one must be read whole, or its values would be unknown."""
    at, values = index.values.ravel(), table.values
    is_inside = values.ndim == 1 and at.min() >= 0 and int(at.max()) < len(values)
    if not (is_inside and tuple(eqn.params["slice_sizes"]) == (1,) and at.size == out.size):
        return None
    if table.shuffle is None:
        return _Known(values[at].reshape(out.shape), index.shuffle)
    return _Known(values.reshape(out.shape), object()) if _is_permutation(at, values) else None


def _placed(eqn: Eqn, out: Any, _: _Known, index: _Known, updates: _Known) -> _Known | None:
    """A vector all of whose entries are set, as when a permutation is inverted."""
    values = updates.values
    is_whole = out.ndim == 1 and values.shape == out.shape and index.values.shape == (out.size, 1)
    is_whole = is_whole and eqn.params["update_jaxpr"] is None
    return _Known(values, object()) if is_whole and _is_permutation(index.values, values) else None


def _is_permutation(index: np.ndarray, of: np.ndarray) -> bool:
    return np.array_equal(np.sort(index.ravel()), np.arange(of.size))


_RULES: dict[str, Callable[..., _Known | None]] = {
    **dict.fromkeys(("reshape", "squeeze"), _reshaped),
    "broadcast_in_dim": _broadcast,
    "gather": _looked_up,
    "scatter": _placed,
}
