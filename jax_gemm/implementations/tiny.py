"""Huge batches of matrices up to 32x32, at the speed of memory."""

import dataclasses
import itertools

from jax_gemm.device import Device, gpu_refusal
from jax_gemm.implementations.source import kernel_source
from jax_gemm.implementations.tiny_cost import THREADS, Tiling
from jax_gemm.implementations.tiny_tiling import best_tiling
from jax_gemm.plan import MAX_BLOCKS, Kernel, Launch, Plan, Pointer, Words
from jax_gemm.problem import Axis, Problem, ceil_div

MAX_SIDE = 32
_SPARE_REGISTERS = 20


def as_small_matrices(problem: Problem) -> Problem:
    """The problem with its innermost rows and columns as the matrix, and a row-major result.

    vmap over one operand makes a tall matrix rather than a batch, so that is cut up again.
    """
    problem = problem.regrouped(problem.axes, preference=lambda axis: (-axis.c,))
    (m_outer, m), (n_outer, n) = _cut(problem.m), _cut(problem.n)
    batch = sorted([*problem.batch, *m_outer, *n_outer], key=lambda axis: -axis.c)
    return dataclasses.replace(problem, batch=tuple(batch), m=m, n=n).with_row_major_result()


def _cut(axis: Axis) -> tuple[list[Axis], Axis]:
    if axis.size <= MAX_SIDE:
        return [], axis
    inner = max(size for size in range(1, MAX_SIDE + 1) if axis.size % size == 0)
    outer = Axis(axis.size // inner, *(inner * stride for stride in axis[1:]))
    return [outer], axis._replace(size=inner)


def refusal(problem: Problem, device: Device) -> str | None:
    if cause := gpu_refusal(device):
        return cause
    if problem.k_size > MAX_SIDE:
        return f"it takes matrices up to {MAX_SIDE}x{MAX_SIDE}, and K is {problem.k_size}"
    if as_small_matrices(problem).batch_size > MAX_BLOCKS:
        return "its batch is larger than a grid"
    return None


def advantage(problem: Problem, device: Device) -> str | None:
    return "provisional" if problem.batch_size > 1000 else None


def plan(problem: Problem, device: Device) -> Plan:
    problem = as_small_matrices(problem)
    return plan_tiling(problem, device, *best_tiling(problem, device))


def plan_tiling(problem: Problem, device: Device, tiling: Tiling, matrices: int) -> Plan:
    offsets = itertools.accumulate((run.bytes_held(matrices) for run in tiling.runs), initial=0)
    config = {
        "kM": problem.m.size,
        "kN": problem.n.size,
        "kK": problem.k_size,
        "kThreads": THREADS,
        # Left to itself, the compiler spills a few registers to fit one more block.
        "kResidentBlocks": tiling.resident_blocks(matrices, _SPARE_REGISTERS),
        "kMatrices": matrices,
        "kTensorCores": tiling.tensor_cores,
        "Tiles": tiling.tiles,
        **{name: run.config(at) for name, run, at in zip("ABC", tiling.runs, offsets, strict=False)},
    }
    pointers = (Pointer(problem.position("a")), Pointer(problem.position("b")), Pointer(2))
    launch = Launch(
        Kernel(kernel_source("tiny.cuh", problem, config), f"sm_{device.capability}"),
        device.capability,
        (*pointers, Words((problem.batch_size,))),
        blocks=ceil_div(problem.batch_size, matrices),
        threads=THREADS,
        shared_bytes=tiling.shared_bytes(matrices),
    )
    units = "tensor cores" if tiling.tensor_cores else "register tiles"
    return Plan(launch, f"{matrices} matrices a block, on {units}")
