"""Speed against error for each way to multiply float32 and float64, as a plot."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_gemm.ops.matmul import matmul
from jax_gemm.runtime import timing

_SAMPLED = 128  # rows and columns of the result


class Point(NamedTuple):
    method: str
    tera_operations: float  # each second
    gaussian_error: float
    positive_error: float
    dtype: str


def _methods(dtype: str, implementation: str) -> dict[str, Callable[..., jax.Array]]:
    ours = functools.partial(matmul, implementation=implementation)
    if dtype == "float64":
        return {"jax_gemm float64": ours, "XLA float64": jnp.matmul}
    presets = {f"X{n}": jax.lax.DotAlgorithmPreset[f"BF16_BF16_F32_X{n}"] for n in (3, 6)}
    precisions: dict[str, Any] = {"default": None, "highest": "highest"}
    return {
        **{f"jax_gemm {x}": functools.partial(ours, precision=p) for x, p in precisions.items()},
        **{
            f"XLA {x}": functools.partial(jnp.matmul, precision=p)
            for x, p in (precisions | presets).items()
        },
    }


def _error(function: Callable[..., jax.Array], a: np.ndarray, b: np.ndarray) -> float:
    """The Frobenius norm of the difference from a wider type's product, relative."""
    wider = np.float64 if a.dtype == np.float32 else np.longdouble
    exact = a[:_SAMPLED].astype(wider) @ b[:, :_SAMPLED].astype(wider)
    actual = np.asarray(function(a, b))[:_SAMPLED, :_SAMPLED]
    return float(np.linalg.norm(actual - exact) / np.linalg.norm(exact))


@jax.enable_x64(True)
def measure(dtype: str, implementation: str, side: int, rounds: int) -> list[Point]:
    rng = np.random.default_rng(0)
    gaussian, positive = (
        draw((2, side, side)).astype(dtype) for draw in (rng.standard_normal, rng.random)
    )
    functions = {name: jax.jit(method) for name, method in _methods(dtype, implementation).items()}
    operands = [jnp.asarray(matrix) for matrix in gaussian]
    calls = [functools.partial(function, *operands) for function in functions.values()]
    return [
        Point(
            name,
            2 * side**3 / time.kernel / 1e12,
            _error(f, *gaussian),
            _error(f, *positive),
            dtype,
        )
        for (name, f), time in zip(
            functions.items(), timing.time_alternately(calls, rounds), strict=True
        )
    ]


def _draw_one_type(axes: Any, points: Sequence[Point]) -> None:
    for method, speed, *errors, _ in points:
        colour = "tab:gray" if method.startswith("XLA") else "tab:blue"
        axes.plot([speed, speed], errors, color=colour, linewidth=0.8)
        axes.plot(speed, errors[0], "o", color=colour)
        axes.plot(speed, errors[1], "^", color=colour, markerfacecolor="white")
        axes.annotate(
            method,
            (speed, max(errors)),
            (0, 8),
            textcoords="offset points",
            ha="center",
            color=colour,
        )
    axes.margins(0.2)
    axes.grid(alpha=0.25)
    axes.set(title=points[0].dtype, xlabel="TFLOP/s", yscale="log", xlim=(0, None))


def draw(points: Sequence[Point], title: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.2), layout="constrained")
    figure.suptitle(title)
    left, right = figure.subplots(1, 2, width_ratios=(2, 1))
    for axes, dtype in ((left, "float32"), (right, "float64")):
        _draw_one_type(axes, [x for x in points if x.dtype == dtype])
    left.plot([], [], "ko", label="Gaussian data")
    left.plot([], [], "k^", markerfacecolor="white", label="positive data")
    left.legend(loc="lower right")
    left.set(ylabel="relative error")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
