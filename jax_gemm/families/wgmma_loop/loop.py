"""Launches a kernel that is built on the Hopper main loop and its dense scheduler."""

from collections.abc import Sequence

from jax_gemm.families.parts import widening
from jax_gemm.families.parts.source import Fields
from jax_gemm.families.wgmma_loop import layout
from jax_gemm.families.wgmma_loop.instruction import wgmma_struct
from jax_gemm.families.wgmma_loop.tiling import Tiling
from jax_gemm.families.wgmma_loop.widening_tiling import WideningTiling
from jax_gemm.model.device import Device
from jax_gemm.model.plan import Argument, Kernel, Launch
from jax_gemm.model.problem import Buffer

CAPABILITY = 90  # exactly: later architectures dropped wgmma
ARCHITECTURE = "sm_90a"
_THREADS = 3 * 128


def refusal(device: Device) -> str | None:
    if device.capability != CAPABILITY:
        return f"it needs a Hopper GPU (sm_90), not {device.name}"
    return None


def config(tiling: Tiling) -> Fields:
    problem = tiling.problem

    def batch_mask(buffer: Buffer) -> int:
        if problem.sums_groups:
            return 1  # the window
        return sum(1 << bit for bit, axis in enumerate(problem.batch[::-1]) if axis.stride(buffer))

    return {
        "kTileM": tiling.tile_m,
        "kTileN": tiling.tile_n,
        "kDepthBytes": tiling.depth_bytes,
        "kSteps": tiling.steps,
        "kPingPong": tiling.ping_pong,
        "kLead": tiling.lead,
        "kParts": tiling.parts,
        "kPartialSums": tiling.splits > 1,
        "kStages": tiling.stages,
        "kClusterM": tiling.cluster_m,
        "kClusterN": tiling.cluster_n,
        "kSharedBytes": tiling.shared_bytes,
        "kAKMajor": layout.is_k_major(problem, "a"),
        "kBKMajor": layout.is_k_major(problem, "b"),
        "kBatchAxes": len(problem.batch),
        "kABatchMask": batch_mask("a"),
        "kBBatchMask": batch_mask("b"),
        "Wgmma": "TileWgmma",
        **widening.config(problem),
        **tiling.reducing_config(),
        **({"In": "u8", "kScalesByBox": tiling.scales_by_box} if problem.multiplies_codes else {}),
        **({"kStepsARound": tiling.steps_a_round} if isinstance(tiling, WideningTiling) else {}),
    }


def preamble(tiling: Tiling) -> str:
    problem = tiling.problem
    if problem.widens_codes:
        return wgmma_struct([problem.dtype] * 2, tiling.tile_m, None, True)
    majors = layout.is_k_major(problem, "a"), layout.is_k_major(problem, "b")
    codes = [x.narrow.dtype for x in (problem.a, problem.b) if x.narrow]
    dtypes = codes if problem.multiplies_codes else [problem.dtype] * 2
    return wgmma_struct(dtypes, tiling.tile_n, *majors)


def launch(tiling: Tiling, source: str, arguments: Sequence[Argument]) -> Launch:
    """The kernel takes the scheduler's grid after `arguments`."""
    return Launch(
        Kernel(source, ARCHITECTURE),
        CAPABILITY,
        (*arguments, tiling.grid_argument()),
        blocks=tiling.clusters * tiling.cluster,
        threads=_THREADS,
        cluster=tiling.cluster,
        shared_bytes=tiling.shared_bytes,
    )
