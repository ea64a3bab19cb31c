"""Keeps one of each set of equal products. XLA merges its own, but not ours once they are fused."""

from typing import Any

import numpy as np
from jax.extend import core

from jax_gemm import _compat
from jax_gemm.lowering.loop_fusion import WIDENED
from jax_gemm.ops.product_primitive import product_p
from jax_gemm.rewriting.graph import Eqn, Graph
from jax_gemm.rewriting.translation import is_translatable

_MOVES = ("transpose", "slice", "dynamic_slice", "concatenate", "gather", "reshape", "rev")


def _is_merged(eqn: Eqn) -> bool:
    """Products are merged, and so are the steps that each gets anew, which would hide a gate."""
    is_product = eqn.primitive is product_p or _compat.is_ragged_dot(eqn)
    return is_product or eqn.primitive.name in ("pvary", WIDENED)


def merge_equal_products(graph: Graph) -> None:
    """Merges equal products. Other equations are compared but kept, so nothing else changes."""
    firsts: dict[Any, Any] = {}
    same_as: dict[Any, Any] = {}

    def identity(atom: Any) -> Any:
        if isinstance(atom, core.Var):
            return same_as.get(atom, atom)
        return id(atom) if np.ndim(atom.val) else (atom.aval, np.asarray(atom.val).tobytes())

    for var in [eqn.outvars[0] for eqn in graph.ordered() if len(eqn.outvars) == 1]:
        eqn = graph.producer(var)
        if eqn is None or not (
            _is_merged(eqn) or eqn.primitive.name in _MOVES or is_translatable(eqn)
        ):
            continue
        sources = eqn.invars[eqn.primitive.name == WIDENED :]  # its parts say what it is
        key = (eqn.primitive, eqn.ctx, var.aval, *map(identity, sources), *eqn.params.items())
        first = same_as[var] = firsts.setdefault(key, var)
        if first is not var and _is_merged(eqn) and graph.producer(first):
            graph.redirect(var, first, lambda _: True)
            graph.prune([var])
