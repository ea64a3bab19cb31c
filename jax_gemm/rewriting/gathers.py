"""Finds the products of matrices that were first gathered from a stack."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jax_gemm import _compat
from jax_gemm.ops.checked import checked_by
from jax_gemm.ops.gather_matmul import chosen_product
from jax_gemm.ops.operands import as_int32
from jax_gemm.ops.shortcut import Shortcut, Withdrawn
from jax_gemm.rewriting.graph import Eqn, Graph, free_variables
from jax_gemm.rewriting.patterns import (
    Recognised,
    add_shortcut,
    aval_of,
    candidates,
    merges_in_place,
    origin_of,
    roles_of,
)

_CLAMPING = (lax.GatherScatterMode.CLIP, lax.GatherScatterMode.PROMISE_IN_BOUNDS)


class _Chosen(NamedTuple):
    """An operand that is `stack[indices[..., 0]]`, transposed by `axes`."""

    stack: Any
    indices: Any
    axes: tuple[int, ...]
    clips: bool  # the gather clips, so an index out of range is not dropped in the gradient
    fills: bool  # the gather gives NaN for an index that is out of range
    eqns: tuple[Eqn, ...]


def _chosen(graph: Graph, eqn: Eqn, side: int) -> _Chosen | None:
    origin = origin_of(graph, eqn.invars[side])
    gather, eqns, rank = graph.producer(origin.source), origin.eqns, len(origin.axes) - 2
    # Under vmap the index is the start of a slice of length 1, which is then squeezed.
    is_squeezed = False
    if gather and gather.primitive is lax.squeeze_p and gather.params["dimensions"] == (rank,):
        eqns, is_squeezed = (gather, *eqns), True
        gather = graph.producer(gather.invars[0])
    if gather is None or gather.primitive is not lax.gather_p or origin.conjugated or origin.dtypes:
        return None
    (stack, indices), numbers = gather.invars, gather.params["dimension_numbers"]
    shape, roles = aval_of(stack).shape, roles_of(eqn, side)
    mode, fill = gather.params["mode"], gather.params["fill_value"]
    # Only a NaN fill can be applied after the product. Any other would have to be multiplied.
    fills = mode == lax.GatherScatterMode.FILL_OR_DROP and fill != fill
    fills = fills and jnp.issubdtype(aval_of(eqn.outvars[0]).dtype, jnp.inexact)
    takes_matrices = (
        _compat.is_plain([aval_of(stack), aval_of(indices)])
        and len(shape) == 3
        and tuple(gather.params["slice_sizes"]) == (1, *shape[1:])
        and tuple(numbers.start_index_map[:1]) == (0,)
        and tuple(numbers.offset_dims) == tuple(range(rank, rank + 2 + is_squeezed))
        and tuple(numbers.collapsed_slice_dims) == (() if is_squeezed else (0,))
        and (mode in _CLAMPING or (fills and len(numbers.start_index_map) == 1))
    )
    in_matrix = [sum(origin.axes[axis] >= rank for axis in role) for role in roles]
    is_traced = all(isinstance(x, core.Var) for x in gather.invars)
    if not (takes_matrices and in_matrix == [0, 1, 1] and len(roles.summed) == 1 and is_traced):
        return None
    clips = mode == lax.GatherScatterMode.CLIP
    return _Chosen(stack, indices, origin.axes, clips, fills, (gather, *eqns))


@dataclasses.dataclass(frozen=True, eq=False)
class _AsGather(Recognised):
    chosen: tuple[_Chosen | None, ...]
    inputs: tuple[Any, ...]
    copies_repeats: bool = False  # an operand that several pairs share is copied for each
    saves_the_gather: bool = True  # nothing else needs the gathered matrices

    def on_a_mesh(self) -> Shortcut:
        """Each device then holds its own pairs' matrices, as it does in the plain program."""
        pairs = (aval_of(x.indices).shape[:-1] for x in self.chosen if x)
        # If the gather is made in any case, a split stack would be moved twice.
        if not (self.saves_the_gather and all(map(merges_in_place, pairs))):
            return Withdrawn()
        return dataclasses.replace(self, copies_repeats=True)

    @property
    def has_rules(self) -> bool:
        """False if a gather fills: NaN put in later would miss the other operand's gradient."""
        return super().has_rules and not any(x and x.fills for x in self.chosen)

    def __call__(self, *values: Any) -> list[jax.Array]:
        given = dict(zip(self.inputs, values, strict=True))
        sides = [roles_of(self.eqn, side) for side in (0, 1)]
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
            index = _as_written(chosen, given[chosen.indices], len(stack))
            stacks.append(stack.mT if chosen.axes[side.summed[0]] == rank else stack)
            indices.append(lax.expand_dims(lax.transpose(index, order), lacks))
        if self.copies_repeats:
            pairs = jnp.broadcast_shapes(
                *(
                    x.shape[:-2] if at is None else at.shape
                    for x, at in zip(stacks, indices, strict=True)
                )
            )
            stacks = [
                jnp.broadcast_to(x, (*pairs, *x.shape[-2:]))
                if at is None and math.prod(x.shape[:-2]) > 1
                else x
                for x, at in zip(stacks, indices, strict=True)
            ]
        result = chosen_product((*self.options, self.request), stacks[0], stacks[1].mT, *indices)
        for chosen, stack, taken in zip(self.chosen, stacks, indices, strict=True):
            if chosen and chosen.fills and taken is not None:
                is_inside = is_in_range(taken, len(stack))[..., None, None]
                nan = complex(np.nan, np.nan) if jnp.iscomplexobj(result) else np.nan
                result = jnp.where(is_inside, result, np.array(nan, result.dtype))

        shape, result_axes = aval_of(self.eqn.outvars[0]).shape, self.eqn.params["result_axes"]
        is_pair = [True] * batch + counts_pairs[0] + counts_pairs[1]
        stored = sorted(range(len(shape)), key=lambda axis: not is_pair[axis])
        result = result.reshape([shape[result_axes.index(axis)] for axis in stored])
        return [lax.transpose(result, [stored.index(axis) for axis in result_axes])]


