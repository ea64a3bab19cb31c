"""What the lowerings of all kinds of product share: the choice, and the call that it leads to."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_gemm.families import FAMILIES
from jax_gemm.lowering.arithmetic import Arithmetic, choose_arithmetic, convert, is_highest
from jax_gemm.lowering.devices import native_device
from jax_gemm.lowering.gathered import Marked, Rows, with_rows_unpacked
from jax_gemm.lowering.narrow import Coded, Stored, stored_as
from jax_gemm.lowering.routes import Decision, Route, is_dry_run
from jax_gemm.lowering.site import Site
from jax_gemm.lowering.transcript import is_transcribing
from jax_gemm.lowering.views import View
from jax_gemm.model.device import Device
from jax_gemm.model.elements import REAL_PARTS, is_exact
from jax_gemm.model.plan import Plan
from jax_gemm.model.problem import BUFFERS, Problem
from jax_gemm.model.region import Region
from jax_gemm.model.signature import Signature
from jax_gemm.routing.choice import BY_NAME, Choice, choose
from jax_gemm.routing.request import Request, refuse
from jax_gemm.runtime import extension
from jax_gemm.runtime.custom_call import run_plan

extension.register_targets({name: family.handler for name, family in FAMILIES.items()})


class Native(NamedTuple):
    """A product in the terms that the families need."""

    problem: Problem
    views: Sequence[View]  # of a and b
    arrays: Callable[..., Signature[jax.Array]] = Signature  # names the primitive's operands
    finish: Callable[[Plan, jax.Array], jax.Array] = lambda _, result: result
    # For an indexed product, computes it with the function that it is given for the ragged one.
    in_sorted_order: Callable[..., jax.Array] | None = None
    marked: Marked | None = None  # for a ragged one, an operand whose rows a kernel may gather


def decide(
    site: Site,
    operands: Sequence[Any],
    request: Request,
    meaning: Callable[..., jax.Array],
    precision: Any,
    as_native: Callable[[Arithmetic], Native],
) -> Route:
    """Routes a product. `meaning` computes the primitive in JAX's operations, for XLA to run."""
    avals = (*site.avals_in[:2], *site.avals_out)
    product, out = describe(*avals), avals[2]

    def left_to_xla(reason: str) -> Route:
        choice = Choice("xla", BY_NAME if request.name == "xla" else reason)
        return Route.of(meaning, site, operands, Decision(product, choice))

    if request.name == "xla" and not is_transcribing():  # a report needs the problem, to cost it
        return left_to_xla(BY_NAME)
    if any(size == 0 for aval in site.avals_in for size in aval.shape):
        return left_to_xla("the product is empty")
    if not jnp.issubdtype(out.dtype, jnp.inexact):  # exact sums have the same bits in any order
        request = request._replace(batch_invariant=False)
    arithmetic, device = native_terms(site, avals, precision, request)
    if isinstance(device, str):
        if not request.allows_xla:
            raise refuse(request, product, device, [])
        return left_to_xla(device)

    native = as_native(arithmetic)
    stored = stored_operands(native, arithmetic)
    choice = choose(region_of(native, stored, site, avals, precision, request), device, request)
    if (plan := choice.plan) is None or is_dry_run():
        return Route.of(meaning, site, operands, Decision(product, choice))

    def multiply(arrays: Signature[jax.Array], shape: Sequence[int]) -> jax.Array:
        result = jax.ShapeDtypeStruct(shape, jnp.dtype(arithmetic.result))
        (computed,) = call(choice, arithmetic, arrays, [result])
        return convert(native.finish(plan, computed), out.dtype)

    def run(*arrays: jax.Array) -> jax.Array:
        if native.in_sorted_order and choice.sorts_pairs:
            return native.in_sorted_order(multiply, *arrays)
        return multiply(native.arrays(*arrays), out.shape)

    route = Route.of(run, site, operands, Decision(product, choice))
    return on_chosen_parts(route.on_sources(dict(enumerate(native.views))), choice, native, stored)


def stored_operands(native: Native, arithmetic: Arithmetic) -> dict[int, Stored]:
    """By position, the operands that are widened from codes."""
    rounded_to = arithmetic.rounded_to
    if rounded_to is not None and rounded_to.name != arithmetic.operands:
        return {}
    found = (stored_as(x, native.problem, y) for x, y in zip(native.views, BUFFERS, strict=False))
    return {place: stored for place, stored in enumerate(found) if stored}


