"""What the tests share: the implementations, exact operands, and checks against NumPy."""

import functools
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import jax_gemm
from jax_gemm.elements import ELEMENTS, HALF_FLOATS
from jax_gemm.problem import Axis, Problem

ROOT = Path(__file__).parents[1]
FLOATS = (*HALF_FLOATS, "float32", "float64", "complex64", "complex128")

MARKS = {
    "host": [],
    "naive": [pytest.mark.gpu],
    "tiny": [pytest.mark.gpu],
    "hopper": [pytest.mark.gpu, pytest.mark.hopper],
}
KERNELS = ("naive", "tiny", "hopper")


def dtypes_of(implementation):
    return HALF_FLOATS if implementation == "hopper" else tuple(ELEMENTS)


def usual_dtype(implementation):
    return "bfloat16" if implementation == "hopper" else "float32"


def each_implementation(names=tuple(MARKS)):
    cases = [pytest.param(name, marks=MARKS[name]) for name in names]
    return pytest.mark.parametrize("implementation", cases)


def each_implementation_and_dtype(dtypes=tuple(ELEMENTS), names=tuple(MARKS)):
    cases = [
        pytest.param(name, dtype, marks=MARKS[name])
        for name in names
        for dtype in dtypes_of(name)
        if dtype in dtypes
    ]
    return pytest.mark.parametrize(("implementation", "dtype"), cases)


def matmul_on(implementation, **options):
    return functools.partial(jax_gemm.matmul, implementation=implementation, **options)


def integers(shape, dtype, seed=0):
    """Small whole numbers, whose products every type sums exactly, so a dropped term shows."""
    dtype = jnp.dtype(dtype)
    rng = np.random.default_rng([seed, *shape])
    if dtype == np.bool_:
        return rng.random(shape) < 0.3
    least = 0 if jnp.issubdtype(dtype, jnp.unsignedinteger) else -3
    real, imaginary = rng.integers(least, 4, (2, *shape))
    return np.asarray(real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def widened(array):
    array = np.asarray(array)
    if array.dtype.kind in "biu":
        return array.astype(np.int64)
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def run_poisoned(function, *operands):
    """Runs `function` with its result in a buffer full of rubbish: fresh memory reads as zero."""
    result = jax.eval_shape(function, *operands)
    rubbish = np.nan if jnp.issubdtype(result.dtype, jnp.inexact) else 85
    poison = jax.device_put(np.full(result.shape, rubbish).astype(result.dtype), may_alias=False)
    donating = jax.jit(lambda _, *args: function(*args), donate_argnums=0, keep_unused=True)
    return np.asarray(donating(poison, *operands))


def assert_same(actual, expected):
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(widened(actual), widened(expected), strict=True)


def assert_same_trees(actual, expected):
    jax.tree.map(assert_same, actual, expected)


def on_cpu(function, *operands):
    """JAX's own answer, without the seconds that XLA spends tuning a GPU product."""
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.jit(function)(*operands))


def check_einsum(implementation, subscripts, sizes, dtype, out_dtype=None):
    """Holds one product of whole numbers to float64's result, exactly."""
    specs = subscripts.split("->")[0].split(",")
    a, b = (
        integers([sizes[axis] for axis in spec], dtype, seed) for seed, spec in enumerate(specs)
    )
    options = {"preferred_element_type": out_dtype or dtype}
    ours = functools.partial(jax_gemm.einsum, subscripts, implementation=implementation, **options)
    actual = run_poisoned(ours, a, b)
    exact = np.einsum(subscripts, widened(a), widened(b), optimize=True)
    assert_same(actual, np.asarray(exact).astype(jnp.dtype(out_dtype or dtype)))


def check_matmul(implementation, a_shape, b_shape, dtype, transposed="", out_dtype=None):
    """As `check_einsum`, and against `jnp.matmul`. `transposed` names operands passed as `x.mT`."""

    def stored(name, shape):
        return (*shape[:-2], shape[-1], shape[-2]) if name in transposed else shape

    def product(matmul, a, b, **options):
        return matmul(a.mT if "a" in transposed else a, b.mT if "b" in transposed else b, **options)

    a, b = integers(stored("a", a_shape), dtype, 0), integers(stored("b", b_shape), dtype, 1)
    options = {"preferred_element_type": out_dtype}
    actual = run_poisoned(functools.partial(product, matmul_on(implementation), **options), a, b)
    exact = product(np.matmul, widened(a), widened(b))
    assert_same(actual, np.asarray(exact).astype(jnp.dtype(out_dtype or dtype)))
    assert_same(actual, on_cpu(functools.partial(product, jnp.matmul, **options), a, b))


@st.composite
def contractions(draw, sides, depths, most_elements=2**20):
    """Subscripts and sizes with up to two axes of each role, in any order in each array."""
    small = st.sampled_from([1, 2, 3, 4, 5, 8])
    roles = {"batch": ("ab", small), "m": ("mi", sides), "n": ("nj", sides), "k": ("kl", depths)}
    sizes, axes = {}, {}
    for role, (letters, first) in roles.items():
        axes[role] = letters[: draw(st.sampled_from([1, 1, 1, 2, 0]))]
        for letter, strategy in zip(axes[role], (first, st.sampled_from([2, 3])), strict=False):
            size = draw(strategy)
            sizes[letter] = size if size * np.prod([*sizes.values()]) <= 64 * most_elements else 2

    def spec(*parts):
        usual = "".join(axes[part] for part in parts)
        return "".join(draw(st.just(usual) | st.permutations(usual)))

    return f"{spec('batch', 'm', 'k')},{spec('batch', 'k', 'n')}->{spec('batch', 'm', 'n')}", sizes


def dense_problem(dtype, m, n, k, batch=1, transposed="", out_dtype=None):
    a_m, a_k = (1, m) if "a" in transposed else (k, 1)
    b_k, b_n = (1, k) if "b" in transposed else (n, 1)
    axes = [
        Axis(batch, m * k, k * n, m * n),
        Axis(m, a_m, 0, n),
        Axis(n, 0, b_n, 1),
        Axis(k, a_k, b_k, 0),
    ]
    return Problem.from_axes(axes, dtype, out_dtype or dtype)


def spec(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def lowered_text(function, *operands, platform="cuda"):
    traced = jax.jit(lambda *args: function(*args)).trace(*operands)
    return traced.lower(lowering_platforms=(platform,)).as_text()


def operations(text):
    """The module's operations in order, with a custom call as its target."""
    found = re.findall(r"stablehlo\.(\w+)(?: @(\w+))?", text)
    return [target or name for name, target in found if name != "constant"]


def start_python(code, *, python=sys.executable, cwd=ROOT, **environment):
    return subprocess.Popen(
        [python, "-c", textwrap.dedent(code)],
        cwd=cwd,
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return output


def run_python(code, **options):
    return finish(start_python(code, **options))