def is_in_range(index: jax.Array, length: int) -> jax.Array:
    return (index >= 0) & (index <= min(length - 1, jnp.iinfo(index.dtype).max))


def _as_written(chosen: _Chosen, indices: jax.Array, length: int) -> jax.Array:
    """Converts a gather's indices for `gather_matmul`, keeping a negative one out of range."""
    gather, shape = chosen.eqns[0].params, aval_of(chosen.stack).shape

    def gathered(at: jax.Array) -> jax.Array:
        stack = jnp.zeros(shape, bool)
        return lax.gather(stack, at, gather["dimension_numbers"], gather["slice_sizes"])

    index = checked_by(gathered, indices)[0][..., 0]
    index = index if index.dtype == "int32" else as_int32(index)
    if chosen.clips:
        return jnp.clip(index, 0, length - 1)
    return jnp.where(index < 0, -length - 1, index)


def recognise_gathers(graph: Graph) -> None:
    for eqn in candidates(graph):
        chosen = tuple(_chosen(graph, eqn, side) for side in (0, 1))
        if any(chosen) and all(isinstance(x, core.Var) for x in eqn.invars):
            leading = graph.ordered({each for x in chosen if x for each in x.eqns})
            inputs = free_variables([*leading, eqn])
            if all(x or atom in inputs for x, atom in zip(chosen, eqn.invars, strict=True)):
                add_shortcut(graph, eqn, leading, _AsGather(eqn, chosen, tuple(inputs)), inputs)
    for eqn in graph.ordered():
        fast = eqn.params.get("fast")
        if isinstance(fast, _AsGather) and any(x.eqns[0] in graph.place for x in fast.chosen if x):
            graph.substitute(eqn, _beside_its_gather(graph, eqn, fast))


def _beside_its_gather(graph: Graph, shortcut: Eqn, fast: _AsGather) -> Eqn:
    """The shortcut, with a plain piece that takes what the program gathers in any case."""
    own = [x for x in shortcut.params["plain"].eqns if x not in graph.place]
    inputs = list(dict.fromkeys([*fast.inputs, *free_variables(own)]))
    fast = dataclasses.replace(fast, inputs=tuple(inputs), saves_the_gather=False)
    return graph.shortcut(
        shortcut, graph.piece(inputs, own, shortcut.outvars), fast, shortcut.outvars
    )
