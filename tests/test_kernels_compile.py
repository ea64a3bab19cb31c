"""Every kernel family compiles for every architecture that it supports, without spills."""

import re

import pytest
from support import FLOATS, dense_problem

from jax_gemm.device import TARGETS
from jax_gemm.elements import ELEMENTS
from jax_gemm.implementations import hopper, hopper_layout, hopper_tiling, naive, tiny
from jax_gemm.runtime import compiler


def compile_cleanly(plan, device):
    """Returns the registers that a thread uses."""
    assert plan.call.shared_bytes <= device.shared_bytes
    compiled = compiler.compile_kernel(plan.call.kernel)
    assert compiled.cubin.startswith(b"\x7fELF")
    assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in compiled.log
    # ptxas reports a serialised wgmma or an ignored setmaxnreg only as C75xx notes.
    assert not re.search(r"warning|C75\d\d|Performance Loss", compiled.log), compiled.log
    return int(re.search(r"Used (\d+) registers", compiled.log)[1])


@pytest.mark.parametrize("device", TARGETS.values(), ids=TARGETS)
def test_portable_kernels_on_every_architecture(device):
    compile_cleanly(naive.plan(dense_problem("bfloat16", 9, 9, 9, 3), device), device)
    for dtype, side in [("float16", 31), ("bfloat16", 5), ("float32", 32), ("complex128", 31)]:
        compile_cleanly(tiny.plan(dense_problem(dtype, side, side, side, 999), device), device)


@pytest.mark.parametrize("dtype", ELEMENTS)
def test_portable_kernels_in_every_type(dtype):
    device, problem = TARGETS["sm_90"], dense_problem(dtype, 6, 7, 8, 999)
    compile_cleanly(naive.plan(problem, device), device)
    compile_cleanly(tiny.plan(problem, device), device)


@pytest.mark.parametrize("dtype", FLOATS)
def test_tiny_across_sizes(dtype):
    device = TARGETS["sm_90"]
    for sides in [(2, 2, 2), (8, 8, 8), (17, 17, 17), (25, 25, 25), (32, 2, 32), (29, 32, 3)]:
        compile_cleanly(tiny.plan(dense_problem(dtype, *sides, 999), device), device)


@pytest.mark.parametrize("tile", hopper_tiling.TILES, ids=str)
def test_hopper_in_every_tiling(tile):
    device = TARGETS["sm_90"]
    variants = [
        ("bfloat16", "bfloat16", 1024, ""),
        ("float16", "float32", 1024, "a"),
        ("float16", "float16", 1023, "b"),
        ("bfloat16", "float32", 1023, "ab"),
    ]
    for index, (dtype, out_dtype, n, transposed) in enumerate(variants):
        problem = dense_problem(dtype, 1024, n, 1024, 3, transposed, out_dtype)
        staged, repacks = hopper_layout.stage(problem)
        cluster = hopper_tiling.CLUSTERS[index % len(hopper_tiling.CLUSTERS)]
        tiling = hopper_tiling.Tiling(staged, device, n % 8 == 0, *tile, *cluster)
        registers = compile_cleanly(hopper.plan_tiling(tiling, repacks), device)
        # With fewer, the consumers would wait for ever for registers that the block does not own.
        assert registers == 168