def on_chosen_parts(
    route: Route, choice: Choice, native: Native, stored: Mapping[int, Stored]
) -> Route:
    """The route, reading the codes or the rows' source where the choice does. A gate is a b."""
    for place, each in stored.items():
        if choice.problem and choice.problem.narrow("b" if place else "a"):
            route = route.on_parts(place, each, each.coded)
    if native.marked and choice.problem and choice.problem.gather:
        route = route.on_parts(BUFFERS.index(native.marked.gather.buffer), native.marked, Rows)
    return route


def call(
    choice: Choice,
    arithmetic: Arithmetic,
    arrays: Signature[jax.Array],
    results: Sequence[jax.ShapeDtypeStruct],
) -> Sequence[jax.Array]:
    name, plan, problem = choice.name, choice.plan, choice.problem
    assert plan is not None and problem is not None
    if problem.gather:
        arrays = with_rows_unpacked(arrays, problem, FAMILIES[name].handler == "host")
    taken: dict[str, Any] = {}
    for field, side in (("a", problem.a), ("b", problem.b), ("gate", problem.b)):
        if isinstance(array := getattr(arrays, field), Coded):
            taken |= {field: array.codes, f"{field}_factors": array.factors}
        elif array is not None:
            taken[field] = arithmetic.to_operand(array, side.dtype != problem.dtype)
    operands, steps = arrays._replace(**taken).operands(), problem.last_steps
    if steps is None or steps.addend is None:
        return run_plan(name, plan, operands, results)
    addend = problem.signature.broadcasts[steps.addend]
    if steps.in_place:
        operands[addend] = operands[addend].reshape(results[0].shape)
    return run_plan(name, plan, operands, results, addend, steps.in_place)


def native_terms(
    site: Site, avals: Sequence[Any], precision: Any, request: Request
) -> tuple[Any, Device | str]:
    """The Arithmetic and the device, or in the device's place why only XLA can run this product."""
    device = native_device(site, by_default=request.allows_xla)
    arithmetic = choose_arithmetic(avals[0].dtype, avals[1].dtype, avals[2].dtype, precision)
    is_arithmetic_the_cause = isinstance(arithmetic, str) and not isinstance(device, str)
    return arithmetic, str(arithmetic) if is_arithmetic_the_cause else device


def region_of(
    native: Native,
    stored: Mapping[int, Stored],
    site: Site,
    avals: Sequence[Any],
    precision: Any,
    request: Request,
) -> Region:
    problem, views = native.problem, native.views
    dtype, is_complex = problem.dtype, problem.dtype in REAL_PARTS
    are_real = [view.source_dtype(x).kind != "c" for view, x in zip(views, avals, strict=False)]
    origins = site.neighbours.origins[0], site.neighbours.origins[1]
    a, b = (
        side._replace(
            dtype=REAL_PARTS[dtype] if is_complex and is_real and not all(are_real) else dtype,
            conjugated=view.conjugated and is_complex,
            ranges_widely=origin.ranges_widely,
        )
        for side, view, is_real, origin in zip(
            (problem.a, problem.b), views, are_real, origins, strict=True
        )
    )
    problem = dataclasses.replace(
        problem,
        a=a,
        b=b,
        highest=is_highest(precision),
        converted=[aval.dtype.name for aval in avals] != [dtype, dtype, problem.out_dtype],
        batch_invariant=request.batch_invariant and not is_exact(dtype),
    )
    is_as_written = request.recognised and not request.derived
    narrow_a, narrow_b = (stored[x].narrow if x in stored else None for x in (0, 1))
    fate, narrows = max(site.neighbours.fates), (narrow_a, narrow_b)
    gather = native.marked.gather if native.marked and not problem.batch_invariant else None
    return Region(problem, origins, fate, is_as_written, narrows, gather=gather)


def describe(*avals: Any) -> str:
    """A product's description for messages, from the types of its two operands and its result."""
    return "{} by {} -> {}".format(*map(type_name, avals))


def type_name(aval: Any) -> str:
    return f"{aval.dtype.name}[{','.join(map(str, aval.shape))}]"
