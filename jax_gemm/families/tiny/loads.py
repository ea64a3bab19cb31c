"""The loads of `tiny` that a chain adds up over its buffers and its products."""

from collections.abc import Iterable

from jax_gemm.families.parts import estimates
from jax_gemm.families.tiny.runs import Run
from jax_gemm.model.elements import HALF_FLOATS
from jax_gemm.model.problem import Problem


def moving_loads(runs: Iterable[Run], batch: int) -> dict[str, float]:
    own = [run for run in runs if not run.shared]
    strided = [
        (run, batch * run.lines * run.length / run.global_vector) for run in own if not run.dense
    ]
    return {
        "moved bytes": batch * sum(run.matrix_bytes for run in own),
        "pieces": sum(count for _, count in strided),
        "scattered pieces": sum(count for run, count in strided if run.length == run.global_vector),
    }


def multiplying_loads(small: Problem, batch: int) -> dict[str, float]:
    m, n, k = small.m.size, small.n.size, small.k_size
    products = m * n * k * (0.1 if small.dtype in HALF_FLOATS else estimates.effort(small))
    return {
        "products": batch * products,
        "loaded elements": batch * (m + n) * k,
        "products of one block": products,
    }
