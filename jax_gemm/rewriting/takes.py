"""Opens the `jit` that `jnp.take` hides its gather in, or its gradient's scatter."""

from typing import Any

from jax import lax

from jax_gemm.ops.product_primitive import product_p
from jax_gemm.rewriting.calls import body_of
from jax_gemm.rewriting.graph import Eqn, Graph, can_be_inlined
from jax_gemm.rewriting.patterns import aval_of, origin_of


def body_of_take(eqn: Eqn) -> Any:
    """The body of a `jnp.take` or of its gradient, if that can be inlined, or else None."""
    if eqn.primitive.name != "jit" or eqn.params["name"] != "_take":
        return None
    body = body_of(eqn)
    return body if can_be_inlined(body) else None


def _moves_matrices(body: Any) -> bool:
    moves = (x for x in body.eqns if x.primitive in (lax.gather_p, lax.scatter_add_p))
    return any(aval_of(x.invars[0]).ndim == 3 for x in moves)


def open_takes(graph: Graph) -> None:
    """Inlines each `jnp.take` that makes a product's operand or uses its result."""
    for eqn in [x for x in graph.ordered() if x.primitive is product_p]:
        makers = [graph.producer(origin_of(graph, atom).source) for atom in eqn.invars]
        for call in dict.fromkeys([*makers, *graph.users(eqn.outvars[0])]):
            if call and (body := body_of_take(call)) is not None and _moves_matrices(body):
                graph.inline(call, body)
