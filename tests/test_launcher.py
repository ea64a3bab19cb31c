"""The launcher on a GPU: CUDA graphs, threads, devices and failures."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    KERNELS,
    assert_same,
    dense_problem,
    each_implementation,
    integers,
    matmul_on,
    run_python,
    widened,
)

from jax_gemm.device import TARGETS
from jax_gemm.implementations import naive
from jax_gemm.plan import Words
from jax_gemm.runtime import discovery
from jax_gemm.runtime.custom_call import run_plan
from jax_gemm.runtime.extension import native

pytestmark = pytest.mark.gpu

IN_A_GRAPH = {
    "xla_gpu_graph_min_graph_size": 1,
    "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL",
}


def exact(a, b):
    return (widened(a) @ widened(b)).astype(a.dtype)


@pytest.mark.heavy
@each_implementation(KERNELS)
def test_a_new_process_captures_its_first_program(implementation):
    """XLA may run a graph's operations once by themselves, then captures, then only replays."""
    output = run_python(f"""
        import jax, numpy as np, jax_gemm
        from jax_gemm.runtime.extension import native

        def twice(a, b):
            for _ in range(2):
                a = jax_gemm.matmul(a, b, implementation={implementation!r})
            return a

        for batch in (1, 2):
            program = jax.jit(twice, compiler_options={IN_A_GRAPH!r})
            launches, captures = native.launch_count(), native.capture_count()
            b = np.full((batch, 32, 32), 0.5, "float16")
            for value in range(1, 7):
                assert (np.asarray(program(np.full_like(b, value), b)) == 256 * value).all()
            print(native.capture_count() - captures, native.launch_count() - launches)
    """)
    counts = [tuple(map(int, line.split())) for line in output.splitlines()]
    assert len(counts) == 2
    for captured, launched in counts:
        assert captured >= 2
        assert launched <= captured + 2


@each_implementation(KERNELS)
def test_a_graph_replays_on_new_values_and_buffers(implementation):
    product = jax.jit(matmul_on(implementation), compiler_options=IN_A_GRAPH)
    captures, kept = native.capture_count(), []
    for seed in range(6):
        a, b = integers((3, 24, 32), "float16", seed), integers((3, 32, 16), "float16", seed)
        arrays = jnp.asarray(a), jnp.asarray(b)
        assert_same(product(*arrays), exact(a, b))
        if seed % 2:
            kept.append(arrays)  # so that the next operands get other addresses
    assert native.capture_count() > captures


@each_implementation(KERNELS)
def test_eight_threads_each_with_its_own_product(implementation, device):
    def work(thread):
        k = 32 - thread if implementation == "tiny" else 4096 + 8 * thread
        a, b = integers((2, 24, k), "float16", thread), integers((2, k, 16), "float16", thread)
        with jax.default_device(device):
            results = [matmul_on(implementation)(a, b) for _ in range(20)]
        for result in results:
            assert_same(result, exact(a, b))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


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
    a = integers((4 * len(gpus), 16, 16), "float16")
    with jax.set_mesh(mesh):
        shards = jax.device_put(a, jax.P("x"))
        product = jax.shard_map(matmul_on(implementation), out_specs=jax.P("x"))
        assert_same(jax.jit(product)(shards, shards), exact(a, a))


def launch_naive(device, **changes):
    plan = naive.plan(dense_problem("float32", 4, 4, 4), device)
    plan = dataclasses.replace(plan, call=dataclasses.replace(plan.call, **changes))
    a = np.ones((4, 4), "float32")
    result = jax.ShapeDtypeStruct(a.shape, a.dtype)
    return np.asarray(jax.jit(lambda a: run_plan("naive", plan, [a, a], result))(a))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"threads": 2048}, "could not launch 1 blocks of 2048 threads.*CUDA_ERROR_"),
        ({"shared_bytes": 2**20}, "1048576 bytes of shared memory: CUDA_ERROR_"),
        ({"arguments": (Words((0,)),)}, "1 arguments, but the kernel takes 4"),
        ({"arguments": (Words((0,)),) * 4}, "argument 3 has 8 bytes, but the kernel takes 104"),
    ],
)
def test_a_refused_launch_is_an_exception_that_the_process_survives(changes, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        launch_naive(discovery.find_gpu(), **changes)
    assert (launch_naive(discovery.find_gpu()) == 4).all()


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
