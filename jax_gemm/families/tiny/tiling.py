"""Lists the tilings of each of `tiny`'s three multipliers, and counts the work in each."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jax_gemm.families.parts.banks import WARP
from jax_gemm.families.tiny.cost import Runs, Tiling
from jax_gemm.families.tiny.runs import Run, runs_of
from jax_gemm.model.device import Device
from jax_gemm.model.elements import HALF_FLOATS
from jax_gemm.model.integers import ceil_div
from jax_gemm.model.problem import Problem

_MAX_SUM_REGISTERS = 64
_MOST_HALF_TILES = 16  # a result of at most this many 8x8 tiles is always left to one warp
_HALF_WARP_GRIDS = ((1, 1), (1, 2), (2, 1), (2, 2), (1, 3), (3, 1), (1, 4), (4, 1))
_WIDE_FLOATS = ("float32", "float64", "complex64", "complex128")


class Blocking(NamedTuple):
    """A configuration of `tiny`."""

    tensor_cores: bool
    tiles: tuple[tuple[str, object], ...]  # the multiplier's constants
    matrices: int  # in one block's run


def ranked(problem: Problem, device: Device) -> dict[Blocking, Tiling]:
    """Each configuration with its tiling, the likely fastest first."""
    # Ranking is slow, and holds for any batch with the same runs, as the kernel does.
    one_matrix = dataclasses.replace(problem, batch=(), indexing=None, epilogue=None)
    return _ranked(one_matrix, runs_of(problem), device)


@functools.lru_cache(maxsize=16)
def _ranked(problem: Problem, runs: Runs, device: Device) -> dict[Blocking, Tiling]:
    options = [
        (Blocking(each.tensor_cores, tuple(each.tiles.items()), count), each)
        for each in tilings(problem, runs, device)
        for count in each.run_lengths(device.shared_bytes)
    ]
    return dict(sorted(options, key=lambda option: option[1].cycles(option[0].matrices)))


def tilings(problem: Problem, runs: Runs, device: Device) -> Iterator[Tiling]:
    yield from _register_tilings(problem, runs)
    if problem.batch_invariant:  # only register tiles add the terms one by one, as simt does
        return
    orders = itertools.starmap(_LaneOrders, itertools.product((False, True), repeat=3))
    if problem.dtype in HALF_FLOATS:
        for order in orders:
            yield from _half_tilings(problem, runs, order)
    elif problem.dtype in _WIDE_FLOATS and device.has_fast_float64:
        # Interleaving fits the tiles more closely. complex128 has twice the time for each mma, and
        # so gains nothing from that.
        forms = (False, True) if problem.dtype == "complex64" else (False,)
        for order, interleaved in itertools.product(orders, forms):
            yield from _double_tilings(problem, runs, order, interleaved)


class _Access(NamedTuple):
    """Where some warps' threads reach into a run with one instruction."""

    matrix: np.ndarray | int
    outer: np.ndarray
    inner: np.ndarray | int
    vector: int

    def wavefronts(self, run: Run) -> float:
        return run.wavefronts(run.offsets(self.matrix, self.outer, self.inner), self.vector)


def _padded(runs: Runs, *accesses: _Access) -> tuple[Runs, list[float]]:
    """Each run padded to suit its access, and the wavefronts that the access then takes."""
    best = [run.best_padding(each.wavefronts) for run, each in zip(runs, accesses, strict=True)]
    a, b, c = (run for run, _ in best)
    return (a, b, c), [wavefronts for _, wavefronts in best]


class _Deal(NamedTuple):
    """How rows or columns are dealt to the threads of a register tiling."""

    threads: int
    vector: int
    share: int  # the rows or columns that one thread takes


def _deals(size: int, widest_vector: int) -> Iterator[_Deal]:
    for threads in sorted({ceil_div(size, share) for share in range(1, 9)}):
        share = ceil_div(size, threads)
        yield _Deal(threads, math.gcd(share, widest_vector), share)


