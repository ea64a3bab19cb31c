"""Huge batches of matrices up to 32x32, at the speed of memory."""

import dataclasses
import itertools
import math

from jax_gemm.device import Device, gpu_refusal
from jax_gemm.implementations import arguments, xla_speed
from jax_gemm.implementations.source import Fields, kernel_source
from jax_gemm.implementations.tiny_cost import THREADS, Tiling
from jax_gemm.implementations.tiny_runs import runs_of
from jax_gemm.implementations.tiny_tiling import best_tiling
from jax_gemm.plan import MAX_BLOCKS, Argument, Kernel, Launch, Plan, Words
from jax_gemm.problem import BUFFERS, Axis, Problem, ceil_div

MAX_SIDE = 32
_SPARE_REGISTERS = 20

# On Hopper, XLA comes close to the speed of memory on matrices larger than cubes of this side.
_WINNING_SIDES = {
    "float16": 24,
    "bfloat16": 24,
    "float32": 21,
    "float64": 12,
    "complex64": 24,
    "complex128": 24,
    "bool": 4,
    **dict.fromkeys(("int8", "uint8", "int16", "uint16", "int32", "uint32"), MAX_SIDE),
}


def as_small_matrices(problem: Problem) -> Problem:
    """The problem with its innermost rows and columns as the matrix, and a row-major result.

    vmap over one operand makes a tall matrix rather than a batch, so that is cut up again.
    """
    if problem.indexing:
        return problem.with_plain_batch().with_row_major_result()
    problem = _innermost(problem)
    (m_outer, m), (n_outer, n) = _cut(problem.m), _cut(problem.n)
    batch = sorted([*problem.batch, *m_outer, *n_outer], key=lambda axis: -axis.c)
    return dataclasses.replace(problem, batch=tuple(batch), m=m, n=n).with_row_major_result()


def _innermost(problem: Problem) -> Problem:
    return problem.regrouped(problem.axes, preference=lambda axis: (-axis.c,))


def _cut(axis: Axis) -> tuple[list[Axis], Axis]:
    if axis.size <= MAX_SIDE:
        return [], axis
    inner = max(size for size in range(1, MAX_SIDE + 1) if axis.size % size == 0)
    outer = Axis(axis.size // inner, *(inner * stride for stride in axis[1:]))
    return [outer], axis._replace(size=inner)


def refusal(problem: Problem, device: Device) -> str | None:
    if cause := gpu_refusal(device):
        return cause
    if problem.sums_pairs:
        return "it does not sum pairs"
    if problem.indexing and (side := max(problem.m.size, problem.n.size)) > MAX_SIDE:
        return f"it takes matrices up to {MAX_SIDE}x{MAX_SIDE}, and one has a side of {side}"
    if problem.k_size > MAX_SIDE:
        return f"it takes matrices up to {MAX_SIDE}x{MAX_SIDE}, and K is {problem.k_size}"
    if as_small_matrices(problem).batch_size > MAX_BLOCKS:
        return "its batch is larger than a grid"
    return None


def advantage(problem: Problem, device: Device) -> str | None:
    if problem.indexing:
        return _indexed_advantage(problem, device)
    whole, small = _innermost(problem), as_small_matrices(problem)
    m, n, k = whole.m.size, whole.n.size, whole.k_size
    # XLA runs products with a vector at the speed of memory, fused with their neighbours.
    if min(m, n, k) == 1 or min(m, n) > MAX_SIDE:
        return None
    volume = small.m.size * small.n.size * k
    is_complex = problem.dtype.startswith("complex")
    if is_complex and volume <= 8**3:
        enough_work = small.batch_size >= 256
    else:
        enough_work = small.batch_size >= 4096 and problem.bytes >= 3 << 20
    if whole.batch:
        saves_a_pass = problem.gram and device.is_measured  # XLA would mirror a real result too
        wins = saves_a_pass or volume <= _largest_winning_side(small, device) ** 3
    else:
        # One tall matrix is a plain product, where XLA wastes only the width of its tiles.
        narrow = min(m, n) * k <= (256 if is_complex else 16)
        contiguous = all(run.dense for run in runs_of(small))
        wins = narrow and contiguous and device.is_measured and problem.dtype in _WINNING_SIDES
    if not (wins and enough_work):
        return None
    return "many small matrices, which XLA runs well below the speed of memory"


def _indexed_advantage(problem: Problem, device: Device) -> str | None:
    """XLA fuses its gathers into the very smallest products, and into those with a vector."""
    sides = (problem.m.size, problem.n.size, problem.k_size)
    least = 4 if problem.element_bytes("a") <= 4 else 2
    is_large = min(sides) > 1 and math.prod(sides) >= least**3 and problem.pairs >= 4096
    if xla_speed.gathers(problem) and is_large and device.is_measured:
        return "XLA would first copy the chosen matrices"
    return None


def _largest_winning_side(problem: Problem, device: Device) -> int:
    if not device.is_measured:
        # Only where XLA is so far off that no tuning is needed to beat it.
        return 4 if problem.dtype in ("float64", "complex64", "complex128") else 0
    side = _WINNING_SIDES.get(problem.dtype, 0)
    if problem.dtype == "float32" and problem.highest:
        side = MAX_SIDE
    runs = runs_of(problem)
    return side if all(run.dense and not run.shared for run in runs) else min(side, 16)


def plan(problem: Problem, device: Device) -> Plan:
    problem = as_small_matrices(problem)
    return plan_tiling(problem, device, *best_tiling(problem, device))


def plan_tiling(problem: Problem, device: Device, tiling: Tiling, matrices: int) -> Plan:
    offsets = itertools.accumulate((run.bytes_held(matrices) for run in tiling.runs), initial=0)
    config: Fields = {
        "kM": problem.m.size,
        "kN": problem.n.size,
        "kK": problem.k_size,
        "kThreads": THREADS,
        # Left to itself, the compiler spills a few registers to fit one more block.
        "kResidentBlocks": tiling.resident_blocks(matrices, _SPARE_REGISTERS),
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
        Kernel(kernel_source("tiny.cuh", problem, config), f"sm_{device.capability}"),
        device.capability,
        (*pointers, Words((problem.batch_size,))),
        blocks=ceil_div(problem.batch_size, matrices),
        threads=THREADS,
        shared_bytes=tiling.shared_bytes(matrices),
    )
    units = "tensor cores" if tiling.tensor_cores else "register tiles"
    return Plan(
        launch,
        f"{matrices} matrices a block, on {units}",
        hermitian=not problem.dtype.startswith("complex"),
    )
