"""The kernels for quantised operands compile without spills, in their largest tiles."""

import dataclasses

import pytest
from families.test_kernels_compile import compile_cleanly, ragged_problem
from families.test_kernels_compile_mma import OTHERS, compile_the_largest, cube

from jax_gemm.families import hopper
from jax_gemm.model.device import TARGETS
from jax_gemm.model.narrow import Narrow

HOPPER = TARGETS["sm_90"]
FP8 = Narrow("float8_e4m3fn", 1, "float32", 128)


def with_codes(problem, b, a=None):
    return dataclasses.replace(
        problem, a=problem.a._replace(narrow=a), b=problem.b._replace(narrow=b)
    )


WEIGHTS = [
    with_codes(cube("bfloat16"), Narrow("int4", 1, "bfloat16", 128)),
    with_codes(cube("float16", transposed="b"), Narrow("uint4", 2, "float16", 32)),
    with_codes(cube("bfloat16"), Narrow("float4_e2m1fn", 1, "bfloat16", 16)),
    with_codes(cube("bfloat16", transposed="b"), Narrow("int8", 1, "bfloat16", 64)),
    with_codes(cube("bfloat16"), Narrow("uint8", 2, "float32", 64)),
    with_codes(cube("float16", transposed="b"), FP8._replace(groups_k=False)),
    with_codes(
        ragged_problem("bfloat16", 8192, 1536, 2048, 64, False), Narrow("int4", 1, "bfloat16", 128)
    ),
    with_codes(cube("bfloat16"), Narrow("float8_e5m2")),
    with_codes(cube("float32"), Narrow("int4", 2, "float32", 32)),
]
PAIRS = [
    with_codes(cube("bfloat16", transposed="b"), FP8._replace(repeats=128), FP8),
    with_codes(cube("bfloat16", 4224, "b"), *[FP8._replace(dtype="int8")] * 2),
    with_codes(ragged_problem("bfloat16", 32768, 7168, 2048, 8, False, "b"), FP8, FP8),
]


@pytest.mark.parametrize("turn", range(len(WEIGHTS)))
def test_on_the_mma_loop(turn):
    compile_the_largest(WEIGHTS[turn], TARGETS[OTHERS[turn % len(OTHERS)]])


@pytest.mark.parametrize("problem", [*WEIGHTS, *PAIRS], ids=str)
def test_on_the_hopper_loop(problem):
    legal = hopper.configurations(problem, HOPPER)
    largest = max(legal, key=lambda x: x.m * x.n * (1 + x.ping_pong))
    compile_cleanly(hopper.plan(problem, HOPPER, largest), HOPPER)
