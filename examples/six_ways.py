"""One float16 product through six implementations and XLA, with the speed and error of each.

An implementation that cannot run here says why. On a CPU the product shrinks, and runs on `host`.
"""

import functools
import sys
import time
from collections.abc import Callable

import jax
import numpy as np

import jax_gemm

ON_GPU = jax.default_backend() == "gpu"
SIDE = 4096 if ON_GPU else 128
NAMES = (
    ("xla", "naive", "simt", "half", "cutlass", "cublas", "hopper") if ON_GPU else ("xla", "host")
)
CHECKED_ROWS = 64
REPEATS = 10


def seconds(run: Callable[[], jax.Array]) -> float:
    """For one call, with several queued so that Python's own time is hidden."""
    start = time.perf_counter()
    jax.block_until_ready([run() for _ in range(REPEATS)])
    return (time.perf_counter() - start) / REPEATS


def main() -> int:
    a, b = np.random.default_rng(0).standard_normal((2, SIDE, SIDE), "float32").astype("float16")
    exact = a[:CHECKED_ROWS].astype("float64") @ b.astype("float64")
    operands = jax.device_put((a, b))

    print(f"float16 {SIDE}x{SIDE}x{SIDE} on {jax.devices()[0].device_kind}")
    print(f"{'':8}{'ms':>9}{'TFLOP/s':>10}{'relative error':>16}")
    wrong = []
    for name in NAMES:
        run = functools.partial(jax_gemm.matmul, *operands, implementation=name)
        try:
            result = np.asarray(run())
        except ValueError as refusal:
            print(f"{name:8}{refusal}")
            continue
        error = np.linalg.norm(result[:CHECKED_ROWS] - exact) / np.linalg.norm(exact)
        best = min(seconds(run) for _ in range(3))
        print(f"{name:8}{best * 1e3:9.3f}{2 * SIDE**3 / best / 1e12:10.1f}{error:16.1e}")
        if not error < (0.02 if name == "half" else 0.001):  # half also sums in float16
            wrong.append(name)
    if wrong:
        print(f"Wrong: {', '.join(wrong)}")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
