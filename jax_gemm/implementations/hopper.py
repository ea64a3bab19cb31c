"""16-bit floats, 8-bit integers and bools on Hopper's tensor cores, with 32-bit sums."""

from collections.abc import Mapping

from jax_gemm.device import Device
from jax_gemm.elements import BYTE_TYPES, HALF_FLOATS
from jax_gemm.implementations import arguments, xla_speed
from jax_gemm.implementations import hopper_layout as layout
from jax_gemm.implementations.hopper_tiling import BOX_SIDE, WARP_ROWS, Tiling, best_tiling
from jax_gemm.implementations.source import kernel_source
from jax_gemm.implementations.wgmma import wgmma_struct
from jax_gemm.plan import Kernel, Launch, Plan, Pointer, Repack, TensorMap, Words
from jax_gemm.problem import BUFFERS, Buffer, Problem

CAPABILITY = 90  # exactly: later architectures dropped wgmma

_THREADS = 3 * 128
_CYCLES_A_SECOND = 1.7e9
_REPACKED_BYTES_A_SECOND = 0.5e12


def refusal(problem: Problem, device: Device) -> str | None:
    if device.capability != CAPABILITY:
        return f"it needs a Hopper GPU (sm_90), not {device.name}"
    if problem.dtype not in (*HALF_FLOATS, *BYTE_TYPES):
        return f"it takes 16-bit floats, 8-bit integers and bools, not {problem.dtype}"
    if problem.indexing:
        return "it takes no indices"
    staged, _ = layout.stage(problem)
    if len(staged.batch) > layout.MAX_BATCH_AXES:
        return f"its batch does not reduce to {layout.MAX_BATCH_AXES} axes"
    return arguments.extent_refusal(staged, BOX_SIDE)


def advantage(problem: Problem, device: Device) -> str | None:
    if problem.dtype in HALF_FLOATS:
        return _unaligned_advantage(problem) or _addend_advantage(problem)
    staged, repacks = layout.stage(problem)
    tiling = best_tiling(staged, device, layout.is_mappable(staged, "c"))
    copied = sum(staged.buffer_bytes(x) for x in BUFFERS if staged.position(x) in repacks)
    seconds = xla_speed.LAUNCH_SECONDS * (1 + len(repacks)) + tiling.cycles / _CYCLES_A_SECOND
    if xla_speed.is_slower_than(seconds + copied / _REPACKED_BYTES_A_SECOND, problem, device):
        return "XLA does not use the tensor cores for these integer types"
    return None


def _addend_advantage(problem: Problem) -> str | None:
    """In place, cuBLAS is as fast. But it would first copy an addend that has to be kept."""
    scaling = problem.scaling
    keeps_addend = scaling and scaling.has_addend and not scaling.in_place
    fills_the_gpu = (
        problem.buffer_bytes("c") >= 2 << 20 and min(problem.m.size, problem.n.size) >= 64
    )
    if keeps_addend and fills_the_gpu and not layout.stage(problem)[1]:
        return "XLA would scale and add in another pass over the result"
    return None


def _unaligned_advantage(problem: Problem) -> str | None:
    """On aligned rows XLA is as fast as we are, and can fuse. On others it cannot use TMA."""
    staged, repacks = layout.stage(problem)
    m, n, k = staged.m.size, staged.n.size, staged.k_size
    outputs = staged.batch_size * m * n
    # Padding must be a small part of the work, and the tiles must fill the GPU if K is long.
    large = min(m, n) >= 256 and k >= 128 and outputs * k >= 2**27
    if not large or (outputs < 2**20 and k > 8 * min(m, n)) or staged.position("c") in repacks:
        return None
    unaligned = [repack.line_length for repack in repacks.values() if repack.line_length % 8]
    if len(unaligned) == 2 or any(length % 2 for length in unaligned):
        return "XLA is well below the hardware limit on operands with unaligned rows"
    if n % 2 and k <= 1024:
        return "XLA is slower to store a result with unaligned rows"
    return None


def plan(problem: Problem, device: Device) -> Plan:
    problem, repacks = layout.stage(problem)
    return plan_tiling(best_tiling(problem, device, layout.is_mappable(problem, "c")), repacks)


def plan_tiling(tiling: Tiling, repacks: Mapping[int, Repack]) -> Plan:
    problem = tiling.problem
    batch = problem.batch[::-1]
    unused = layout.MAX_BATCH_AXES - len(batch)

    result: TensorMap | Pointer = Pointer(problem.position("c"))
    if tiling.aligned_result:
        result = layout.tensor_map(problem, "c", WARP_ROWS)
    strides = (problem.m.c, *(axis.c for axis in batch), *[0] * unused)
    grid = (tiling.cluster_tiles, tiling.rows, tiling.columns, tiling.band_rows, tiling.k_blocks)

    launch = Launch(
        Kernel(_source(tiling), "sm_90a"),
        tiling.device.capability,
        (
            layout.tensor_map(problem, "a", BOX_SIDE),
            layout.tensor_map(problem, "b", BOX_SIDE),
            result,
            Words((problem.m.size, problem.n.size, *strides)),
            arguments.scaling_operands(problem),
            Words((*grid, *(axis.size for axis in batch), *[1] * unused)),
        ),
        blocks=tiling.clusters * tiling.cluster,
        threads=_THREADS,
        cluster=tiling.cluster,
        shared_bytes=tiling.shared_bytes,
    )
    turns = " in ping-pong" if tiling.ping_pong else ""
    summary = (
        f"{tiling.tile_m}x{tiling.tile_n} tiles{turns}, {tiling.stages} stages, "
        f"{tiling.cluster_m}x{tiling.cluster_n} clusters"
    )
    return Plan(launch, summary, repacks)


def _source(tiling: Tiling) -> str:
    problem = tiling.problem
    a_k_major, b_k_major = layout.is_k_major(problem, "a"), layout.is_k_major(problem, "b")

    def batch_mask(buffer: Buffer) -> int:
        return sum(1 << bit for bit, axis in enumerate(problem.batch[::-1]) if axis.stride(buffer))

    config: dict[str, int | str] = {
        "kTileM": tiling.tile_m,
        "kTileN": tiling.tile_n,
        "kPingPong": tiling.ping_pong,
        "kStages": tiling.stages,
        "kClusterM": tiling.cluster_m,
        "kClusterN": tiling.cluster_n,
        "kSharedBytes": tiling.shared_bytes,
        "kAlignedPairs": tiling.aligned_result
        and problem.n.size % 2 == 0
        and problem.element_bytes("c") > 1,
        "kAKMajor": a_k_major,
        "kBKMajor": b_k_major,
        "kBatchAxes": len(problem.batch),
        "kABatchMask": batch_mask("a"),
        "kBBatchMask": batch_mask("b"),
        "Wgmma": "TileWgmma",
    }
    preamble = f"#define ALIGNED_RESULT {int(tiling.aligned_result)}\n" + wgmma_struct(
        problem.dtype, tiling.tile_n, a_k_major, b_k_major
    )
    return kernel_source("hopper.cuh", problem, config, preamble)