def _register_tilings(problem: Problem, runs: Runs) -> Iterator[Tiling]:
    a, _, c = runs
    m, n = problem.m.size, problem.n.size
    most = _MAX_SUM_REGISTERS // max(1, a.element_bytes // 4)
    row_deals = _deals(m, 1 if a.outer_major else a.widest_vector)
    for rows, columns in itertools.product(row_deals, _deals(n, c.widest_vector)):
        # A much smaller tile than the registers allow only reads its operands more often.
        if min(m * n, 4) <= rows.share * columns.share <= most:
            yield _register_tiling(problem, runs, rows, columns)


def _register_tiling(problem: Problem, runs: Runs, rows: _Deal, columns: _Deal) -> Tiling:
    a, b, _ = runs
    k = problem.k_size
    k_major = [run.widest_vector for run in (a, b) if run.outer_major]
    depth = min(*k_major, 4) if k_major else 1
    threads = rows.threads * columns.threads

    matrix, within = np.divmod(np.arange(4 * WARP), threads)
    row = within // columns.threads * rows.vector
    column = within % columns.threads * columns.vector
    a_vector = depth if a.outer_major else rows.vector
    b_vector = depth if b.outer_major else columns.vector
    padded, wavefronts = _padded(
        runs,
        _Access(matrix, row, 0, a_vector),
        _Access(matrix, column, 0, b_vector),
        _Access(matrix, row, column, columns.vector),
    )
    sums, loaded = rows.share * columns.share, rows.share + columns.share
    accesses = (rows.share * k // a_vector, columns.share * k // b_vector, sums // columns.vector)

    # Complex is four multiplications, and 64-bit arithmetic runs at half rate. float32 and
    # complex64 measure somewhat below their rate.
    per_term = {
        "float32": 1.25,
        "complex64": 5.6,
        "complex128": 8,
        "float64": 2,
        "int64": 4,
        "uint64": 4,
    }
    conversions = loaded * k + sums if a.element_bytes < 4 else 0
    return Tiling(
        padded,
        tensor_cores=False,
        tiles={
            "kRowThreads": rows.threads,
            "kColumnThreads": columns.threads,
            "kRowVector": rows.vector,
            "kColumnVector": columns.vector,
            "kDepthVector": depth,
        },
        threads_per_matrix=threads,
        instructions=sums * k * per_term.get(problem.dtype, 1) + conversions + sum(accesses) + 30,
        wavefronts=float(np.dot(wavefronts, accesses)),
        registers=24
        + round(max(1, a.element_bytes // 4) * (1.2 * sums + 0.55 * loaded * (1 + depth))),
    )


class _LaneOrders(NamedTuple):
    """Which of the axes are blocked: see ffi/kernels/tiny/lane_order.cuh."""

    rows: bool
    columns: bool
    depth: bool

    def config(self) -> dict[str, int]:
        return {
            "kBlockedRows": self.rows,
            "kBlockedColumns": self.columns,
            "kBlockedDepth": self.depth,
        }

    def padded(
        self,
        problem: Problem,
        runs: Runs,
        adjacent: int = 1,
        vectors: tuple[int, int, int] = (1, 1, 1),
        sharing: int = 1,
    ) -> tuple[Runs, list[float]]:
        """The runs, and the wavefronts of one access to each.

        A lane has `adjacent` steps of k, and `sharing` lanes each take a part of one element.
        """
        m, n, k = problem.m.size, problem.n.size, problem.k_size
        group, member = np.divmod(np.arange(WARP), 4)
        row_step = ceil_div(m, 8) if self.rows else 1
        column_step = ceil_div(n, 8 // sharing) if self.columns else 1
        depth_step = ceil_div(k, 4 // sharing) if self.depth else adjacent
        row = np.minimum(group * row_step, m - 1)
        depth = np.minimum(member // sharing * depth_step, k - 1)
        column = np.minimum(group // sharing * column_step, n - 1)
        # Lanes that share an element reach it together, like one lane with a wider access.
        distinct = np.tile(np.arange(0, WARP, sharing), sharing)
        stored = np.minimum(2 // sharing * member * column_step, n - 1)
        return _padded(
            runs,
            _Access(0, row[distinct], depth[distinct], vectors[0]),
            _Access(0, column[distinct], depth[distinct], vectors[1]),
            _Access(0, row, stored, vectors[2]),
        )


def _half_tilings(problem: Problem, runs: Runs, order: _LaneOrders) -> Iterator[Tiling]:
    a, b, _ = runs
    n, k = problem.n.size, problem.k_size
    all_rows, all_columns = ceil_div(problem.m.size, 8), ceil_div(n, 8)
    steps = ceil_div(k, 4) if order.depth else k // 8 * 2 + min(k % 8, 2)
    k_pairs = k % 2 == 0 and steps % 2 == 0
    vectors = (
        2 if k_pairs and a.outer_major else 1,
        2 if k_pairs and b.outer_major else 1,
        2 if n % 2 == 0 and not order.columns else 1,
    )
    padded, wavefronts = order.padded(problem, runs, 2, vectors)
    is_small = all_rows * all_columns <= _MOST_HALF_TILES
    for row_warps, column_warps in [(1, 1)] if is_small else _HALF_WARP_GRIDS:
        rows = min(all_rows, 2 * ceil_div(all_rows, 2 * row_warps))
        columns = ceil_div(all_columns, column_warps)
        accesses = np.array([rows * steps, columns * steps, 2 * rows * columns]) // vectors
        products = ceil_div(rows, 2) * columns * ceil_div(steps, 4)
        yield Tiling(
            padded,
            tensor_cores=True,
            tiles={**order.config(), "kRowWarps": row_warps, "kColumnWarps": column_warps},
            threads_per_matrix=WARP * row_warps * column_warps,
            instructions=float(3 * accesses.sum() + 9.5 * products + 24),
            wavefronts=float(np.dot(wavefronts, accesses)),
            registers=34 + int(accesses.sum()) // 3,
        )


def _double_tilings(
    problem: Problem, runs: Runs, order: _LaneOrders, interleaved: bool
) -> Iterator[Tiling]:
    is_complex = problem.dtype.startswith("complex")
    sharing = 2 if interleaved else 1
    stacking = 2 if is_complex and not interleaved else 1
    padded, wavefronts = order.padded(problem, runs, sharing=sharing)
    all_rows = ceil_div(problem.m.size * stacking, 16)
    all_columns = ceil_div(problem.n.size * sharing, 8)
    steps = ceil_div(problem.k_size * sharing, 4)
    most_tiles = 12 if problem.k_size <= 32 else 8  # a longer sum holds more loads in registers
    most_warps = max(4, ceil_div(max(problem.m.size, problem.n.size), 8))
    for row_warps, column_warps in itertools.product(range(1, most_warps + 1), repeat=2):
        rows, columns = ceil_div(all_rows, row_warps), ceil_div(all_columns, column_warps)
        if (
            rows * row_warps * columns * column_warps > all_rows * all_columns
            or rows * columns > most_tiles
        ):
            continue
        loads = np.array([rows * steps * 2 // stacking, columns * steps])
        stores = rows * columns * (2 if is_complex else 4)
        # In cycles of the scheduler that the warp is on.
        multiplying = 16 * stacking * rows * columns * steps
        split = {"kInterleaved": interleaved, "kRowWarps": row_warps, "kColumnWarps": column_warps}
        yield Tiling(
            padded,
            tensor_cores=True,
            tiles={**order.config(), **split},
            threads_per_matrix=WARP * row_warps * column_warps,
            instructions=float(multiplying + loads.sum() + stores + 28),
            wavefronts=float(np.dot(wavefronts, [*loads / sharing, stores])),
            registers=32 + 8 * rows * columns + 4 * stacking * (rows + columns),
        )
