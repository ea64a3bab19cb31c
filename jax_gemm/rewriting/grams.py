"""Finds the products of a matrix with its own conjugate transpose."""

import math
from typing import Any

import jax
from jax import lax
from jax.extend import core

from jax_gemm.lowering.arithmetic import kind_rank
from jax_gemm.model.elements import FLOATS
from jax_gemm.ops.gram import gram_of
from jax_gemm.ops.shortcut import Shortcut, Withdrawn
from jax_gemm.rewriting.graph import Eqn, Graph, free_variables
from jax_gemm.rewriting.patterns import (
    Recognised,
    add_shortcut,
    aval_of,
    candidates,
    origin_of,
    roles_of,
)

# With fewer rows one triangle saves less than mirroring it costs.
_LEAST_GRAM_ROWS = {"float64": 4096, "complex128": 4096}


class AsGram(Recognised):
    def on_a_mesh(self) -> Shortcut:
        _, kept, summed = roles_of(self.eqn, 0).sizes(aval_of(self.eqn.invars[0]))
        are_single = all(sum(size > 1 for size in role) < 2 for role in (kept, summed))
        return self if are_single else Withdrawn()  # merging sharded axes would gather them

    def __call__(self, *inputs: Any) -> list[jax.Array]:
        side = roles_of(self.eqn, 0)
        batch, kept, _ = side.sizes(inputs[0])
        full = gram_of((*self.options, None, self.request), side.as_matrices(inputs[0]))
        return [lax.transpose(full.reshape(*batch, *kept, *kept), self.eqn.params["result_axes"])]


def recognise_grams(graph: Graph) -> None:
    hermitian: set[Any] = set()  # the values known to be Hermitian in their last two axes
    for eqn in candidates(graph):
        lhs, out = aval_of(eqn.invars[0]), aval_of(eqn.outvars[0])
        side = roles_of(eqn, 0)
        least = 2 if eqn.params["request"].name else _LEAST_GRAM_ROWS.get(lhs.dtype.name, 1024)
        is_large = math.prod(side.sizes(lhs)[1]) >= least and lhs.dtype.name in FLOATS
        if (
            is_large
            and kind_rank(out.dtype) == kind_rank(lhs.dtype)
            and _is_gram(graph, eqn, hermitian)
        ):
            add_shortcut(graph, eqn, (), AsGram(eqn), free_variables([eqn]))
            axes = eqn.params["result_axes"]
            if len(side.kept) == 1 and min(axes[-2:]) == out.ndim - 2:
                hermitian.add(eqn.outvars[0])


def _is_gram(graph: Graph, eqn: Eqn, hermitian: set[Any]) -> bool:
    left, right = (origin_of(graph, atom) for atom in eqn.invars)
    is_shared = isinstance(left.source, core.Var) and left.source is right.source
    if not is_shared or left.dtypes != right.dtypes:
        return False
    own, other = (
        [[origin.axes[axis] for axis in role] for role in roles_of(eqn, side)]
        for side, origin in enumerate((left, right))
    )
    is_real = aval_of(left.source).dtype.kind != "c"
    if own == other:
        return is_real or left.conjugated != right.conjugated
    last = len(left.axes) - 1
    exchanged = [[{last: last - 1, last - 1: last}.get(x, x) for x in role] for role in other]
    is_square = left.source in hermitian and own == exchanged
    return is_square and (is_real or left.conjugated == right.conjugated)
