"""The kernel arguments that several implementations share: see ffi/kernels/common/."""

import itertools
from collections.abc import Iterable

from jax_gemm.model.integers import ceil_div
from jax_gemm.model.plan import Pointer, Pointers
from jax_gemm.model.problem import BUFFERS, Axis, Problem

# Kernels count rows, columns and k in 32 bits, and a tile may overhang the edge.
MAX_EXTENT = 2**31 - 1024


def matrix_pointers(problem: Problem) -> tuple[Pointer, ...]:
    return tuple(Pointer(problem.position(buffer)) for buffer in BUFFERS)


def scaling_operands(problem: Problem) -> Pointers:
    given = problem.signature.broadcasts if problem.scaling else ()
    return Pointers((*given, None, None, None)[:3])


def epilogue_buffers(problem: Problem, target: int | None = None) -> Pointers:
    """`target` is the position of the buffer that takes the first result's place, if one does."""
    first, *others = problem.signature.results
    scales = problem.signature.a_factors if problem.scales_rows else ()
    return Pointers((target or first, *others, *(problem.signature.broadcasts or [None]), *scales))


def gate_position(problem: Problem) -> int | None:
    return problem.position("b") if problem.pairing else problem.signature.gate


def gate_factors(problem: Problem) -> tuple[int, ...]:
    return problem.signature.b_factors if problem.pairing else problem.signature.gate_factors


def indices(problem: Problem) -> Pointers:
    call = problem.signature
    return Pointers((call.a_indices, call.b_indices, call.starts))


def axis_words(axes: Iterable[Axis]) -> tuple[int, ...]:
    return tuple(itertools.chain(*axes))


def tile_grid(problem: Problem, tile_m: int, tile_n: int) -> tuple[int, int]:
    """Each group may add a row of tiles, as may the rows before and after all groups."""
    spare = problem.groups + 2 if problem.groups_rows else 0
    return ceil_div(problem.m.size, tile_m) + spare, ceil_div(problem.n.size, tile_n)


def tile_count(problem: Problem, tile_m: int, tile_n: int) -> int:
    rows, columns = tile_grid(problem, tile_m, tile_n)
    return problem.batch_size * rows * columns


def broadcast_refusal(problem: Problem) -> str | None:
    """For a kernel that finds an epilogue's operand once for a row, and then steps along it."""
    operands = problem.epilogue.operands if problem.epilogue else ()
    if any(x.walk[-1][0] % problem.n.size for x in operands if not x.is_scalar):
        return "an operand of the epilogue is broadcast along only a part of each row"
    return None


def extent_refusal(problem: Problem, tile_side: int) -> str | None:
    tiles = tile_count(problem, tile_side, problem.n.size if problem.reduces else tile_side)
    if max(problem.m.size, problem.n.size, problem.k_size, tiles) > MAX_EXTENT:
        return f"M, N, K and the number of tiles must each be at most {MAX_EXTENT}"
    return None
