"""The product primitive: `lax.dot_general_p`, then a transposition of its result.

It has JAX's parameters and two more: `result_axes`, the transposition, which a kernel does for free
as it stores, and `request`, the implementation. Its rules trace JAX's own and swap the primitive,
so shapes, types, shardings and errors are JAX's.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import ad

from jax_gemm import _compat
from jax_gemm.lowering.mesh.route import can_shard, on_shards_or_else
from jax_gemm.lowering.mesh.shardwise import Shardwise, dot_labels
from jax_gemm.lowering.native import describe
from jax_gemm.lowering.product import decide_product
from jax_gemm.lowering.routes import Route
from jax_gemm.lowering.site import Site
from jax_gemm.ops import invariant
from jax_gemm.ops.bilinear import require_xla
from jax_gemm.ops.rules import define_rules, product_checks
from jax_gemm.routing.request import Request, refuse

product_p = core.Primitive("jax_gemm_dot_general")


def reroute(function: Callable[..., jax.Array], *arguments: Any, request: Request) -> jax.Array:
    """`function(*arguments)`, with our primitive in place of each `dot_general`."""
    return _compat.run_edited(function, arguments, functools.partial(swap_products, request))


def _can_swap(eqn: core.JaxprEqn, request: Request) -> bool:
    feature = _compat.foreign_feature(eqn.params)
    if feature and not request.allows_xla:
        raise refuse(
            request,
            describe(*(var.aval for var in (*eqn.invars, *eqn.outvars))),
            f"only XLA implements {feature}",
            [],
        )
    return feature is None


def swap_products(
    request: Request, jaxpr: core.Jaxpr, reorders: bool = False
) -> list[core.JaxprEqn]:
    """Each product takes over the transposition next to it, or with `reorders` a later one too."""
    inputs = [*jaxpr.outvars, *(var for eqn in jaxpr.eqns for var in eqn.invars)]
    uses = collections.Counter(var for var in inputs if isinstance(var, core.Var))
    eqns: list[core.JaxprEqn] = []
    places: dict[Any, int] = {}  # of the product that makes each value

    def is_only_use(atom: Any) -> bool:
        is_product = isinstance(atom, core.Var) and atom in places
        return is_product and uses[atom] == 1 and (reorders or places[atom] == len(eqns) - 1)

    for eqn in jaxpr.eqns:
        if eqn.primitive is lax.dot_general_p and _can_swap(eqn, request):
            result: Any = eqn.outvars[0].aval
            axes = tuple(range(result.ndim))
            params = {**eqn.params, "result_axes": axes, "request": request}
            eqns.append(eqn.replace(primitive=product_p, params=params))
        elif eqn.primitive is lax.transpose_p and is_only_use(source := eqn.invars[0]):
            place = places[eqn.outvars[0]] = places[source]
            params = eqns[place].params
            axes = tuple(params["result_axes"][axis] for axis in eqn.params["permutation"])
            eqns[place] = eqns[place].replace(
                outvars=eqn.outvars, params={**params, "result_axes": axes}
            )
            continue
        else:
            eqns.append(eqn)
        if eqns[-1].primitive is product_p:
            places[eqn.outvars[0]] = len(eqns) - 1
    return eqns


def _abstract_eval(
    lhs: Any, rhs: Any, *, result_axes: tuple[int, ...], request: Request, **dot: Any
) -> Any:
    aval = _compat.abstract_eval(lax.dot_general_p, lhs, rhs, **dot)
    if result_axes == tuple(range(aval.ndim)):
        return aval
    return _compat.abstract_eval(lax.transpose_p, aval, permutation=result_axes)


def _meaning(lhs: Any, rhs: Any, *, result_axes: tuple[int, ...], **dot: Any) -> jax.Array:
    return lax.transpose(lax.dot_general_p.bind(lhs, rhs, **dot), result_axes)


def _on_xla(lhs: Any, rhs: Any, *, request: Request, **params: Any) -> jax.Array:
    require_xla("dot_general", request)
    return _meaning(lhs, rhs, **params)


def shard_product(dtype: Any, lhs: Any, rhs: Any, **params: Any) -> jax.Array:
    """The product, of arrays that lie on one device."""
    own = {"preferred_element_type": dtype, "out_sharding": None}
    return product_p.bind(lhs, rhs, **{**params, **own})


def _decide(site: Site, *operands: Any, request: Request, **params: Any) -> Route:
    avals, numbers = (*site.avals_in, *site.avals_out), params["dimension_numbers"]

    def multiply(lhs: Any, rhs: Any, numbers: Any = numbers, dtype: Any = avals[2].dtype) -> Any:
        own = {**params, "dimension_numbers": numbers}
        return shard_product(dtype, lhs, rhs, request=request, **own)

    meaning = functools.partial(_meaning, **params)
    if can_shard(site, request):
        *labels, results = dot_labels(avals[0].ndim, avals[1].ndim, params)
        ways = (lambda shard, lhs, rhs: [shard.total(multiply(lhs, rhs))],)
        shardwise = Shardwise(tuple(labels), results, ways, request, params, may_be_narrow=(0, 1))
        return on_shards_or_else(site, operands, shardwise, meaning)
    is_sized = all(isinstance(size, int) and size for aval in avals for size in aval.shape)
    if is_sized and request.batch_invariant and invariant.needs_reducing(avals, numbers):
        reduced = functools.partial(invariant.reduced, multiply, avals[2].dtype, numbers)
        return Route.of(reduced, site, operands)
    return decide_product(site, operands, request, meaning, params)


def _batch(
    axis_data: Any,
    operands: Sequence[Any],
    axes: Sequence[int | None],
    *,
    result_axes: tuple[int, ...],
    request: Request,
    **dot: Any,
) -> tuple[jax.Array, int | None]:
    place = 0

    def batched(lhs: Any, rhs: Any) -> jax.Array:
        nonlocal place
        result, natural = _compat.batch_dot_general(axis_data, (lhs, rhs), axes, **dot)
        assert natural is not None
        # vmap copies the result unless its axis is where `out_axes` wants it, which a rule is not
        # told. An axis that comes in first nearly always goes out first.
        place = 0 if 0 in axes else natural
        order = [axis + (axis >= natural) for axis in result_axes]
        order.insert(place, natural)
        return lax.transpose(result, order)

    return reroute(batched, *operands, request=request), place


def _derivative(lhs: Any, rhs: Any, *, request: Request, **params: Any) -> jax.Array:
    return product_p.bind(lhs, rhs, request=request.for_derivative(), **params)


def _transpose(
    cotangent: Any,
    lhs: Any,
    rhs: Any,
    *,
    result_axes: tuple[int, ...],
    request: Request,
    **dot: Any,
) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    linear_in_lhs = ad.is_undefined_primal(lhs)

    def pull_back(cotangent: jax.Array, known: jax.Array) -> jax.Array:
        natural = lax.transpose(cotangent, [result_axes.index(i) for i in range(len(result_axes))])
        operands = (lhs, known) if linear_in_lhs else (known, rhs)
        return _compat.transpose_dot_general(natural, *operands, **dot)[0 if linear_in_lhs else 1]

    known = rhs if linear_in_lhs else lhs
    result = reroute(pull_back, cotangent, known, request=request.for_derivative())
    return [result, None] if linear_in_lhs else [None, result]


define_rules(
    product_p,
    abstract_eval=_abstract_eval,
    batch=_batch,
    transpose=_transpose,
    decide=_decide,
    on_xla=_on_xla,
    checks=product_checks(product_p),
)
ad.defjvp(
    product_p,
    lambda tangent, _, rhs, **params: _derivative(tangent, rhs, **params),
    lambda tangent, lhs, _, **params: _derivative(lhs, tangent, **params),
)
