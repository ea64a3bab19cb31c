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
from jax_gemm.families import FAMILIES
from jax_gemm.families.wgmma_loop.tiling import Tiles
from jax_gemm.model.device import CPU, TARGETS
from jax_gemm.model.elements import ELEMENTS, is_exact
from jax_gemm.model.problem import Axis, Feature, Problem
from jax_gemm.routing.request import Pinned
from jax_gemm.runtime import discovery

ROOT = Path(__file__).parents[1]
TRANSPOSES = ("", "a", "b", "ab")
# A worker keeps the GPU memory that it has used, so tests that take gigabytes share two workers.
HUGE_AXES, HUGE_ARRAYS = map(pytest.mark.xdist_group, ("huge-axes", "huge-arrays"))
IN_A_GRAPH = {
    "xla_gpu_graph_min_graph_size": 1,
    "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL",
}

EXACT = tuple(filter(is_exact, ELEMENTS))


def _takes(name, dtype, device):
    """At any precision."""
    problem = Problem.from_axes([Axis(8, 1, 1, 0)], dtype, dtype, highest=True)
    return not FAMILIES[name].obstacle(problem, device)


def _marks(name):
    if _takes(name, "float32", CPU):
        return []
    is_portable = any(_takes(name, dtype, TARGETS["sm_80"]) for dtype in ELEMENTS)
    return [pytest.mark.gpu, *[pytest.mark.hopper] * (not is_portable)]


# A family in the registry gets every shared test, in the types and with the features that it takes.
MARKS = {name: _marks(name) for name in sorted(FAMILIES, key=lambda name: name != "host")}
KERNELS = tuple(name for name in MARKS if name != "host")
INDEXING = tuple(name for name in MARKS if Feature.INDICES in FAMILIES[name].features)


@functools.cache
def dtypes_of(implementation):
    if implementation not in KERNELS:
        return tuple(ELEMENTS)
    runs_here = discovery.local_gpus() and pytest.mark.hopper not in MARKS[implementation]
    device = discovery.find_gpu() if runs_here else TARGETS["sm_90"]
    taken = tuple(x for x in ELEMENTS if _takes(implementation, x, device))
    return taken if taken == tuple(ELEMENTS) else tuple(sorted(taken, key=is_exact))


def taking(dtype, names=tuple(MARKS)):
    return tuple(name for name in names if dtype in dtypes_of(name))


def other_than(*excluded):
    return tuple(name for name in MARKS if name not in excluded)


def usual_dtype(implementation):
    unusual = {"hopper": "bfloat16", "mma": "bfloat16", "half": "float16", "residue": "float64"}
    return unusual.get(implementation, "float32")


def common_dtype(implementation):
    """One that as many implementations as possible take."""
    return usual_dtype(implementation) if implementation in ("split", "residue") else "float16"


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


def pinned(name, configuration, multiprocessors=None):
    return Pinned(name, lambda _: configuration, multiprocessors)


def in_turn(name, turn, planned_for=None, **wanted):
    """Each legal tiling for some `turn`. On two multiprocessors a block has several tiles."""
    wanted = {"shares_sums": False, **({"in_place": False} if name == "mma" else {}), **wanted}

    def pick(legal):
        fitting = sorted(x for x in legal if x._replace(**wanted) == x)
        return fitting[turn % len(fitting)]

    return Pinned(name, pick, None if wanted["shares_sums"] else 2, planned_for)


def hopper_in(tile, cluster, multiprocessors=6):
    """On six multiprocessors even a small product gives each block several tiles."""
    return pinned("hopper", Tiles(*tile, *cluster), multiprocessors)


def matmul_on(implementation, **options):
    return functools.partial(jax_gemm.matmul, implementation=implementation, **options)


def gemm_on(implementation):
    """`a @ b + c`, or with no c the plain product."""

    def gemm(a, b, c=None):
        if c is None:
            return jax_gemm.matmul(a, b, implementation=implementation)
        return jax_gemm.gemm(a, b, c, beta=1, implementation=implementation)

    return gemm


def integers(shape, dtype, seed=0):
    """Small whole numbers, whose products every type sums exactly, so a dropped term shows."""
    dtype = jnp.dtype(dtype)
    rng = np.random.default_rng([seed, *shape])
    if dtype == np.bool_:
        return rng.random(shape) < 0.3
    least = 0 if jnp.issubdtype(dtype, jnp.unsignedinteger) else -3
    real, imaginary = rng.integers(least, 4, (2, *shape))
    return np.asarray(real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def sparse(shape, dtype, seed=0, density=0.1):
    """Mostly zeros, and otherwise of size 1, so that products of products stay exact too."""
    rng = np.random.default_rng([seed, *shape])
    values = np.zeros(shape, jnp.dtype(dtype))
    places = rng.integers(values.size, size=int(density * values.size) + 1)
    signs = [1] if values.dtype.kind in "bu" else [1, -1, *[1j, -1j] * (values.dtype.kind == "c")]
    values.flat[places] = rng.choice(signs, len(places))
    return values


def gaussian(shape, dtype="float32", seed=0, positive=False):
    rng = np.random.default_rng([seed, *shape])
    real, imaginary = (rng.random if positive else rng.standard_normal)((2, *shape))
    return (real + 1j * imaginary if "complex" in dtype else real).astype(jnp.dtype(dtype))


def widened(array):
    array = np.asarray(array)
    if array.dtype.kind in "biu":
        return array.astype(np.int64)
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def exact(a, b):
    return (widened(a) @ widened(b)).astype(a.dtype)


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


def check_gemm(implementation, a_shape, b_shape, dtype, trans="NN", c_dtype=None, **scalars):
    """Holds gemm to float64's result, exactly: with c kept and the scalars numbers, and with c
    donated and the scalars traced. The shapes are those of op(a) and op(b)."""

    def stored(matrix, op):
        return matrix if op == "N" else (matrix.conj() if op == "C" else matrix).mT.copy()

    is_complex = "complex" in dtype
    scalars = {"alpha": 2 - 1j * is_complex, "beta": 3j if is_complex else -3, **scalars}
    scalars = {name: x if is_complex else int(x.real) for name, x in scalars.items()}
    a, b = integers(a_shape, dtype, 0), integers(b_shape, dtype, 1)
    product = widened(a) @ widened(b)
    c = integers(product.shape, c_dtype or dtype, 2)
    expected = (scalars["alpha"] * product + scalars["beta"] * widened(c)).astype(c.dtype)

    operands = (*map(stored, (a, b), trans), c)
    gemm = functools.partial(
        jax_gemm.gemm, trans_a=trans[0], trans_b=trans[1], implementation=implementation
    )
    assert_same(run_poisoned(functools.partial(gemm, **scalars), *operands), expected)
    assert_same(jax.jit(gemm, donate_argnums=2)(*map(jnp.array, operands), **scalars), expected)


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


def chosen(function, *operands):
    return [each.implementation for each in jax_gemm.explain(function)(*operands).products]


def temporary_bytes(function, *operands, **options):
    return (
        jax.jit(function, **options).lower(*operands).compile().memory_analysis().temp_size_in_bytes
    )


def operations(text):
    """The module's operations in order, with a custom call as its target. Fences do no work."""
    found = re.findall(r"(?<!#)stablehlo\.(\w+)(?: @(\w+))?", text)
    return [
        target or name for name, target in found if name not in ("constant", "optimization_barrier")
    ]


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
