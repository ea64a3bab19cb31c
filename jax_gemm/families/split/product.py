"""What the product of the parts is on either main loop: see ffi/kernels/split/product_parts.cuh."""

import dataclasses
import functools

from jax_gemm.families.parts import arguments, copied_batch, strips
from jax_gemm.families.parts.estimates import XLA_TILE_SIDE
from jax_gemm.families.parts.source import Fields
from jax_gemm.families.parts.tile_grid import WARP_ROWS
from jax_gemm.families.split import scratch
from jax_gemm.families.split.scratch import operands_of
from jax_gemm.model.device import Device
from jax_gemm.model.elements import ELEMENTS
from jax_gemm.model.plan import Argument, Pointers, Words
from jax_gemm.model.problem import Axis, Problem, operands_of_type

_PLAIN_DEPTH = 256  # from which uncompensated sums err no more than one of XLA's


@functools.lru_cache(maxsize=16)
def of_one_part(problem: Problem, slow: bool) -> Problem:
    """The real product of one part of each operand, with one batch axis."""
    a, b = operands_of(problem)
    (a_line, a_k), (b_line, b_k) = ((x.pitch, 1) if x.k_major else (1, x.pitch) for x in (a, b))
    batch = Axis(problem.batch_size, a.matrices > 1, b.matrices > 1, 1)
    m, n = Axis(a.lines, a_line, 0, b.lines), Axis(b.lines, 0, b_line, 1)
    k = Axis(problem.k_size, a_k, b_k, 0)
    sides = operands_of_type(scratch.part_dtype(slow))
    real = Problem((batch,), m, n, (k,), *sides, "float32", problem.highest, gram=problem.gram)
    epilogue = problem.epilogue if problem.reduces else None  # which changes the tiles' order
    return dataclasses.replace(real, epilogue=epilogue, batch_invariant=problem.batch_invariant)


def has_few_sums(problem: Problem, device: Device) -> bool:
    """Whether a sum in chunks has a result so small that XLA would cut it into very short ones.

    XLA's error then falls, as sqrt(K) over their number, to that of a few roundings.
    """
    tiles = arguments.tile_count(problem, XLA_TILE_SIDE, XLA_TILE_SIDE) // problem.chunks
    return 0 < problem.whole_k < _PLAIN_DEPTH * (device.multiprocessors / tiles) ** 2


def warp_bytes(columns: int) -> int:
    """The scratch of a warp that holds this many columns."""
    return (WARP_ROWS + columns) * scratch.LINE_BYTES


def config(problem: Problem, slow: bool) -> Fields:
    return {
        **strips.config(problem, one_by_one=slow and problem.batch_invariant),
        "In": ELEMENTS[scratch.part_dtype(slow)].kernel_type,
        "kSlow": slow,
        "kEvenColumns": problem.n.size % 2 == 0,
    }


def result_arguments(problem: Problem) -> tuple[Argument, ...]:
    """The kernel's arguments between its operands and its grid."""
    a, b = operands_of(problem)
    layout = (
        *(a.lines, b.lines, problem.k_size, *scratch.strip_counts(problem)),
        *arguments.axis_words([problem.m, problem.n, *copied_batch.counting_axes(problem)]),
    )
    buffers = (a.positions[1], b.positions[1], problem.signature.scratch, problem.position("c"))
    return Pointers(buffers), Words(layout), arguments.epilogue_buffers(problem)
