"""Where `implementation=None` leaves XLA. Each case stands for a measured win, tie or loss."""

import dataclasses

import pytest
from support import dense_problem

from jax_gemm import planner
from jax_gemm.device import CPU, TARGETS


def default(problem, device=TARGETS["sm_90"]):
    return planner.choose(problem, device, planner.Request(None)).name


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (("complex64", 2, 2, 2, 2**22), "tiny"),
        (("complex64", 3, 3, 3, 2048), "tiny"),
        (("float64", 3, 3, 3, 2**21), "tiny"),
        (("bfloat16", 8, 8, 8, 2**20), "tiny"),
        (("float32", 3, 3, 3, 2**22), "tiny"),
        (("float32", 2**24, 3, 3), "tiny"),
        (("float32", 3, 3, 3, 2048), "xla"),
        (("float32", 32, 32, 32, 2**15), "xla"),
        (("float32", 8, 1, 8, 2**20), "xla"),
        (("float64", 2**20, 16, 16), "xla"),
        (("float32", 4096, 4096, 8), "xla"),
        (("bfloat16", 4097, 4097, 4097), "hopper"),
        (("float16", 8192, 50257, 768), "hopper"),
        (("bfloat16", 8192, 50257, 768, 1, "b"), "hopper"),
        (("bfloat16", 4096, 4096, 4096), "xla"),
        (("bfloat16", 4097, 4096, 4096), "xla"),
        (("bfloat16", 2048, 2044, 2048), "xla"),
        (("bfloat16", 16, 50257, 768), "xla"),
        (("bfloat16", 256, 256, 50257), "xla"),
    ],
    ids=str,
)
def test_on_hopper(shape, expected):
    assert default(dense_problem(*shape)) == expected


def test_float32_without_tf32_is_slow_in_xla_at_any_tiny_size():
    problem = dense_problem("float32", 32, 32, 32, 2**15)
    assert default(dataclasses.replace(problem, highest=True)) == "tiny"


def test_an_unmeasured_gpu_keeps_only_the_wins_that_need_no_tuning():
    assert default(dense_problem("complex64", 3, 3, 3, 2**20), TARGETS["sm_86"]) == "tiny"
    assert default(dense_problem("float32", 3, 3, 3, 2**20), TARGETS["sm_86"]) == "xla"


def test_the_cpu_stays_with_xla():
    assert default(dense_problem("complex64", 3, 3, 3, 2**20), CPU) == "xla"
