"""Reroutes JAX's own ragged products."""

import dataclasses
from typing import Any

import jax
from jax.extend import core

from jax_gemm import _compat
from jax_gemm.ops.ragged_dot import RaggedOptions, traced_ragged_dot
from jax_gemm.ops.shortcut import Shortcut
from jax_gemm.planner import Request
from jax_gemm.rewriting.graph import Eqn, Graph
from jax_gemm.rewriting.patterns import aval_of


@dataclasses.dataclass(frozen=True, eq=False)
class _AsRagged(Shortcut):
    eqn: Eqn
    request: Request
    stays_with_xla: bool
    is_optional = False

    @property
    def has_rules(self) -> bool:
        return not self.stays_with_xla

    def __call__(self, *inputs: Any) -> list[jax.Array]:
        lhs, rhs, sizes = inputs
        params, dtype = self.eqn.params, aval_of(self.eqn.outvars[0]).dtype
        numbers, precision = params["ragged_dot_dimension_numbers"], params["precision"]
        options = RaggedOptions(numbers, precision, dtype, params["out_sharding"], self.request)
        return [traced_ragged_dot(options, lhs, rhs, sizes, None)]


def reroute_ragged(graph: Graph, request: Request, stays_with_xla: bool = False) -> None:
    for eqn in filter(_compat.is_ragged_dot, graph.ordered()):
        if request.allows_xla and _compat.has_split(map(aval_of, (*eqn.invars, *eqn.outvars))):
            continue
        inputs: list[Any] = [core.Var(aval_of(atom)) for atom in eqn.invars]
        plain = graph.piece(inputs, [eqn.replace(invars=inputs)], eqn.outvars)
        shortcut = graph.shortcut(eqn, plain, _AsRagged(eqn, request, stays_with_xla), eqn.outvars)
        graph.substitute(eqn, shortcut.replace(invars=eqn.invars))
