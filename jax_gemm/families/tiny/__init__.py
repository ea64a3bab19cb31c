"""Huge batches of matrices up to 64x64, at the speed of memory."""

import dataclasses
import functools
import itertools

from jax_gemm.families.family import Family
from jax_gemm.families.parts import arguments, estimates
from jax_gemm.families.parts.estimates import Work
from jax_gemm.families.parts.source import Fields, kernel_source
from jax_gemm.families.tiny import chain, chain_blocking
from jax_gemm.families.tiny.chain_blocking import ChainBlocking
from jax_gemm.families.tiny.cost import SPARE_REGISTERS
from jax_gemm.families.tiny.loads import moving_loads, multiplying_loads
from jax_gemm.families.tiny.runs import runs_of
from jax_gemm.families.tiny.tiling import Blocking, ranked
from jax_gemm.model.device import Device, gpu_refusal
from jax_gemm.model.integers import ceil_div
from jax_gemm.model.plan import MAX_BLOCKS, Argument, Kernel, Launch, Plan, Words
from jax_gemm.model.problem import BUFFERS, Axis, Feature, Problem

MAX_SIDE = 64
_CUT_SIDE = 32  # such matrices fit in any GPU's shared memory


@functools.lru_cache(maxsize=16)
def as_small_matrices(problem: Problem, device: Device) -> Problem:
    """The problem with its innermost rows and columns as the matrix, and a row-major result.

    vmap over one operand makes a tall matrix rather than a batch, so that is cut up again.
    """
    if problem.indexing:
        return problem.with_plain_batch().with_row_major_result()
    problem = _innermost(problem)
    small = _with_cut_sides(problem, MAX_SIDE)
    return small if _fits(small, device) else _with_cut_sides(problem, _CUT_SIDE)


def _fits(problem: Problem, device: Device) -> bool:
    """With room for the most padding that any tiling takes."""
    return 1.13 * sum(problem.matrix_bytes) <= device.shared_bytes


def _with_cut_sides(problem: Problem, longest_whole: int) -> Problem:
    (m_outer, m), (n_outer, n) = (_cut(axis, longest_whole) for axis in (problem.m, problem.n))
    batch = sorted([*problem.batch, *m_outer, *n_outer], key=lambda axis: -axis.c)
    return dataclasses.replace(problem, batch=tuple(batch), m=m, n=n).with_row_major_result()


def _innermost(problem: Problem) -> Problem:
    return problem.regrouped(problem.axes, preference=lambda axis: (-axis.c,))


def _cut(axis: Axis, longest_whole: int) -> tuple[list[Axis], Axis]:
    if axis.size <= longest_whole:
        return [], axis
    inner = max(size for size in range(1, _CUT_SIDE + 1) if axis.size % size == 0)
    outer = Axis(axis.size // inner, *(inner * stride for stride in axis[1:]))
    return [outer], axis._replace(size=inner)


def refusal(problem: Problem, device: Device) -> str | None:
    if cause := gpu_refusal(device):
        return cause
    if problem.chain:
        return chain.refusal(problem.chain, device)
    if problem.indexing and (side := max(problem.m.size, problem.n.size)) > MAX_SIDE:
        return f"it takes matrices up to {MAX_SIDE}x{MAX_SIDE}, and one has a side of {side}"
    if problem.k_size > MAX_SIDE:
        return f"it takes matrices up to {MAX_SIDE}x{MAX_SIDE}, and K is {problem.k_size}"
    small = as_small_matrices(problem, device)
    if not _fits(small, device):
        return f"its matrices do not fit in the shared memory of {device.name}"
    if small.batch_size > MAX_BLOCKS:
        return "its batch is larger than a grid"
    return None


def work(problem: Problem, device: Device) -> list[Work]:
    if problem.chain:
        return chain.work(problem.chain)
    small = as_small_matrices(problem, device)
    runs = runs_of(small)
    loads = {
        "bytes": estimates.moved_bytes(problem),
        **moving_loads(runs, small.batch_size),
        **multiplying_loads(small, small.batch_size),
        "outputs": problem.outputs,
        "narrow steps": any(x.moves_narrow_pieces for x in runs) * small.k_size,
    }
    # Results after the first are stored element by element.
    loads["pieces"] += (len(problem.result_dtypes) - 1) * problem.buffer_bytes("c") / 2
    # Timings of one tall matrix, which it must cut into a batch, lie above the estimate.
    is_tall = not problem.batch and min(problem.m.size, problem.n.size) <= _CUT_SIDE
    return [Work("tiny", loads, doubt=1.03 if is_tall else 1), *estimates.epilogue(problem)]


def configurations(problem: Problem, device: Device) -> list[Blocking | ChainBlocking]:
    if problem.chain:
        return list(chain_blocking.ranked(problem.chain, device))
    return list(ranked(as_small_matrices(problem, device), device))


def plan(problem: Problem, device: Device, blocking: Blocking | ChainBlocking) -> Plan:
    if isinstance(blocking, ChainBlocking):
        assert problem.chain
        return chain.plan(problem.chain, device, blocking)
    problem = as_small_matrices(problem, device)
    tiling, matrices = ranked(problem, device)[blocking], blocking.matrices
    offsets = itertools.accumulate((run.bytes_held(matrices) for run in tiling.runs), initial=0)
    config: Fields = {
        "kM": problem.m.size,
        "kN": problem.n.size,
        "kK": problem.k_size,
        "kThreads": tiling.threads,
        # Left to itself, the compiler spills a few registers to fit one more block.
        "kResidentBlocks": tiling.resident_blocks(matrices, SPARE_REGISTERS),
        "kMatrices": matrices,
        "kTensorCores": tiling.tensor_cores,
        "Tiles": tiling.tiles,
        **{
            buffer.upper(): {**run.config(at), "kConjugated": problem.is_conjugated(buffer)}
            for buffer, run, at in zip(BUFFERS, tiling.runs, offsets, strict=False)
        },
    }
    pointers: tuple[Argument, ...] = (
        *arguments.matrix_pointers(problem),
        arguments.epilogue_buffers(problem),
        arguments.indices(problem),
    )
    launch = Launch(
        Kernel(kernel_source("tiny.cuh", problem, config), device.architecture),
        device.compiled_for,
        (*pointers, Words((problem.batch_size,))),
        blocks=ceil_div(problem.batch_size, matrices),
        threads=tiling.threads,
        shared_bytes=tiling.shared_bytes(matrices),
    )
    units = "tensor cores" if tiling.tensor_cores else "register tiles"
    return Plan(
        launch,
        f"{matrices} matrices a block, on {units}",
        hermitian=not problem.dtype.startswith("complex"),
    )


FAMILY = Family(
    "tiny",
    {
        Feature.SCALING,
        Feature.GRAM,
        Feature.INDICES,
        Feature.EPILOGUE,
        Feature.INVARIANCE,
        Feature.CHAIN,
    },
    refusal,
    plan,
    configurations,
    work,
    tie_break=1.08,  # its speed depends on how the sides divide among its threads
)
