"""The launcher on a GPU: scratch, devices, other libraries and failures."""

import dataclasses
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    KERNELS,
    MARKS,
    assert_same,
    common_dtype,
    dense_problem,
    each_implementation,
    exact,
    integers,
    matmul_on,
    run_python,
    spec,
)

from jax_gemm.families import FAMILIES, naive
from jax_gemm.model.device import TARGETS
from jax_gemm.model.plan import Words
from jax_gemm.runtime import discovery
from jax_gemm.runtime.custom_call import make_call, run_plan
from jax_gemm.runtime.extension import native

pytestmark = pytest.mark.gpu


@pytest.mark.heavy
@pytest.mark.hopper
@pytest.mark.parametrize("torch_comes", ["never", "first", "last"])
def test_all_implementations_in_one_function(torch_comes):
    if torch_comes != "never" and importlib.util.find_spec("torch") is None:
        pytest.skip("needs PyTorch")
    output = run_python(f"""
        def use_torch():
            import torch

            ones = torch.ones(64, 64, device="cuda")
            assert (ones @ ones == 64).all()

        if {torch_comes == "first"}:
            use_torch()
        import jax, numpy as np, jax_gemm

        jax.config.update("jax_enable_x64", True)

        @jax.jit
        def each_in_turn(a, shift):
            for name, dtype in {[(name, common_dtype(name)) for name in KERNELS]!r}:
                a = jax_gemm.matmul(a.astype(dtype), shift.astype(dtype), implementation=name)
            return a

        a = np.arange(32 * 32, dtype="float16").reshape(32, 32)
        shift = np.roll(np.eye(32, dtype="float16"), 1, axis=1)
        for _ in range(4):
            assert (np.asarray(each_in_turn(a, shift)) == np.roll(a, {len(KERNELS)}, axis=1)).all()
            if {torch_comes != "never"}:
                use_torch()
        mapped = {{line.split()[-1] for line in open("/proc/self/maps")}}
        print(sum("libcublas.so" in path for path in mapped))
    """)
    assert output.split() == ["1"]


def test_a_kernel_is_loaded_once_and_serves_many_sizes():
    matmul_on("tiny")(*[np.ones((100, 3, 3), "int16")] * 2).block_until_ready()
    loaded = native.loaded_kernel_count()
    for batch in (100, 200, 3001):
        assert (np.asarray(matmul_on("tiny")(*[np.ones((batch, 3, 3), "int16")] * 2)) == 3).all()
    assert native.loaded_kernel_count() == loaded


@each_implementation(KERNELS)
def test_every_gpu_runs_its_shard(implementation):
    gpus = jax.devices("cuda")
    mesh = jax.make_mesh((len(gpus),), ("x",), devices=gpus)
    a = integers((4 * len(gpus), 16, 16), common_dtype(implementation))
    with jax.set_mesh(mesh):
        shards = jax.device_put(a, jax.P("x"))
        product = jax.shard_map(matmul_on(implementation), out_specs=jax.P("x"))
        assert_same(jax.jit(product)(shards, shards), exact(a, a))


def launch_naive(device, **changes):
    plan = naive.plan(dense_problem("float32", 4, 4, 4), device)
    plan = dataclasses.replace(plan, call=dataclasses.replace(plan.call, **changes))
    a = np.ones((4, 4), "float32")
    result = jax.ShapeDtypeStruct(a.shape, a.dtype)
    return np.asarray(jax.jit(lambda a: run_plan("naive", plan, [a, a], [result])[0])(a))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"threads": 2048}, "could not launch 1 blocks of 2048 threads.*CUDA_ERROR_"),
        ({"shared_bytes": 2**20}, "1048576 bytes of shared memory: CUDA_ERROR_"),
        ({"arguments": (Words((0,)),)}, "1 arguments, but the kernel takes 6"),
        ({"arguments": (Words((0,)),) * 6}, "argument 3 has 8 bytes, but the kernel takes 16"),
    ],
)
def test_a_refused_launch_is_an_exception_that_the_process_survives(changes, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        launch_naive(discovery.find_gpu(), **changes)
    assert (launch_naive(discovery.find_gpu()) == 4).all()


# Each takes several launches and scratch, and reads its operands in place.
WITH_SCRATCH = [
    ("skinny", "float32", (5, 7, 30_000)),
    ("hopper", "bfloat16", (16, 256, 9000)),
    ("split", "float32", (200, 131, 300)),
    ("residue", "complex128", (200, 131, 700)),
    ("residue", "int64", (200, 131, 300)),
    ("cublas", "int8", (40, 36, 64)),
]
each_with_scratch = pytest.mark.parametrize(
    ("name", "dtype", "sizes"), [pytest.param(*x, marks=MARKS[x[0]]) for x in WITH_SCRATCH]
)


def check_on_rubbish(name, dtype, sizes, edit=lambda call: call):
    """The scratch starts out as NaN, whatever type it is read as."""
    m, n, k = sizes
    problem = dense_problem(dtype, m, n, k, transposed="b")
    plan = FAMILIES[name].best_plan(problem, discovery.find_gpu())
    a, b = integers((m, k), dtype), integers((n, k), dtype, 1)

    def run(_, a, b):
        return make_call(name, edit(plan.call), [a, b], [spec(dtype, m, n)], {})

    scratch = [jnp.full(x.shape, 255, x.dtype) for x in jax.eval_shape(run, (), a, b)[1:]]
    result, *_ = jax.jit(run, donate_argnums=0, keep_unused=True)(scratch, a, b)
    assert scratch and all(x.is_deleted() for x in scratch) and not plan.repacks
    assert_same(result, exact(a, b.T))


@each_with_scratch
def test_what_the_scratch_holds_beforehand_does_not_matter(name, dtype, sizes):
    check_on_rubbish(name, dtype, sizes)


@each_with_scratch
def test_a_refused_last_launch_is_an_exception_too(name, dtype, sizes):
    def too_many_threads(call):
        field = "steps" if name == "cublas" else "launches"
        *others, last = getattr(call, field)
        steps = (*others, dataclasses.replace(last, threads=2048))
        return dataclasses.replace(call, **{field: steps})

    with pytest.raises(jax.errors.JaxRuntimeError, match=r"of 2048 threads.*CUDA_ERROR_"):
        check_on_rubbish(name, dtype, sizes, too_many_threads)
    check_on_rubbish(name, dtype, sizes)


def test_a_cubin_for_another_gpu_is_an_exception_that_the_process_survives():
    here = discovery.find_gpu()
    other = TARGETS["sm_90" if here.capability != 90 else "sm_80"]
    message = f"compiled for sm_{other.capability} on a GPU of sm_{here.capability}"
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        launch_naive(other)
    assert (launch_naive(here) == 4).all()


def test_the_launcher_checks_the_real_buffers(monkeypatch):
    monkeypatch.setattr("jax_gemm.runtime.custom_call._buffer_type", lambda _: (11, 128))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"buffer 0 has 64 bytes.* says 128"):
        launch_naive(discovery.find_gpu())


@pytest.mark.hopper
def test_padding_stays_within_the_memory_limit():
    a = jax.ShapeDtypeStruct((4097, 4097), "bfloat16")
    memory = jax.jit(matmul_on("hopper")).lower(a, a).compile().memory_analysis()
    assert 0 < memory.temp_size_in_bytes < 1.1 * memory.argument_size_in_bytes
