"""Finds the two products that a program cuts out of one, as when gate and up share a weight."""

from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jax.extend import core

from jax_gemm import _compat
from jax_gemm.model.problem import Pairing
from jax_gemm.rewriting.graph import Eqn, Graph
from jax_gemm.rewriting.patterns import aval_of
from jax_gemm.rewriting.translation import is_translatable

_STEPS = ("convert_element_type", "add", "sub", "mul", "div", "max", "min")


class Pair(NamedTuple):
    pairing: Pairing
    cuts: list[Eqn]
    halves: list[Any]


def pair_in(graph: Graph, matrix: Any) -> Pair | None:
    """None unless the matrix is used only as its halves, or as its even and its odd columns."""
    rows, width = aval_of(matrix).shape
    cuts: list[Eqn] = []
    found: list[tuple[Any, np.ndarray]] = []
    waiting = [(matrix, np.arange(width)[None])]  # each with the columns that a row of it holds
    while waiting:
        var, columns = waiting.pop()
        if aval_of(var).shape == (rows, width / 2):
            found.append((var, columns[0]))
            continue
        if graph.is_returned(var) or aval_of(var).shape[:1] != (rows,):
            return None
        for eqn in graph.users(var):
            if (pieces := _cut(eqn, columns)) is None:
                return None
            cuts.append(eqn)
            waiting += zip(eqn.outvars, pieces, strict=True)
    found.sort(key=lambda x: x[1][0])
    pairing = _pairing([columns for _, columns in found], width)
    return pairing and Pair(pairing, cuts, [var for var, _ in found])


def cut_before_steps(graph: Graph, product: Eqn) -> None:
    """If a cast, a scale or the like comes before a product is cut, has each half take that."""
    steps, matrix = list[Eqn](), product.outvars[0]
    while (step := graph.only_user(matrix)) and _works_on_each_column(step, matrix):
        steps.append(step)
        matrix = step.outvars[0]
    if not steps or (pair := pair_in(graph, matrix)) is None:
        return
    for atom in (x for step in steps for x in step.invars):
        graph.hoist(atom, product)  # an epilogue's operands must be ready
    last = steps[-1]
    for number, old in enumerate(pair.halves):
        eqns = _on_one_half(steps, pair.pairing, number)
        for eqn in eqns:
            graph.add_after(eqn, last)
            last = eqn
        graph.redirect(old, last.outvars[0], lambda _: True)
    graph.prune(pair.halves)


def _works_on_each_column(eqn: Eqn, matrix: Any) -> bool:
    """With no other operand as large: XLA would have to store its halves, which costs more."""
    if eqn.primitive.name not in _STEPS or not is_translatable(eqn):
        return False
    own, others = aval_of(matrix), [aval_of(x) for x in eqn.invars if x is not matrix]
    is_alike = aval_of(eqn.outvars[0]).shape == own.shape and not _compat.has_split([own, *others])
    return is_alike and all(x.size < own.size for x in others)


def _on_one_half(steps: list[Eqn], pairing: Pairing, number: int) -> list[Eqn]:
    """The steps again, each after the cuts of its operands."""
    width = aval_of(steps[0].outvars[0]).shape[1]
    start = number * (width // 2 if pairing == "halves" else 1)
    end, stride = (start + width // 2, 1) if pairing == "halves" else (width, 2)
    eqns, halves = list[Eqn](), dict[int, Any]()  # by identity, since a literal has no hash

    def new_half(atom: Any) -> Any:
        halves[id(atom)] = core.Var(atom.aval.update(shape=(atom.aval.shape[0], width // 2)))
        return halves[id(atom)]

    for step in steps:
        for atom in step.invars:
            if id(atom) not in halves and (shape := aval_of(atom).shape)[1:] == (width,):
                bounds = {"start_indices": (0, start), "limit_indices": (shape[0], end)}
                cut = step.replace(primitive=lax.slice_p, params={**bounds, "strides": (1, stride)})
                eqns.append(cut.replace(invars=[atom], outvars=[new_half(atom)]))
        invars = [halves.get(id(x), x) for x in step.invars]
        eqns.append(step.replace(invars=invars, outvars=[new_half(step.outvars[0])]))
    return eqns


class SharedStack(NamedTuple):
    pairing: Pairing
    whole: Any
    is_reversed: bool  # the second of the two has the first column


def stack_shared_by(graph: Graph, first: Any, second: Any) -> SharedStack | None:
    """None unless two stacks of matrices are the halves of one, or its even and odd columns."""
    wholes, taken = [], []
    for var in (first, second):
        eqn = graph.producer(var)
        if eqn is None or eqn.primitive.name not in ("slice", "split"):
            return None
        *others, width = aval_of(eqn.invars[0]).shape
        if tuple(others) != aval_of(var).shape[:-1] or aval_of(var).shape[-1] == width:
            return None
        pieces = _cut(eqn, np.arange(width)[None, None])
        if pieces is None:
            return None
        wholes.append(eqn.invars[0])
        taken.append(pieces[eqn.outvars.index(var)].ravel())
    pairing = _pairing(sorted(taken, key=min), width) if wholes[0] is wholes[1] else None
    return pairing and SharedStack(pairing, wholes[0], bool(taken[0][0] > taken[1][0]))


def _pairing(taken: list[np.ndarray], width: int) -> Pairing | None:
    if width % 2:
        return None
    every = np.arange(width)
    ways: dict[Pairing, Any] = {
        "halves": every.reshape(2, -1),
        "interleaved": every.reshape(-1, 2).T,
    }
    return next((name for name, x in ways.items() if np.array_equal(taken, x)), None)


def _cut(eqn: Eqn, columns: np.ndarray) -> list[np.ndarray] | None:
    """What the equation makes of one row, if it only cuts or reshapes each row alike."""
    name, params = eqn.primitive.name, eqn.params
    if name not in ("slice", "split", "unstack", "squeeze", "reshape"):
        return None
    shapes = [aval_of(x).shape for x in eqn.outvars]
    if any(x[:1] != aval_of(eqn.invars[0]).shape[:1] for x in shapes) or params.get("axis") == 0:
        return None
    if name == "slice":
        steps = params["strides"] or [1] * columns.ndim
        _, *bounds = map(slice, params["start_indices"], params["limit_indices"], steps)
        return [columns[:, *bounds]]
    if name == "split":
        return np.split(columns, np.cumsum(params["sizes"])[:-1], params["axis"])
    if name == "unstack":
        return list(np.moveaxis(columns, params["axis"], 0))
    is_transposed = name == "reshape" and params["dimensions"]
    return None if is_transposed else [columns.reshape(1, *shapes[0][1:])]
