"""Sums of scaled rows by index, as a scatter-add makes them, with a thread for each chunk."""

from jax_gemm.families.parts import arguments
from jax_gemm.families.parts.estimates import Work
from jax_gemm.families.parts.source import kernel_source
from jax_gemm.model.device import Device
from jax_gemm.model.elements import CHUNK_BYTES, FLOATS
from jax_gemm.model.integers import ceil_div
from jax_gemm.model.plan import Kernel, Launch, Plan, Words
from jax_gemm.model.problem import Problem

_THREADS = 256


def takes(problem: Problem) -> bool:
    """Whether each pair is one number times a contiguous row, of whole chunks."""
    if not problem.sums_pairs or problem.last_steps or problem.m.size * problem.k_size > 1:
        return False
    is_plain = problem.dtype == problem.out_dtype and problem.dtype in FLOATS
    is_in_chunks = problem.n.b == 1 and problem.matrix_bytes[1] % CHUNK_BYTES == 0
    return is_plain and is_in_chunks and _chunks(problem) <= arguments.MAX_EXTENT


def _chunks(problem: Problem) -> int:
    return problem.buffer_bytes("c") // CHUNK_BYTES


def work(problem: Problem) -> list[Work]:
    moved = problem.pairs * problem.matrix_bytes[1] + problem.buffer_bytes("c")
    return [Work("row sums", {"bytes": moved, "steps": problem.pairs / problem.batch_size})]


def plan(problem: Problem, device: Device) -> Plan:
    source = kernel_source("row_sums.cuh", problem, {"kThreads": _THREADS, "kBatchAxes": 1})
    chunks = _chunks(problem)
    launch = Launch(
        Kernel(source, device.architecture),
        device.compiled_for,
        (
            *arguments.matrix_pointers(problem),
            arguments.indices(problem),
            Words((chunks, chunks // problem.batch_size, *problem.batch_loops[0])),
        ),
        blocks=ceil_div(chunks, _THREADS),
        threads=_THREADS,
    )
    return Plan(launch, f"one thread for {CHUNK_BYTES} bytes of a sum of rows")
