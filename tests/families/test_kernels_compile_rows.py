"""The kernels of expert layers compile without spills, in their largest tiles."""

import functools

import jax
import pytest
from expert_support import by_segment_sum, plain_layer
from families.test_kernels_compile import compile_cleanly
from families.test_kernels_compile_mma import OTHERS, compile_the_largest
from support import lowered_text, spec

from jax_gemm import accelerate, expert_mlp, quantize
from jax_gemm.families import hopper
from jax_gemm.lowering.routes import dry_run
from jax_gemm.model.device import TARGETS

HOPPER = TARGETS["sm_90"]


def training(x, w_in, w_out, weights, experts, **ways):
    def loss(*arrays):
        return (plain_layer(*arrays, experts=experts, **ways) ** 2).sum()

    return jax.grad(loss, range(4))(x, w_in, w_out, weights)


def serving(*arrays):
    return plain_layer(*arrays[:4], experts=arrays[4], pairing="interleaved")


def choices_in(function, implementation):
    shapes = (4096, 2048), (16, 2048, 1536), (16, 768, 2048), (4096, 4)
    operands = *(spec("bfloat16", *x) for x in shapes), spec("int32", 4096, 4)
    with dry_run() as decisions:
        lowered_text(function(implementation), *operands)
    return [x.choice for x in decisions if x.choice.problem]


def problems_in(function, implementation):
    choices = choices_in(lambda name: accelerate(function, implementation=name), implementation)
    found = [x.problem for x in choices if x.problem.gather or x.problem.permutes]
    assert any(x.pairing for x in found) and any(x.permutes for x in found)
    return found


def compile_the_largest_on_hopper(problem):
    legal = hopper.configurations(problem, HOPPER)
    largest = max(legal, key=lambda x: x.m * x.n * (1 + x.ping_pong))
    compile_cleanly(hopper.plan(problem, HOPPER, largest), HOPPER)


@pytest.mark.parametrize("function", (training, serving))
def test_on_the_hopper_loop(target, function):
    for problem in problems_in(function, "hopper"):
        compile_the_largest_on_hopper(problem)


@pytest.mark.parametrize("function", (training, serving))
def test_on_the_mma_loop(target, function):
    for turn, problem in enumerate(problems_in(function, "mma")):
        compile_the_largest(problem, TARGETS[OTHERS[turn % len(OTHERS)]])


@pytest.mark.parametrize("interleaved", (False, True))
@pytest.mark.parametrize("implementation", ("hopper", "mma"))
def test_gathered_rows_by_gate_and_up_in_codes(target, implementation, interleaved):
    def layer(name, x, w_in, w_out, weights, experts):
        stacks = (quantize(w, "int4", (1, 128, 1)) for w in (w_in, w_out))
        options = {"interleaved": interleaved, "implementation": name}
        return expert_mlp(x, *stacks, experts, weights, **options)

    problem = choices_in(lambda name: functools.partial(layer, name), implementation)[0].problem
    assert problem.gather and problem.pairing and problem.b.narrow
    if implementation == "mma":
        compile_the_largest(problem, TARGETS["sm_80"])
    else:
        compile_the_largest_on_hopper(problem)


def test_sums_of_rows(target):
    def layer(*arrays):
        return plain_layer(*arrays[:4], experts=arrays[4], combine=by_segment_sum)

    choice = choices_in(lambda name: accelerate(layer, implementation=name), "native")[-1]
    assert "a sum of rows" in choice.plan.summary
    compile_cleanly(choice.plan, HOPPER)
