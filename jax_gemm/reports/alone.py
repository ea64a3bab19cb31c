"""Cuts one product out of its program, as a function of made-up arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jax_gemm import _compat
from jax_gemm.lowering.loop_fusion import WIDENED
from jax_gemm.lowering.neighbours import PARAMETER
from jax_gemm.model.narrow import CODES
from jax_gemm.model.problem import Problem, total_size
from jax_gemm.model.sorted_pairs import indexed_buffers
from jax_gemm.reports.callers import Place

# A kernel reads an operand through these, so they set its layout and are kept with the product.
_VIEWS = {"transpose", "reshape", "squeeze", "broadcast_in_dim", "conj", WIDENED}


def is_on_a_mesh(place: Place) -> bool:
    atoms: list[Any] = [*place.eqn.invars, *place.eqn.outvars]
    return any(atom.aval.sharding.mesh.size > 1 for atom in atoms)


def cut_out(place: Place, problem: Problem | None) -> tuple[Callable[..., Any], list[jax.Array]]:
    """The equation with any fused steps, and arguments for it."""
    params = {name: x for name, x in place.eqn.params.items() if name != PARAMETER}
    eqns = [place.eqn.replace(params=params)]
    inputs: dict[Any, None] = dict.fromkeys(_variables(place.eqn))
    for eqn in reversed(place.jaxpr.eqns):
        if _is_a_view(eqn) and eqn.outvars[0] in inputs:
            del inputs[eqn.outvars[0]]
            inputs.update(dict.fromkeys(_variables(eqn)))
            eqns.insert(0, eqn)
    piece = _compat.new_jaxpr(place.jaxpr, inputs, eqns, place.eqn.outvars)
    arrays = [_made_up(var.aval, seed, problem) for seed, var in enumerate(inputs)]
    return lambda *given: jax.core.eval_jaxpr(piece, (), *given), arrays


def _variables(eqn: core.JaxprEqn) -> Sequence[Any]:
    return [atom for atom in eqn.invars if isinstance(atom, core.Var)]


def _is_a_view(eqn: Any) -> bool:
    if eqn.primitive.name == "convert_element_type":
        before, after = eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype
        return (before.kind, after.kind) == ("f", "c") or before.name in CODES
    return eqn.primitive.name in _VIEWS


def _made_up(aval: Any, seed: int, problem: Problem | None) -> jax.Array:
    """Random values, since a GPU multiplies zeros faster. Groups are even, and indices in range."""
    key, shape, dtype = jax.random.key(seed), aval.shape, aval.dtype
    if jnp.issubdtype(dtype, jnp.inexact):
        return jax.random.normal(key, shape, dtype if dtype.kind == "c" else "float32").astype(
            dtype
        )
    if problem and problem.grouping and shape in ((problem.groups,), (problem.groups + 1,)):
        each = (problem.k_size if problem.sums_groups else problem.m.size) // problem.groups
        are_sizes = shape == (problem.groups,)  # or else they are the groups' starts
        return (
            jnp.full(shape, each, dtype) if are_sizes else each * jnp.arange(shape[0], dtype=dtype)
        )
    limit = _shortest_stack(problem) if problem and problem.indexing else 2
    return jax.random.randint(key, shape, 0, limit).astype(dtype)


def _shortest_stack(problem: Problem) -> int:
    return min(
        total_size(axis for axis in problem.batch if axis.stride(buffer))
        for buffer in indexed_buffers(problem)
    )
