"""The programs whose exports are stored in released/, as each release made them.

To store a release's, install it, leave out the names that are stored already, and run
`JAX_GEMM_TARGET=sm_90 python tests/released_programs.py tests/released/COMMIT [NAME ...]`
on the oldest supported JAX and NVRTC.
"""

import functools
import gzip
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_gemm


class Stored(NamedTuple):
    function: Callable  # of the operands and `implementation`, which may be "xla"
    dtype: str
    shapes: list[tuple[int, ...]]
    donated: tuple[int, ...] = ()


def plain(a, b, **options):
    return jax_gemm.matmul(a, b, precision="highest", **options)


def adjoint(a, b, **options):
    return plain(a.conj().mT, b, **options)


def gram(a, **options):
    return jax_gemm.gram(a, **options)


def gemm(a, b, c, **options):
    return jax_gemm.gemm(a, b, c, alpha=a.ravel()[1].real, beta=2, **options)


def with_gradients(product, a, b):
    result, pull_back = jax.vjp(product, a, b)
    return result, *pull_back(jnp.sign(result))


def chosen(a, b, **options):
    return jax_gemm.gather_matmul(a, b, *np.int32([[2, 0, 2, 2], [1, 1, 0, 1]]), **options)


def indexed(a, b, **options):
    return with_gradients(functools.partial(chosen, **options), a, b)


def ragged(a, b, **options):
    sizes = np.int32([50, 0, 70])
    return with_gradients(lambda a, b: jax_gemm.ragged_dot(a, b, sizes, **options), a, b)


def gated(a, b, c, **options):
    return jax_gemm.accelerate(lambda: jnp.maximum(a @ b, 0) * jnp.sign(a @ c), **options)()


def residual(a, b, **options):
    """The second epilogue overwrites the first product."""

    def layers():
        first = a @ b
        return jnp.maximum(jnp.sign(a) @ b, first)

    return jax_gemm.accelerate(layers, **options)()


def stacked(x, weights, **options):
    """XLA slices the weights and the stacked results in place."""
    return lax.map(lambda w: plain(x, w, **options), weights)


def sliced_addend(a, b, addends, **options):
    """XLA drops the alias of the addend and the result."""
    return gemm(a, b, addends[1], **options)


def overlaid(x, v, **options):
    """XLA lays the result over its operand."""
    return x.at[: len(v)].set(plain(x[: len(v)], v, **options))


def unaligned(u, **options):
    """XLA passes a slice that is 4 bytes off."""
    return plain(u[1:], u[:-1], **options)


def to_complex(real, imag, implementation):
    return (lax.complex if implementation == "xla" else jax_gemm.to_complex)(real, imag)


def sides(m, n, k, *batch):
    return [(*batch, m, k), (*batch, k, n)]


def updated(dtype, m, n, k, *batch):
    return Stored(gemm, dtype, [*sides(m, n, k, *batch), (*batch, m, n)], donated=(2,))


_RAGGED, _SQUARE = [(136, 24), (3, 24, 40)], (64, 64)

# Each name starts with the implementation.
PROGRAMS = {
    "host-plain": Stored(plain, "int16", sides(5, 4, 3, 2)),
    "host-adjoint": Stored(adjoint, "complex64", [(3, 5), (3, 4)]),
    "host-gemm": updated("float32", 5, 4, 3),
    "host-indexed": Stored(indexed, "float32", sides(5, 4, 3, 3)),
    "host-ragged": Stored(ragged, "float32", _RAGGED),
    "host-to_complex": Stored(to_complex, "float32", [(5, 3)] * 2),
    "naive-plain": Stored(plain, "int32", sides(9, 7, 5, 3)),
    "naive-to_complex": Stored(to_complex, "float32", [(33, 7)] * 2),
    "tiny-gemm": updated("complex64", 3, 3, 3, 99),
    "tiny-unaligned": Stored(unaligned, "float32", [(65, 3, 3)]),
    "skinny-plain": Stored(plain, "float32", sides(3, 3, 40_000)),
    "simt-ragged": Stored(ragged, "float32", _RAGGED),
    "simt-overlaid": Stored(overlaid, "int32", [(128, 64), _SQUARE], donated=(0,)),
    "half-plain": Stored(plain, "float16", sides(33, 20, 17)),
    "cutlass-gemm": updated("float16", 72, 40, 24),
    "cublas-plain": Stored(plain, "float64", sides(20, 30, 40, 2)),
    "cublas-narrowed": Stored(plain, "int8", sides(40, 37, 64)),
    "cublas-chosen": Stored(chosen, "float32", sides(8, 12, 16, 3)),
    "cublas-gemm": updated("float32", 20, 30, 40),
    "cublas-sliced_addend": Stored(sliced_addend, "float32", [_SQUARE, _SQUARE, (3, *_SQUARE)]),
    "hopper-stacked": Stored(stacked, "bfloat16", [(32, 64), (3, *_SQUARE)]),
    "hopper-gram": Stored(gram, "float32", [(72, 40)]),
    "hopper-gemm": updated("float16", 72, 40, 24),
    "hopper-sliced_addend": Stored(sliced_addend, "float16", [_SQUARE, _SQUARE, (3, *_SQUARE)]),
    "hopper-gated": Stored(gated, "bfloat16", [*sides(72, 128, 24), (24, 128)]),
    "hopper-residual": Stored(residual, "bfloat16", sides(72, 128, 24)),
    "mma-gemm": updated("float16", 72, 40, 24),
    "split-gemm": updated("float32", 72, 40, 100),
    "residue-gemm": updated("float64", 72, 40, 100),
}


def export(name):
    implementation, program = name.split("-")[0], PROGRAMS[name]
    function = functools.partial(program.function, implementation=implementation)
    exporter = jax.export.export(
        jax.jit(function, donate_argnums=program.donated),
        platforms=["cpu" if implementation == "host" else "cuda"],
        disabled_checks=jax_gemm.export_checks(),
    )
    return exporter(*(jax.ShapeDtypeStruct(shape, program.dtype) for shape in program.shapes))


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_traceback_in_locations_limit", 0)  # which would hold file paths
    folder, *names = sys.argv[1:]
    Path(folder).mkdir(exist_ok=True)
    for name in names or PROGRAMS:
        Path(folder, f"{name}.gz").write_bytes(gzip.compress(export(name).serialize(), mtime=0))
