"""The kernels that reduce rows compile without spills, for the programs of the benchmark."""

import jax
import pytest
from accelerate_support import native
from families.test_kernels_compile import compile_cleanly
from reduced_support import causal_logsumexp, cross_entropy, kernel_sums, nearest
from support import lowered_text, spec

from jax_gemm.lowering.routes import dry_run
from jax_gemm.model.device import TARGETS


def kernel_by_vector(x, y):
    return kernel_sums(x, y, columns=1)


@pytest.mark.parametrize(
    ("name", "implementation", "dtype", "program"),
    [
        ("sm_90", "hopper", "float32", nearest),
        ("sm_90", "hopper", "bfloat16", cross_entropy),
        ("sm_90", "split", "float32", kernel_by_vector),
        ("sm_90", "simt", "float64", causal_logsumexp),
        ("sm_80", "split", "float32", nearest),
        ("sm_86", "mma", "bfloat16", cross_entropy),
        ("sm_120", "mma", "float32", kernel_by_vector),
    ],
)
def test_the_likely_fastest(target, name, implementation, dtype, program):
    target(name)
    precision = "highest" if implementation == "split" else "default"
    with dry_run() as decisions, jax.default_matmul_precision(precision):
        lowered_text(native(program, implementation), spec(dtype, 9000, 64), spec(dtype, 5001, 64))
    (decision,) = decisions
    assert decision.choice.problem.reduces
    compile_cleanly(decision.choice.plan, TARGETS[name])
