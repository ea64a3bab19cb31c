"""Checks and times one program, with and without `accelerate`."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_gemm.bench import error_ratio
from jax_gemm.bench.harness import compiled_with_x64, drawn, pool
from jax_gemm.bench.libraries import LibraryProgram
from jax_gemm.bench.measure import Result
from jax_gemm.bench.programs import Program
from jax_gemm.reports.explain import explain
from jax_gemm.rewriting.accelerate import accelerate
from jax_gemm.runtime import timing


class PreparedProgram(NamedTuple):
    workload: Program
    ran: str
    functions: list[Any]  # ours first
    make_operands: Any
    error_ratio: Any  # of both results and the operands, or None


def _operands(program: Program, values: jax.Array) -> Any:
    streams = itertools.count()

    def random(*shape: int, scale: float = 1) -> jax.Array:
        stream = next(streams)
        return drawn(values, shape, stream, seed=1009 * stream) * scale

    return program.operands(random, *program.sizes)


def _operand_types(program: Program) -> Any:
    return jax.eval_shape(functools.partial(_operands, program), pool(program.dtype))


def _ours(program: Program) -> Any:
    function = program.by_our_api or program.function
    return accelerate(function, implementation=program.implementation)


def implementations_in(program: Program) -> str:
    with jax.enable_x64(True):
        report = explain(_ours(program))(*_operand_types(program))
    return ", ".join(dict.fromkeys(product.implementation for product in report.products))


def _compiled_error_ratio(program: Program) -> Any:
    if program.exact_rows is None:
        return None
    with jax.enable_x64(True):
        operands = _operand_types(program)
        result = jax.eval_shape(program.function, *operands)
    ratio = jax.jit(functools.partial(error_ratio.error_ratio, program.exact_rows))
    return compiled_with_x64(ratio, result, result, *operands, tuned=False)


def prepare_program(program: Program) -> PreparedProgram:
    with jax.enable_x64(True):
        functions = _ours(program), program.function
        lowered = [jax.jit(f).lower(*_operand_types(program)) for f in functions]
        make_operands = jax.jit(functools.partial(_operands, program))
        make_operands.lower(pool(program.dtype)).compile()
        with timing.TUNING:
            compiled = [each.compile() for each in lowered]
    ran, ratio = implementations_in(program), _compiled_error_ratio(program)
    return PreparedProgram(program, ran, compiled, make_operands, ratio)


@jax.jit
def _largest_difference(ours: Any, plain: Any) -> jax.Array:
    """NaN, which passes no tolerance, if a result is not finite or is all zeros."""

    def relative(own: jax.Array, theirs: jax.Array) -> jax.Array:
        wide = jnp.promote_types(own.dtype, "float32")
        own, theirs = own.astype(wide).ravel(), theirs.astype(wide).ravel()
        return jnp.linalg.norm(own - theirs) / jnp.linalg.norm(theirs)

    return jnp.stack(jax.tree.leaves(jax.tree.map(relative, ours, plain))).max()


def agrees(ours: Any, plain: Any, tolerance: float) -> bool:
    return bool(_largest_difference(ours, plain) <= tolerance)


def result_of(
    program: Program | LibraryProgram,
    ran: str,
    correct: bool,
    ours: timing.Timing,
    xla: timing.Timing,
    **further: Any,
) -> Result:
    return Result(
        workload=program.name,
        implementation=ran,
        default=ran if program.implementation is None else "xla",
        correct=correct,
        ours_us=ours.kernel * 1e6,
        ours_wall_us=ours.wall * 1e6,
        xla_us=xla.kernel * 1e6,
        xla_wall_us=xla.wall * 1e6,
        speedup=xla.kernel / ours.kernel,
        **further,
    )


def _rival_calls(
    program: Program, operands: Any, expected: Any
) -> tuple[dict[str, timing.Call], dict[str, str]]:
    """Those that give the expected results, and why each of the others is missing."""
    calls, missing = {}, {}
    for name, prepare in program.rivals:
        try:
            call, results = prepare(*operands)
            difference = float(_largest_difference(results, expected))
        except Exception as error:  # another library may raise anything
            missing[name] = " ".join(f"{type(error).__name__}: {error}".split())
            continue
        if difference <= program.tolerance:
            calls[name] = call
        else:
            missing[name] = f"its results differ from the plain program's by {difference:.2g}"
    return calls, missing


def measure_program(prepared: PreparedProgram, rounds: int) -> Result:
    program = prepared.workload
    with jax.enable_x64(True):
        operands = prepared.make_operands(pool(program.dtype))
        ours, plain = (functools.partial(function, *operands) for function in prepared.functions)
        found, expected = ours(), plain()
        correct, ratio = agrees(found, expected, program.tolerance), None
        if prepared.error_ratio:
            ratio = float(prepared.error_ratio(found, expected, *operands))
            correct &= ratio <= error_ratio.LIMIT
        rivals, missing = _rival_calls(program, operands, expected)
        del found, expected  # they may be large
        own, xla, *others = timing.time_alternately([ours, plain, *rivals.values()], rounds)
    own_bytes, xla_bytes = (f.memory_analysis().temp_size_in_bytes for f in prepared.functions)
    rate = program.operations(*program.sizes) / own.kernel / 1e12 if program.operations else None
    return result_of(
        program,
        prepared.ran,
        correct,
        own,
        xla,
        error_ratio=ratio,
        tera_operations=rate,
        rivals_us={name: x.kernel * 1e6 for name, x in zip(rivals, others, strict=True)},
        missing_rivals=missing,
        temporary_bytes=(own_bytes, xla_bytes),
    )
