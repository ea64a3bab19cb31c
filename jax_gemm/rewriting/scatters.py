"""Finds the products whose matrices are added into a stack by index, as a table's gradient is."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jax_gemm import _compat
from jax_gemm.ops.axes import merged
from jax_gemm.ops.bilinear import ProductOptions
from jax_gemm.ops.indexed_primitive import indexed_product
from jax_gemm.ops.shortcut import Shortcut, Withdrawn
from jax_gemm.rewriting.gathers import is_in_range
from jax_gemm.rewriting.graph import Eqn, Graph, free_variables
from jax_gemm.rewriting.patterns import (
    Recognised,
    aval_of,
    candidates,
    is_retyping,
    is_zeros,
    merges_in_place,
    roles_of,
)


@dataclasses.dataclass(frozen=True, eq=False)
class _AsSums(Recognised):
    scatter: Eqn
    inputs: tuple[Any, ...]
    starts_at_zero: bool

    @property
    def has_rules(self) -> bool:
        return False

    def on_a_mesh(self) -> Shortcut:
        pairs = aval_of(self.scatter.invars[2]).shape[:-2]
        return self if merges_in_place(pairs) else Withdrawn()

    def __call__(self, *values: Any) -> list[jax.Array]:
        given = dict(zip(self.inputs, values, strict=True))
        count, index = (
            aval_of(self.scatter.outvars[0]).shape[0],
            given[self.scatter.invars[1]].ravel(),
        )
        *pairs, rows, columns = self.eqn.params["result_axes"]
        a, b = (
            merged(given[atom], tuple(roles.batch[x] for x in pairs), roles.kept, roles.summed)
            for atom, roles in zip(
                self.eqn.invars, (roles_of(self.eqn, x) for x in (0, 1)), strict=True
            )
        )
        a, b = (a, b) if rows < columns else (b, a)
        targets = targets_of(self.scatter, index, count)
        precision, dtype = self.options
        sums = indexed_product(
            ProductOptions(dtype, precision, self.request), a, b.mT, {"c": targets}, count
        )
        # Adding a zero would turn -0 into 0 in the matrices that no index names.
        return [sums if self.starts_at_zero else given[self.scatter.invars[0]] - (0 - sums)]


def targets_of(scatter: Eqn, index: jax.Array, count: int) -> jax.Array:
    """A scatter's index as `indexed_product` takes it."""
    if scatter.params["mode"] == lax.GatherScatterMode.CLIP:
        outside = jnp.where(index < 0, 0, np.int32(count - 1))
    else:
        outside = jnp.full(index.shape, -1, "int32")  # a target of -1 is dropped
    return jnp.where(is_in_range(index, count), index.astype("int32"), outside)


def _adds_its_matrices(scatter: Eqn, product: Eqn, added: Any) -> bool:
    if scatter.primitive is not lax.scatter_add_p or scatter.invars[2] is not added:
        return False
    stack, _, matrices = avals = [aval_of(x) for x in scatter.invars]
    numbers, rank = scatter.params["dimension_numbers"], matrices.ndim - 2
    sides = [roles_of(product, side) for side in (0, 1)]
    return bool(
        all(len(side.batch) == rank and len(side.kept) == 1 for side in sides)
        and min(product.params["result_axes"][-2:]) == rank
        and stack.shape[1:] == matrices.shape[-2:]
        and tuple(map(tuple, numbers)) == ((rank, rank + 1), (0,), (0,), (), ())
        and scatter.invars[0] is not added
        and stack.dtype.name != "bool"
        and all(aval.size for aval in avals)
        and _compat.is_plain(avals)
        and all(isinstance(x, core.Var) for x in (*scatter.invars, *product.invars))
    )


def recognise_scatters(graph: Graph) -> None:
    for eqn in candidates(graph):
        chain, scatter = [eqn], graph.only_user(eqn.outvars[0])
        if scatter is not None and is_retyping(scatter):
            chain, scatter = [eqn, scatter], graph.only_user(scatter.outvars[0])
        if scatter is None or not _adds_its_matrices(scatter, eqn, chain[-1].outvars[0]):
            continue
        zeros = [x for x in [graph.producer(scatter.invars[0])] if x and is_zeros(x)]
        zeros = [] if scatter.invars[0] in eqn.invars else zeros
        if not zeros and aval_of(scatter.invars[0]).size > aval_of(scatter.invars[2]).size:
            continue  # XLA updates those few matrices in place
        plain = [*zeros, *chain, scatter]
        inputs = free_variables(plain)
        fast = _AsSums(eqn, scatter, tuple(inputs), bool(zeros))
        piece = graph.piece(inputs, plain, scatter.outvars)
        graph.substitute(scatter, graph.shortcut(eqn, piece, fast, scatter.outvars))
        graph.prune(scatter.invars)
