"""What the passes that recognise a kind of product share."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jax.extend import core

from jax_gemm import _compat
from jax_gemm.ops.axes import Roles
from jax_gemm.ops.product_primitive import product_p
from jax_gemm.ops.shortcut import Shortcut, Withdrawn
from jax_gemm.rewriting.graph import Eqn, Graph
from jax_gemm.routing.request import Request

_VIEWS = (lax.transpose_p, lax.conj_p, lax.convert_element_type_p)
_LONGEST_UNSHARDED = 8  # such as the experts that one token chooses


def roles_of(eqn: Eqn, side: int) -> Roles:
    return Roles.of(eqn.params["dimension_numbers"], side, aval_of(eqn.invars[side]).ndim)


class ResultAxis(NamedTuple):
    """The axis of each operand that an axis of a product comes from, or None."""

    lhs: int | None
    rhs: int | None


def result_axes(product: Eqn) -> list[ResultAxis]:
    left, right = roles_of(product, 0), roles_of(product, 1)
    natural = [
        *map(ResultAxis, left.batch, right.batch),
        *(ResultAxis(x, None) for x in left.kept),
        *(ResultAxis(None, x) for x in right.kept),
    ]
    return [natural[x] for x in product.params["result_axes"]]


def aval_of(atom: Any) -> Any:
    return atom.aval


def candidates(graph: Graph) -> list[Eqn]:
    def is_plain(eqn: Eqn) -> bool:
        lhs, rhs, out = avals = [aval_of(x) for x in (*eqn.invars, *eqn.outvars)]
        is_free = eqn.params["request"].regroups
        return is_free and lhs.dtype == rhs.dtype and not out.weak_type and _compat.is_plain(avals)

    return [eqn for eqn in graph.ordered() if eqn.primitive is product_p and is_plain(eqn)]


@dataclasses.dataclass(frozen=True, eq=False)
class Recognised(Shortcut):
    """A shortcut that replaces a plain product with a special one, such as a Gram product."""

    eqn: Eqn

    @property
    def has_rules(self) -> bool:
        """False if a family is named, since it may take only the plain product.

        Once a transformation has been applied to the shortcut, the plain piece is gone.
        """
        return self.request.name in (None, "native")

    @property
    def request(self) -> Request:
        return self.eqn.params["request"]._replace(derived=False, recognised=True)

    @property
    def options(self) -> tuple[Any, Any]:
        """The precision and the result's type."""
        return self.eqn.params["precision"], aval_of(self.eqn.outvars[0]).dtype

    def inside(self, outer: Request) -> Shortcut:
        request = self.eqn.params["request"].filled_by(outer)
        eqn = self.eqn.replace(params={**self.eqn.params, "request": request})
        return dataclasses.replace(self, eqn=eqn) if request.regroups else Withdrawn()


def merges_in_place(sizes: Sequence[int]) -> bool:
    """Whether these axes can likely become one on a mesh. Only the first may then be sharded."""
    return all(size <= _LONGEST_UNSHARDED for size in [x for x in sizes if x > 1][1:])


def add_shortcut(
    graph: Graph, eqn: Eqn, leading: Sequence[Eqn], fast: Shortcut, inputs: Any
) -> None:
    graph.substitute(
        eqn,
        graph.shortcut(eqn, graph.piece(inputs, [*leading, eqn], eqn.outvars), fast, eqn.outvars),
    )
    graph.prune(eqn.invars)


def is_retyping(eqn: Eqn) -> bool:
    """Whether it moves a value between Explicit and Auto axes, as JAX does around a gather."""
    if eqn.primitive.name != "reshard":
        return False
    before, after = (aval_of(x).sharding.mesh for x in (eqn.invars[0], eqn.outvars[0]))
    return not before.empty and before.axis_types != after.axis_types


def is_zeros(eqn: Eqn | None) -> bool:
    is_broadcast = eqn is not None and eqn.primitive is lax.broadcast_in_dim_p
    value: Any = eqn.invars[0] if eqn and is_broadcast else None
    return isinstance(value, core.Literal) and not any(np.asarray(value.val).tobytes())


class Origin(NamedTuple):
    source: Any
    axes: tuple[int, ...]  # the source's axis for each axis of the operand
    conjugated: bool
    dtypes: tuple[Any, ...]  # the types that it was converted to, in order
    eqns: tuple[Eqn, ...]


def origin_of(graph: Graph, atom: Any) -> Origin:
    """What an operand is a transposition, conjugate or conversion of."""
    eqns = []
    while (eqn := graph.producer(atom)) is not None and (
        eqn.primitive in _VIEWS or is_retyping(eqn)
    ):
        eqns.append(eqn)
        atom = eqn.invars[0]
    eqns.reverse()
    axes, conjugated, dtypes = tuple(range(aval_of(atom).ndim)), False, []
    for eqn in eqns:
        before, after = (aval_of(x).dtype for x in (eqn.invars[0], eqn.outvars[0]))
        if eqn.primitive is lax.transpose_p:
            axes = tuple(axes[x] for x in eqn.params["permutation"])
        elif eqn.primitive is lax.conj_p and before == after:
            conjugated = not conjugated
        elif not is_retyping(eqn):
            dtypes.append(after)
    return Origin(atom, axes, conjugated, tuple(dtypes), tuple(eqns))
