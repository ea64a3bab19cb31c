"""What the passes that recognise a kind of product share."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import lax

from jax_gemm import _compat
from jax_gemm.ops.axes import Roles
from jax_gemm.ops.product_primitive import product_p
from jax_gemm.ops.shortcut import Shortcut
from jax_gemm.rewriting.graph import Eqn, Graph


def roles_of(eqn: Eqn, side: int) -> Roles:
    return Roles.of(eqn.params["dimension_numbers"], side, aval_of(eqn.invars[side]).ndim)


def aval_of(atom: Any) -> Any:
    return atom.aval


def candidates(graph: Graph) -> list[Eqn]:
    def is_plain(eqn: Eqn) -> bool:
        lhs, rhs, out = avals = [aval_of(x) for x in (*eqn.invars, *eqn.outvars)]
        request = eqn.params["request"]
        is_free = request.name != "xla" and not request.batch_invariant
        return is_free and lhs.dtype == rhs.dtype and not out.weak_type and _compat.is_local(avals)

    return [eqn for eqn in graph.ordered() if eqn.primitive is product_p and is_plain(eqn)]


def options_of(eqn: Eqn) -> dict[str, Any]:
    return {
        "precision": eqn.params["precision"],
        "preferred_element_type": aval_of(eqn.outvars[0]).dtype,
        "implementation": eqn.params["request"].name,
    }


@dataclasses.dataclass(frozen=True, eq=False)
class Recognised(Shortcut):
    """Another operation in a product's place."""

    eqn: Eqn

    @property
    def has_rules(self) -> bool:
        """A transformation leaves no way back, and a name may take the product but not this."""
        return self.eqn.params["request"].name in (None, "native")


def add_shortcut(
    graph: Graph, eqn: Eqn, leading: Sequence[Eqn], fast: Shortcut, inputs: Any
) -> None:
    graph.substitute(
        eqn,
        graph.shortcut(eqn, graph.piece(inputs, [*leading, eqn], eqn.outvars), fast, eqn.outvars),
    )
    graph.prune(eqn.invars)


class Origin(NamedTuple):
    source: Any
    axes: tuple[int, ...]  # of the source, for each of the operand's
    conjugated: bool
    dtypes: tuple[Any, ...]  # that it was converted to
    eqns: tuple[Eqn, ...]


def origin_of(graph: Graph, atom: Any) -> Origin:
    """What an operand is a transposition, conjugate or conversion of."""
    eqn = graph.producer(atom)
    if eqn is None or eqn.primitive not in (
        lax.transpose_p,
        lax.conj_p,
        lax.convert_element_type_p,
    ):
        return Origin(atom, tuple(range(aval_of(atom).ndim)), False, (), ())
    origin = origin_of(graph, eqn.invars[0])
    origin = origin._replace(eqns=(*origin.eqns, eqn))
    if eqn.primitive is lax.transpose_p:
        return origin._replace(axes=tuple(origin.axes[x] for x in eqn.params["permutation"]))
    if eqn.primitive is lax.conj_p and aval_of(atom).dtype == aval_of(eqn.invars[0]).dtype:
        return origin._replace(conjugated=not origin.conjugated)
    return origin._replace(dtypes=(*origin.dtypes, aval_of(atom).dtype))
