"""Lists the ways in which `tiny` can share a run of matrices among threads, and scores them.

Memory sets the kernel's speed unless the arithmetic gets in its way, so the score estimates the
multiprocessor cycles that the arithmetic takes for one matrix.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import numpy as np

from jax_gemm.elements import ELEMENTS, HALF_FLOATS
from jax_gemm.implementations.source import Fields
from jax_gemm.implementations.tiny_runs import WARP, Run
from jax_gemm.problem import Problem, ceil_div

Runs = tuple[Run, Run, Run]

THREADS = 128
RUN_BYTES = 16 * 1024
_MAX_SUM_REGISTERS = 64
_SCHEDULERS = 4
_SECTOR_BYTES = 32


@dataclasses.dataclass(frozen=True)
class Tiling:
    runs: Runs
    tensor_cores: bool
    tiles: Fields
    threads_per_matrix: int
    instructions: float  # that one thread runs for its part of a matrix
    wavefronts: float  # that its warp spends in shared memory meanwhile
    matrices: int = 1
    threads: int = THREADS

    def sized(self, run_bytes: int = RUN_BYTES, threads: int = THREADS) -> "Tiling":
        """With a run of about `run_bytes` that fills whole warps and whole memory sectors."""
        streamed = [run for run in self.runs if not run.shared] or self.runs
        footprint = sum(run.matrix_pitch * run.element_bytes for run in streamed)
        most = max(1, round(run_bytes / footprint))

        def waste(count: int) -> float:
            busy = count * self.threads_per_matrix
            lanes = ceil_div(busy, WARP) * WARP / busy
            rounds = ceil_div(busy, threads) * threads / busy
            split = sum(count * run.matrix_bytes % _SECTOR_BYTES > 0 for run in streamed)
            return lanes + 0.1 * rounds + 0.05 * split + 0.3 * abs(math.log(count / most))

        counts = range(ceil_div(2 * most, 3), most + most // 3 + 2)
        step = max(1, 2 ** int(math.log2(most)) // 8)
        best = min((count for count in counts if count % step == 0), key=waste)
        return dataclasses.replace(self, matrices=best, threads=threads)

    @property
    def shared_bytes(self) -> int:
        return sum(run.bytes_held(self.matrices) for run in self.runs)

    @property
    def cycles(self) -> float:
        busy = self.matrices * self.threads_per_matrix
        warps = ceil_div(busy, WARP)
        throughput = math.hypot(self.instructions / _SCHEDULERS, self.wavefronts) * warps
        # While a block computes, its shared memory has no loads in flight.
        serial = 2 * self.instructions * ceil_div(busy, self.threads)
        waiting = (2000 + serial) * self.shared_bytes / (227 * 1024)
        return math.hypot(throughput, waiting) / self.matrices


def best_tiling(problem: Problem) -> Tiling:
    return min((tiling.sized() for tiling in tilings(problem)), key=lambda tiling: tiling.cycles)


def tilings(problem: Problem) -> Iterator[Tiling]:
    runs = (Run.of(problem, "a"), Run.of(problem, "b"), Run.of(problem, "c"))
    yield from _register_tilings(problem, runs)
    if problem.dtype in HALF_FLOATS:
        yield from _warp_tilings(problem, runs)


def _deals(size: int, widest_vector: int) -> Iterator[tuple[int, int, int]]:
    """(threads, vector, elements a thread) for each useful way to deal out `size` elements."""
    for threads in sorted({ceil_div(size, share) for share in range(1, 9)}):
        share = ceil_div(size, threads)
        yield threads, math.gcd(share, widest_vector), share


def _register_tilings(problem: Problem, runs: Runs) -> Iterator[Tiling]:
    a, b, c = runs
    m, n, k = problem.m.size, problem.n.size, problem.k_size
    sum_registers = max(1, ELEMENTS[problem.dtype].bytes // 4)
    row_deals = _deals(m, 1 if a.outer_major else a.widest_vector)
    column_deals = _deals(n, c.widest_vector)
    for rows, columns in itertools.product(row_deals, column_deals):
        sums = rows[2] * columns[2]
        # A much smaller tile than the registers allow only reads its operands more often.
        if min(m * n, 4) <= sums <= _MAX_SUM_REGISTERS // sum_registers:
            yield _register_tiling(problem, runs, rows, columns, k)


def _register_tiling(
    problem: Problem,
    runs: Runs,
    rows: tuple[int, int, int],
    columns: tuple[int, int, int],
    k: int,
) -> Tiling:
    row_threads, row_vector, tile_m = rows
    column_threads, column_vector, tile_n = columns
    k_major = [run.widest_vector for run in runs[:2] if run.outer_major]
    depth = min(*k_major, 4) if k_major else 1

    matrix, within = np.divmod(np.arange(4 * WARP), row_threads * column_threads)
    row = within // column_threads * row_vector
    column = within % column_threads * column_vector

    def access(
        run: Run, outer: np.ndarray, inner: np.ndarray | int, vector: int, elements: int
    ) -> tuple[Run, float, int]:
        padded, each = run.best_padding(
            lambda run: run.wavefronts(run.offsets(matrix, outer, inner), vector)
        )
        return padded, each * (elements // vector), elements // vector

    a, b, c = runs
    padded, wavefronts, accesses = zip(
        access(a, row, 0, depth if a.outer_major else row_vector, tile_m * k),
        access(b, column, 0, depth if b.outer_major else column_vector, tile_n * k),
        access(c, row, column, column_vector, tile_m * tile_n),
        strict=True,
    )
    # Complex is four multiplications, and 64-bit arithmetic runs at half rate.
    per_term = {"complex64": 4, "complex128": 8, "float64": 2, "int64": 4, "uint64": 4}
    arithmetic = tile_m * tile_n * k * per_term.get(problem.dtype, 1)
    conversions = (tile_m + tile_n) * k + tile_m * tile_n if a.element_bytes < 4 else 0
    tiles = {
        "kRowThreads": row_threads,
        "kColumnThreads": column_threads,
        "kRowVector": row_vector,
        "kColumnVector": column_vector,
        "kDepthVector": depth,
    }
    instructions = arithmetic + conversions + sum(accesses) + 30
    return Tiling(padded, False, tiles, row_threads * column_threads, instructions, sum(wavefronts))


def _warp_tilings(problem: Problem, runs: Runs) -> Iterator[Tiling]:
    for blocked in itertools.product((False, True), repeat=3):
        yield _warp_tiling(problem, runs, *blocked)


def _warp_tiling(
    problem: Problem, runs: Runs, blocked_rows: bool, blocked_columns: bool, blocked_depth: bool
) -> Tiling:
    m, n, k = problem.m.size, problem.n.size, problem.k_size
    row_slots, column_slots = ceil_div(m, 8), ceil_div(n, 8)
    depth_slots = ceil_div(k, 4) if blocked_depth else k // 8 * 2 + min(k % 8, 2)

    group, member = np.divmod(np.arange(WARP), 4)
    row = np.minimum(group * (row_slots if blocked_rows else 1), m - 1)
    column_step = column_slots if blocked_columns else 1
    depth = np.minimum(member * (depth_slots if blocked_depth else 2), k - 1)

    def access(
        run: Run, outer: np.ndarray, inner: np.ndarray, paired: bool, elements: int
    ) -> tuple[Run, float, int]:
        vector = 2 if paired else 1
        padded, each = run.best_padding(
            lambda run: run.wavefronts(run.offsets(0 * outer, outer, inner), vector)
        )
        return padded, each * (elements // vector), elements // vector

    a, b, c = runs
    k_pairs = k % 2 == 0 and depth_slots % 2 == 0
    b_column = np.minimum(group * column_step, n - 1)
    c_column = np.minimum(2 * member * column_step, n - 1)
    padded, wavefronts, accesses = zip(
        access(a, row, depth, k_pairs and a.outer_major, row_slots * depth_slots),
        access(b, b_column, depth, k_pairs and b.outer_major, column_slots * depth_slots),
        access(c, row, c_column, n % 2 == 0 and not blocked_columns, 2 * row_slots * column_slots),
        strict=True,
    )
    products = ceil_div(row_slots, 2) * column_slots * ceil_div(depth_slots, 4)
    tiles = {
        "kBlockedRows": blocked_rows,
        "kBlockedColumns": blocked_columns,
        "kBlockedDepth": blocked_depth,
    }
    instructions = 2.5 * sum(accesses) + 8 * products + 20
    return Tiling(padded, True, tiles, WARP, instructions, sum(wavefronts))
