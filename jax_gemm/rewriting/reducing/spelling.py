"""Spells a piece of a program with no calls, and with picks and second products as plain sums."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jax_gemm import _compat
from jax_gemm.lowering.arithmetic import sum_type
from jax_gemm.model.epilogue import MAX_WEIGHTED_SUMS
from jax_gemm.ops.product_primitive import product_p
from jax_gemm.ops.shortcut import shortcut_p
from jax_gemm.rewriting.graph import Eqn
from jax_gemm.rewriting.patterns import aval_of, roles_of
from jax_gemm.rewriting.reducing.rows import IrreducibleError
from jax_gemm.rewriting.translation import body_of_call


def run(eqn: Eqn, operands: Sequence[Any]) -> list[Any]:
    with _compat.context_of(eqn):
        results = eqn.primitive.bind(*operands, **eqn.params)
    return list(results) if eqn.primitive.multiple_results else [results]


def spelled(piece: core.Jaxpr, size: int, row_picks: Collection[Eqn]) -> Any:
    """Its first product has `size` elements. `row_picks` are like `x[arange(n), labels]`."""

    def function(*inputs: Any) -> list[Any]:
        return _Speller(size, row_picks).through(piece, inputs)

    return _compat.traced_for_lowering(function, [x.aval for x in piece.invars])


class _Speller:
    def __init__(self, size: int, row_picks: Collection[Eqn]) -> None:
        self._size, self._row_picks = size, row_picks
        # By id, each value that is as large as the product and comes from it, and what made it.
        self._whole: dict[int, tuple[Any, Eqn, Sequence[Any]]] = {}

    def through(self, jaxpr: core.Jaxpr, inputs: Sequence[Any], constants: Any = ()) -> list[Any]:
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *inputs), strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else values[atom]

        for eqn in jaxpr.eqns:
            values.update(
                zip(eqn.outvars, self._results(eqn, [*map(read, eqn.invars)]), strict=True)
            )
        return [*map(read, jaxpr.outvars)]

    def _results(self, eqn: Eqn, operands: list[Any]) -> Sequence[Any]:
        if eqn.primitive is shortcut_p:
            return self.through(eqn.params["plain"], operands)
        if (body := body_of_call(eqn)) is not None:
            return self.through(body.jaxpr, operands, body.consts)
        if eqn.primitive is lax.iota_p:
            shape, axis = eqn.params["shape"], eqn.params["dimension"]
            return [lax.broadcast_in_dim(lax.iota(eqn.params["dtype"], shape[axis]), shape, [axis])]
        whole = [id(x) in self._whole for x in operands]
        if eqn.primitive is lax.gather_p and whole == [True, False]:
            return [self._gathered(eqn, *operands)]
        if eqn.primitive is product_p and sum(whole) == 1:
            return [_weighted_sums(eqn, operands, whole.index(True))]
        if eqn.effects or list(core.jaxprs_in_params(eqn.params)):
            raise IrreducibleError
        results = run(eqn, operands)
        if any(whole) or (eqn.primitive is product_p and not self._whole):
            self._whole |= {id(x): (x, eqn, operands) for x in results if x.size == self._size}
        return results

    def _gathered(self, eqn: Eqn, array: jax.Array, indices: jax.Array) -> jax.Array:
        numbers, out = eqn.params["dimension_numbers"], aval_of(eqn.outvars[0])
        if eqn in self._row_picks:
            axis, indices = 1, indices[:, 1]
        else:
            axis, *others = numbers.start_index_map
            long = [x for x in range(array.ndim) if x != axis and array.shape[x] > 1]
            batch = [x for x in numbers.operand_batching_dims if array.shape[x] > 1]
            in_order = sorted(numbers.start_indices_batching_dims)
            if others or long != batch or in_order != list(numbers.start_indices_batching_dims):
                raise IrreducibleError
        length, shape = array.shape[axis], (*array.shape[:axis], 1, *array.shape[axis + 1 :])
        is_one_a_row = out.size == indices.size == math.prod(shape)
        if not is_one_a_row or jnp.iinfo(indices.dtype).max < length or length >= 2**31:
            raise IrreducibleError
        wanted = jnp.reshape(indices, shape)
        columns = jnp.clip(wanted, 0, length - 1)
        picked = self._picked(array, columns.astype("int32"), axis)
        if eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            picked = jnp.where(
                wanted == columns, picked, np.array(eqn.params["fill_value"], out.dtype)
            )
        return picked.reshape(out.shape)

    def _picked(self, array: jax.Array, columns: jax.Array, axis: int) -> jax.Array:
        """Subtracts afterwards what a whole row shares, which `log_softmax` knows only then."""
        _, eqn, (first, *others) = self._whole[id(array)]
        is_shared = all(np.shape(x)[axis : axis + 1] in ((), (1,)) for x in others)
        if eqn.primitive in (lax.sub_p, lax.neg_p) and is_shared and id(first) in self._whole:
            return run(eqn, [self._picked(first, columns, axis), *others])[0]
        each = lax.broadcast_in_dim(lax.iota("int32", array.shape[axis]), array.shape, [axis])
        terms = array.astype("int32" if array.dtype == bool else array.dtype)
        terms = lax.select(lax.eq(each, columns), terms, lax.full_like(terms, -0.0))
        return lax.reduce_sum(terms, (axis,)).reshape(columns.shape).astype(array.dtype)


def _weighted_sums(eqn: Eqn, operands: Sequence[jax.Array], side: int) -> jax.Array:
    """A product of the operand on that side with a few columns, as a sum for each of them."""
    array, weights, out = operands[side], operands[1 - side], aval_of(eqn.outvars[0])
    own, theirs = roles_of(eqn, side), roles_of(eqn, 1 - side)
    columns = [weights.shape[x] for x in theirs.kept]
    are_real = all(jnp.issubdtype(x.dtype, jnp.floating) for x in (*operands, out))
    if not (
        0 < math.prod(columns) <= MAX_WEIGHTED_SUMS and are_real and eqn.params["request"].regroups
    ):
        raise IrreducibleError
    dtype = jnp.result_type(*(sum_type(x.dtype) for x in (*operands, out)))
    shared = sorted(zip((*own.batch, *own.summed), (*theirs.batch, *theirs.summed), strict=True))
    lines = lax.transpose(weights.astype(dtype), [*theirs.kept, *(x for _, x in shared)])
    terms, axes = array.astype(dtype), [x for x, _ in shared]
    sums = jnp.stack(
        [
            lax.reduce_sum(terms * lax.broadcast_in_dim(x, array.shape, axes), sorted(own.summed))
            for x in lines.reshape(-1, *lines.shape[len(columns) :])
        ],
        axis=-1,
    )
    left = sorted((*own.batch, *own.kept))
    kept, added = [*map(left.index, own.kept)], [len(left) + x for x in range(len(columns))]
    natural = [*map(left.index, own.batch), *((*added, *kept) if side else (*kept, *added))]
    order = [natural[x] for x in eqn.params["result_axes"]]
    return lax.transpose(sums.reshape(*sums.shape[:-1], *columns), order).astype(out.dtype)
