"""Finds the Gram, indexed and ragged products that were written in plain JAX."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jax_gemm import _compat
from jax_gemm.elements import FLOATS
from jax_gemm.lowering.arithmetic import kind_rank
from jax_gemm.ops.gather_matmul import gather_matmul
from jax_gemm.ops.gram import gram
from jax_gemm.ops.product_primitive import product_p
from jax_gemm.ops.ragged_dot import traced_ragged_dot
from jax_gemm.ops.shortcut import Shortcut
from jax_gemm.planner import Request
from jax_gemm.rewriting.graph import Eqn, Graph, free_variables

_CLAMPING = (lax.GatherScatterMode.CLIP, lax.GatherScatterMode.PROMISE_IN_BOUNDS)
# With fewer rows one triangle saves less than mirroring it costs.
_LEAST_GRAM_ROWS = {"float64": 4096, "complex128": 4096}


class _Side(NamedTuple):
    """The roles of one operand's axes."""

    batch: tuple[int, ...]
    kept: tuple[int, ...]
    summed: tuple[int, ...]

    @classmethod
    def of(cls, eqn: Eqn, side: int) -> "_Side":
        summed, batch = (tuple(axes[side]) for axes in eqn.params["dimension_numbers"])
        kept = (x for x in range(_aval(eqn.invars[side]).ndim) if x not in (*summed, *batch))
        return cls(batch, tuple(kept), summed)

    def sizes(self, array: Any) -> list[list[int]]:
        return [[array.shape[axis] for axis in role] for role in self]

    def as_matrices(self, array: jax.Array) -> jax.Array:
        """With the kept axes as rows."""
        batch, kept, summed = self.sizes(array)
        shape = (*batch, math.prod(kept), math.prod(summed))
        return lax.transpose(array, sum(self, ())).reshape(shape)


def _aval(atom: Any) -> Any:
    return atom.aval


def _candidates(graph: Graph) -> list[Eqn]:
    def is_plain(eqn: Eqn) -> bool:
        lhs, rhs, out = avals = [_aval(x) for x in (*eqn.invars, *eqn.outvars)]
        request = eqn.params["request"]
        is_free = request.name != "xla" and not request.batch_invariant
        return is_free and lhs.dtype == rhs.dtype and not out.weak_type and _compat.is_local(avals)

    return [eqn for eqn in graph.ordered() if eqn.primitive is product_p and is_plain(eqn)]


def _options(eqn: Eqn) -> dict[str, Any]:
    return {
        "precision": eqn.params["precision"],
        "preferred_element_type": _aval(eqn.outvars[0]).dtype,
        "implementation": eqn.params["request"].name,
    }


def _replace(graph: Graph, eqn: Eqn, leading: Sequence[Eqn], fast: Shortcut, inputs: Any) -> None:
    graph.substitute(
        eqn,
        graph.shortcut(eqn, graph.piece(inputs, [*leading, eqn], eqn.outvars), fast, eqn.outvars),
    )
    graph.prune(eqn.invars)


class _Origin(NamedTuple):
    source: Any
    axes: tuple[int, ...]  # of the source, for each of the operand's
    conjugated: bool
    dtypes: tuple[Any, ...]  # that it was converted to
    eqns: tuple[Eqn, ...]


def _origin(graph: Graph, atom: Any) -> _Origin:
    """What an operand is a transposition, conjugate or conversion of."""
    eqn = graph.producer(atom)
    if eqn is None or eqn.primitive not in (
        lax.transpose_p,
        lax.conj_p,
        lax.convert_element_type_p,
    ):
        return _Origin(atom, tuple(range(_aval(atom).ndim)), False, (), ())
    origin = _origin(graph, eqn.invars[0])
    origin = origin._replace(eqns=(*origin.eqns, eqn))
    if eqn.primitive is lax.transpose_p:
        return origin._replace(axes=tuple(origin.axes[x] for x in eqn.params["permutation"]))
    if eqn.primitive is lax.conj_p and _aval(atom).dtype == _aval(eqn.invars[0]).dtype:
        return origin._replace(conjugated=not origin.conjugated)
    return origin._replace(dtypes=(*origin.dtypes, _aval(atom).dtype))


