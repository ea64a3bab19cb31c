"""Launches a kernel that is built on the mma main loop."""

from collections.abc import Sequence

from jax_gemm.families.mma_loop import layout
from jax_gemm.families.mma_loop.tiling import Tiling
from jax_gemm.families.parts import widening
from jax_gemm.families.parts.source import Fields
from jax_gemm.model.plan import Argument, Kernel, Launch

PREAMBLE = "#define MMA_LOOP"


def lines(alignment: int, has_whole_pieces: bool) -> Fields:
    """As PanelCopier asks."""
    return {"kAlignment": alignment, "kWholePieces": has_whole_pieces}


def config(tiling: Tiling) -> Fields:
    problem = tiling.problem
    return {
        "SumBits": "u64" if problem.dtype == "float64" else "u32",
        "kTileM": tiling.tile_m,
        "kTileN": tiling.tile_n,
        "kWarpM": tiling.warp_m,
        "kDepthBytes": tiling.depth_bytes,
        "kStages": tiling.stages,
        "kSharedBytes": tiling.shared_bytes,
        "kResidentBlocks": tiling.resident_blocks,
        "kClusterM": tiling.cluster_m,
        "kClusterN": tiling.cluster_n,
        "kParts": tiling.parts,
        "kShortChains": tiling.short_chains,
        "kCompensated": tiling.compensated,
        "kEightRows": problem.dtype == "float64" and tiling.device.capability < 90,
        "kPartialSums": tiling.splits > 1,
        "kAKMajor": layout.is_k_major(problem, "a"),
        "kBKMajor": layout.is_k_major(problem, "b"),
        "ALines": lines(layout.alignment(problem, "a"), layout.has_whole_pieces(problem, "a")),
        "BLines": lines(layout.alignment(problem, "b"), layout.has_whole_pieces(problem, "b")),
        "kBatchAxes": len(problem.batch),
        **widening.config(problem),
        **tiling.reducing_config(),
    }


def launch(tiling: Tiling, source: str, arguments: Sequence[Argument]) -> Launch:
    """The kernel takes the scheduler's grid after `arguments`."""
    return Launch(
        Kernel(source, tiling.device.architecture),
        tiling.device.compiled_for,
        (*arguments, tiling.grid_argument()),
        blocks=tiling.clusters,
        threads=32 * tiling.warps,
        shared_bytes=tiling.shared_bytes,
    )
