"""The tiles that cover a result, as the schedulers of both main loops count them."""

import abc
import dataclasses
import functools
import math

from jax_gemm.families.parts import partial_sums, reducing
from jax_gemm.families.parts.source import Fields
from jax_gemm.model.elements import CHUNK_BYTES, is_exact
from jax_gemm.model.integers import ceil_div
from jax_gemm.model.plan import Words
from jax_gemm.model.problem import Axis, Problem

MAX_BATCH_AXES = 3
WARP_ROWS = 16
STAGED_BYTES = WARP_ROWS * (128 + CHUNK_BYTES)  # a warp's scratch in staged_store.cuh
LONG_EPILOGUE = 64  # one that costs more is slow to compile, as it is unrolled for each sum


class TileGrid(abc.ABC):
    """Where a loop has no clusters, each block is one."""

    problem: Problem
    tile_m: int
    tile_n: int
    cluster_m: int
    cluster_n: int
    splits: int  # the parts of each sum. If several, they are `problem`'s outermost axis
    depth_bytes: int  # of one K block

    @property
    @abc.abstractmethod
    def clusters(self) -> int:
        """In the persistent grid."""

    @property
    @abc.abstractmethod
    def most_clusters(self) -> int:
        """That the GPU holds at once."""

    @property
    @abc.abstractmethod
    def column_warps(self) -> int:
        """The warps among which a tile's columns are divided."""

    @property
    def held_tiles(self) -> int:
        """If not 0, a run loads its part of a only for so many tiles, and the stages keep it."""
        return 0

    @functools.cached_property
    def runs(self) -> reducing.Runs:
        """Of a row of cluster tiles. Unless it is reduced, each tile is a run of its own."""
        problem, tile = self.problem, (self.tile_m * self.cluster_m, self.width * self.cluster_n)
        if not problem.reduces:
            return reducing.Runs(ceil_div(problem.n.size, tile[1]), 1)
        return reducing.runs(problem, tile, self.most_clusters, self.column_warps)

    @property
    def slots(self) -> int:
        return self.problem.reduces * self.runs.number * self.column_warps

    def reducing_config(self) -> Fields:
        if not self.problem.reduces:
            return {}
        return reducing.config(self.problem, self.width, self.held_tiles)

    @property
    def width(self) -> int:
        """The columns of the result in one tile."""
        return self.tile_n // (2 if self.problem.is_gated else 1)

    @property
    def b_columns(self) -> int:
        """Those that a tile takes from each b."""
        return self.width * self.problem.spread

    @property
    def depth(self) -> int:
        """The terms in one K block."""
        return self.depth_bytes // self.problem.element_bytes("a")

    @property
    def rows(self) -> int:
        """The rows of cluster tiles. For ragged groups, an estimate: each wastes half a tile."""
        rows, height = self.problem.m.size, self.tile_m * self.cluster_m
        if not self.problem.groups_rows:
            return ceil_div(rows, height)
        groups = min(self.problem.groups, rows)
        return max(groups, ceil_div(rows, height) + groups // 2)

    @property
    def columns(self) -> int:
        """Here and below, a run of tiles counts as one."""
        return self.runs.number

    @property
    def matrix_tiles(self) -> int:
        """The cluster tiles in one matrix. A Gram product leaves out those above the diagonal."""
        if not self.problem.gram:
            return self.rows * self.columns
        width, height = self.tile_n * self.cluster_n, self.tile_m * self.cluster_m
        above = (column * width // height for column in range(self.columns))
        return self.rows * self.columns - sum(above)

    @functools.cached_property
    def cluster_tiles(self) -> int:
        return self.problem.batch_size * self.matrix_tiles

    @property
    def storing_waves(self) -> int:
        """The runs that a block takes, each of which ends in a store."""
        return ceil_div(self.cluster_tiles, self.clusters)

    @property
    def waves(self) -> int:
        return self.storing_waves * self.runs.length

    @functools.cached_property
    def k_blocks(self) -> int:
        """The K blocks in each tile's sum. For a sum over a ragged group, the number to expect."""
        sum_bytes = self.problem.k_size * self.problem.element_bytes("a")
        if self.problem.sums_groups:
            return sum_bytes // (self.depth_bytes * self.problem.groups) + 1
        return ceil_div(sum_bytes, self.depth_bytes * self.splits)

    @property
    def band_rows(self) -> int:
        """The height, in cluster tiles, at which one wave covers a square of the result."""
        if self.problem.reduces:  # the runs of a row of tiles share its part of a
            return 1
        aspect = self.tile_n * self.cluster_n / (self.tile_m * self.cluster_m)
        return max(1, min(self.rows, round(math.sqrt(self.clusters * aspect))))

    def grid_argument(self) -> Words:
        """As DenseGrid has it."""
        tiles = (self.cluster_tiles, self.matrix_tiles, self.rows, self.columns)
        sizes = innermost_first([axis.size for axis in self.problem.batch], 1)
        return Words((*tiles, self.band_rows, self.k_blocks, *sizes))


def innermost_first(of_batch_axes: list[int], absent: int) -> list[int]:
    return [*of_batch_axes[::-1], *[absent] * (MAX_BATCH_AXES - len(of_batch_axes))]


def result_alignment(problem: Problem) -> int:
    """The elements that every row of the result starts and ends on a multiple of."""
    return math.gcd(CHUNK_BYTES, problem.n.size, *(axis.c for axis in (problem.m, *problem.batch)))


def may_share_sums(problem: Problem) -> bool:
    """Whether several blocks may each take a part of one sum."""
    has_no_axis = problem.grouping or len(problem.batch) == MAX_BATCH_AXES
    is_one_sum = problem.batch_invariant or is_exact(problem.dtype)
    # The pass that adds the parts can apply an epilogue of one product. That is worth a kernel of
    # its own only for codes, whose scales are often an epilogue.
    keeps_epilogue = problem.is_gated or (problem.epilogue and not problem.has_narrow_operand)
    return not (is_one_sum or has_no_axis or keeps_epilogue)


@functools.lru_cache(maxsize=16)
def in_parts(problem: Problem, splits: int) -> Problem:
    """The problem with partial results as its outermost axis."""
    batch = (Axis(splits, 0, 0, problem.outputs), *problem.batch)
    return dataclasses.replace(partial_sums.unrounded(problem), batch=batch)


def soft_max(first: float, second: float, power: int) -> float:
    return float((first**power + second**power) ** (1 / power))