@dataclasses.dataclass(frozen=True, eq=False)
class _AsGram(Shortcut):
    eqn: Eqn

    def __call__(self, *inputs: Any) -> list[jax.Array]:
        side = _Side.of(self.eqn, 0)
        batch, kept, _ = side.sizes(inputs[0])
        full = gram(side.as_matrices(inputs[0]), **_options(self.eqn))
        return [lax.transpose(full.reshape(*batch, *kept, *kept), self.eqn.params["result_axes"])]


def recognise_grams(graph: Graph) -> None:
    hermitian: set[Any] = set()  # in their last two axes
    for eqn in _candidates(graph):
        lhs, out = _aval(eqn.invars[0]), _aval(eqn.outvars[0])
        side = _Side.of(eqn, 0)
        least = 2 if eqn.params["request"].name else _LEAST_GRAM_ROWS.get(lhs.dtype.name, 1024)
        is_large = math.prod(side.sizes(lhs)[1]) >= least and lhs.dtype.name in FLOATS
        if (
            is_large
            and kind_rank(out.dtype) == kind_rank(lhs.dtype)
            and _is_gram(graph, eqn, hermitian)
        ):
            _replace(graph, eqn, (), _AsGram(eqn), free_variables([eqn]))
            axes = eqn.params["result_axes"]
            if len(side.kept) == 1 and min(axes[-2:]) == out.ndim - 2:
                hermitian.add(eqn.outvars[0])


def _is_gram(graph: Graph, eqn: Eqn, hermitian: set[Any]) -> bool:
    left, right = (_origin(graph, atom) for atom in eqn.invars)
    is_shared = isinstance(left.source, core.Var) and left.source is right.source
    if not is_shared or left.dtypes != right.dtypes:
        return False
    own, other = (
        [[origin.axes[axis] for axis in role] for role in _Side.of(eqn, side)]
        for side, origin in enumerate((left, right))
    )
    is_real = _aval(left.source).dtype.kind != "c"
    if own == other:
        return is_real or left.conjugated != right.conjugated
    last = len(left.axes) - 1
    exchanged = [[{last: last - 1, last - 1: last}.get(x, x) for x in role] for role in other]
    is_square = left.source in hermitian and own == exchanged
    return is_square and (is_real or left.conjugated == right.conjugated)


class _Chosen(NamedTuple):
    """An operand that is `stack[indices[..., 0]]`, transposed by `axes`."""

    stack: Any
    indices: Any
    axes: tuple[int, ...]
    clips: bool  # so an index that is out of range is not dropped in the gradient
    eqns: tuple[Eqn, ...]


def _chosen(graph: Graph, eqn: Eqn, side: int) -> _Chosen | None:
    origin = _origin(graph, eqn.invars[side])
    gather, eqns, rank = graph.producer(origin.source), origin.eqns, len(origin.axes) - 2
    # Under vmap the index is the start of a slice of length 1, which is then squeezed.
    is_squeezed = False
    if gather and gather.primitive is lax.squeeze_p and gather.params["dimensions"] == (rank,):
        eqns, is_squeezed = (gather, *eqns), True
        gather = graph.producer(gather.invars[0])
    if gather is None or gather.primitive is not lax.gather_p or origin.conjugated or origin.dtypes:
        return None
    (stack, indices), numbers = gather.invars, gather.params["dimension_numbers"]
    shape, roles = _aval(stack).shape, _Side.of(eqn, side)
    takes_matrices = (
        len(shape) == 3
        and tuple(gather.params["slice_sizes"]) == (1, *shape[1:])
        and tuple(numbers.start_index_map[:1]) == (0,)
        and tuple(numbers.offset_dims) == tuple(range(rank, rank + 2 + is_squeezed))
        and tuple(numbers.collapsed_slice_dims) == (() if is_squeezed else (0,))
        and gather.params["mode"] in _CLAMPING
    )
    in_matrix = [sum(origin.axes[axis] >= rank for axis in role) for role in roles]
    is_traced = all(isinstance(x, core.Var) for x in gather.invars)
    if not (takes_matrices and in_matrix == [0, 1, 1] and len(roles.summed) == 1 and is_traced):
        return None
    clips = gather.params["mode"] == lax.GatherScatterMode.CLIP
    return _Chosen(stack, indices, origin.axes, clips, (gather, *eqns))


