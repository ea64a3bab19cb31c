"""Reroutes JAX's own ragged products."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jax_gemm import _compat
from jax_gemm.ops.bilinear import require_xla
from jax_gemm.ops.ragged_dot import RaggedOptions, ragged_dot_of
from jax_gemm.ops.shortcut import Shortcut, Withdrawn
from jax_gemm.rewriting.graph import Eqn, Graph
from jax_gemm.rewriting.patterns import aval_of
from jax_gemm.routing.request import Request


@dataclasses.dataclass(frozen=True, eq=False)
class _AsRagged(Shortcut):
    eqn: Eqn
    request: Request
    stays_with_xla: bool
    is_optional = False
    takes_split_types = True

    @property
    def has_rules(self) -> bool:
        return not self.stays_with_xla

    def __call__(self, *inputs: Any) -> list[jax.Array]:
        lhs, rhs, sizes = inputs
        params, dtype = self.eqn.params, aval_of(self.eqn.outvars[0]).dtype
        numbers, precision = params["ragged_dot_dimension_numbers"], params["precision"]
        request = self.request._replace(recognised=True)
        options = RaggedOptions(numbers, precision, dtype, params["out_sharding"], request)
        return [ragged_dot_of(options, lhs, rhs, sizes, None)]

    def on_a_mesh(self) -> Shortcut:
        """We sort the rows of a whole batch together, which would move them between devices."""
        is_batched = aval_of(self.eqn.invars[0]).ndim > 2
        return Withdrawn() if is_batched and self.request.allows_xla else self

    def on_xla(self, plain: Callable[..., Any], *inputs: Any) -> Any:
        require_xla("ragged_dot", self.request)
        return plain(*inputs)

    def inside(self, outer: Request) -> Shortcut:
        request = self.request.filled_by(outer)
        stays = request.name == "xla" or (self.stays_with_xla and request.allows_xla)
        return dataclasses.replace(self, request=request, stays_with_xla=stays)


def narrow_cotangents(graph: Graph, is_backward: bool) -> None:
    """Rounds a float32 cotangent on the way to a bfloat16 gradient, as our `ragged_dot` does."""
    for var in [eqn.outvars[0] for eqn in graph.ordered() if _compat.is_ragged_dot(eqn)]:
        eqn = graph.producer(var)
        assert eqn is not None
        dtypes = [aval_of(x).dtype.name for x in eqn.invars[:2]]
        is_mixed = sorted(dtypes) == ["bfloat16", "float32"] and eqn.params["precision"] is None
        is_gradient = is_backward or _compat.is_transposed(eqn)
        if not (is_mixed and is_gradient and _is_narrowed(graph, var)):
            continue
        if not _compat.is_plain([aval_of(x) for x in (*eqn.invars, var)]):
            continue
        side = dtypes.index("float32")
        cast = _compat.conversion(eqn, eqn.invars[side], jnp.bfloat16)
        graph.add(cast, graph.place[eqn] - 0.5)
        invars = [*eqn.invars[:side], *cast.outvars, *eqn.invars[side + 1 :]]
        graph.substitute(eqn, eqn.replace(invars=invars))


def _is_narrowed(graph: Graph, var: Any) -> bool:
    """Whether it is used only as bfloat16, perhaps transposed."""
    while user := graph.only_user(var):
        if user.primitive is not lax.transpose_p:
            is_cast = user.primitive is lax.convert_element_type_p
            return is_cast and user.params["new_dtype"] == jnp.bfloat16
        (var,) = user.outvars
    return False


def reroute_ragged(graph: Graph, request: Request, stays_with_xla: bool = False) -> None:
    for eqn in filter(_compat.is_ragged_dot, graph.ordered()):
        avals = [aval_of(x) for x in (*eqn.invars, *eqn.outvars)]
        if request.allows_xla and _compat.has_split(avals) and not _compat.is_plain(avals):
            continue
        inputs: list[Any] = [core.Var(aval_of(atom)) for atom in eqn.invars]
        plain = graph.piece(inputs, [eqn.replace(invars=inputs)], eqn.outvars)
        shortcut = graph.shortcut(eqn, plain, _AsRagged(eqn, request, stays_with_xla), eqn.outvars)
        graph.substitute(eqn, shortcut.replace(invars=eqn.invars))