@dataclasses.dataclass(frozen=True, eq=False)
class _AsGather(Shortcut):
    eqn: Eqn
    chosen: tuple[_Chosen | None, ...]
    inputs: tuple[Any, ...]

    def __call__(self, *values: Any) -> list[jax.Array]:
        given = dict(zip(self.inputs, values, strict=True))
        sides = [_Side.of(self.eqn, side) for side in (0, 1)]
        # Each kept axis of the result counts pairs, or is among the rows or columns of a matrix.
        counts_pairs = [
            [bool(x and x.axes[axis] < len(x.axes) - 2) for axis in side.kept]
            for side, x in zip(sides, self.chosen, strict=True)
        ]
        batch, (left, right) = len(sides[0].batch), map(sum, counts_pairs)
        own_axes = (range(batch, batch + left), range(batch + left, batch + left + right))
        stacks: list[jax.Array] = []
        indices: list[jax.Array | None] = []
        for side, chosen, atom, lacks in zip(
            sides, self.chosen, self.eqn.invars, own_axes[::-1], strict=True
        ):
            if chosen is None:
                stacks.append(lax.expand_dims(side.as_matrices(given[atom]), lacks))
                indices.append(None)
                continue
            stack, rank = given[chosen.stack], len(chosen.axes) - 2
            order = [chosen.axes[x] for x in (*side.batch, *side.kept) if chosen.axes[x] < rank]
            index = _as_written(given[chosen.indices][..., 0], len(stack), chosen.clips)
            stacks.append(stack.mT if chosen.axes[side.summed[0]] == rank else stack)
            indices.append(lax.expand_dims(lax.transpose(index, order), lacks))
        result = gather_matmul(stacks[0], stacks[1].mT, *indices, **_options(self.eqn))

        shape, result_axes = _aval(self.eqn.outvars[0]).shape, self.eqn.params["result_axes"]
        is_pair = [True] * batch + counts_pairs[0] + counts_pairs[1]
        stored = sorted(range(len(shape)), key=lambda axis: not is_pair[axis])
        result = result.reshape([shape[result_axes.index(axis)] for axis in stored])
        return [lax.transpose(result, [stored.index(axis) for axis in result_axes])]


def _as_written(index: jax.Array, length: int, clips: bool) -> jax.Array:
    """An index that is still negative in a gather is out of range, and does not count back."""
    if not jnp.issubdtype(index.dtype, jnp.signedinteger):
        return jnp.minimum(index, min(length - 1, np.iinfo(index.dtype).max)) if clips else index
    index = index.astype(jnp.promote_types(index.dtype, "int32"))
    return jnp.clip(index, 0, length - 1) if clips else jnp.where(index < 0, -length - 1, index)


def recognise_gathers(graph: Graph) -> None:
    for eqn in _candidates(graph):
        chosen = tuple(_chosen(graph, eqn, side) for side in (0, 1))
        if any(chosen) and all(isinstance(x, core.Var) for x in eqn.invars):
            leading = graph.ordered({each for x in chosen if x for each in x.eqns})
            inputs = free_variables([*leading, eqn])
            if all(x or atom in inputs for x, atom in zip(chosen, eqn.invars, strict=True)):
                _replace(graph, eqn, leading, _AsGather(eqn, chosen, tuple(inputs)), inputs)


@dataclasses.dataclass(frozen=True, eq=False)
class _AsRagged(Shortcut):
    eqn: Eqn
    request: Request
    is_optional = False

    def __call__(self, *inputs: Any) -> list[jax.Array]:
        lhs, rhs, sizes = inputs
        params, dtype = self.eqn.params, _aval(self.eqn.outvars[0]).dtype
        options = (params["precision"], dtype, params["out_sharding"], self.request)
        return [
            traced_ragged_dot(
                (params["ragged_dot_dimension_numbers"], *options), lhs, rhs, sizes, None
            )
        ]


def reroute_ragged(graph: Graph, request: Request) -> None:
    for eqn in filter(_compat.is_ragged_dot, graph.ordered()):
        if request.allows_xla and _compat.has_split(map(_aval, (*eqn.invars, *eqn.outvars))):
            continue
        inputs: list[Any] = [core.Var(_aval(atom)) for atom in eqn.invars]
        plain = graph.piece(inputs, [eqn.replace(invars=inputs)], eqn.outvars)
        shortcut = graph.shortcut(eqn, plain, _AsRagged(eqn, request), eqn.outvars)
        graph.substitute(eqn, shortcut.replace(invars=eqn.invars))
