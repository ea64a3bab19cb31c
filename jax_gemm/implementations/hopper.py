"""16-bit floats, 8-bit integers, bools and TF32 Gram products on Hopper's tensor cores."""

from jax_gemm.device import Device
from jax_gemm.elements import BYTE_TYPES, HALF_FLOATS
from jax_gemm.implementations import arguments, hopper_loop, partial_sums, staging, xla_speed
from jax_gemm.implementations import hopper_layout as layout
from jax_gemm.implementations.hopper_tiling import BOX_SIDE, WARP_ROWS, Tiling, best_tiling
from jax_gemm.implementations.source import kernel_source
from jax_gemm.plan import Launch, Passes, Plan, Pointer, Words
from jax_gemm.problem import Problem

_REPACKED_BYTES_A_SECOND = 0.5e12


def refusal(problem: Problem, device: Device) -> str | None:
    if cause := hopper_loop.refusal(device):
        return cause
    # Other TF32 products are no faster than XLA's. These come out symmetric with no second pass.
    is_tf32_gram = problem.gram and problem.dtype == "float32" and not problem.highest
    if problem.dtype not in (*HALF_FLOATS, *BYTE_TYPES) and not is_tf32_gram:
        return f"it takes 16-bit floats, 8-bit integers and bools, not {problem.dtype}"
    if problem.indexing:
        return "it takes no indices"
    staged, _ = layout.stage(problem)
    if len(staged.batch) > layout.MAX_BATCH_AXES:
        return f"its batch does not reduce to {layout.MAX_BATCH_AXES} axes"
    return arguments.extent_refusal(staged, BOX_SIDE)


def reads_in_place(problem: Problem, device: Device) -> bool:
    return refusal(problem, device) is None and not layout.stage(problem)[1]


def advantage(problem: Problem, device: Device) -> str | None:
    if problem.gram and problem.dtype not in BYTE_TYPES:
        return _gram_advantage(problem)
    if problem.dtype in HALF_FLOATS:
        return (
            _unaligned_advantage(problem)
            or _addend_advantage(problem)
            or _few_rows_advantage(problem)
        )
    staged, repacks = layout.stage(problem)
    tiling = best_tiling(staged, device, layout.is_mappable(staged, "c"))
    copied = staging.copied_bytes(staged, repacks)
    seconds = (
        xla_speed.LAUNCH_SECONDS * (1 + len(repacks)) + tiling.cycles / hopper_loop.CYCLES_A_SECOND
    )
    if xla_speed.is_slower_than(seconds + copied / _REPACKED_BYTES_A_SECOND, problem, device):
        return "XLA does not use the tensor cores for these integer types"
    return None


def _gram_advantage(problem: Problem) -> str | None:
    copies = bool(layout.stage(problem)[1])
    if problem.m.size >= (1024 if copies else 33):
        return "XLA would compute both triangles, and then mirror one"
    return None


def _few_rows_advantage(problem: Problem) -> str | None:
    few, many = sorted((problem.m.size, problem.n.size))
    is_large = min(many, problem.k_size) >= 2048 and many * problem.k_size >= 2**25
    if 32 < few <= 64 and is_large and not problem.batch and not layout.stage(problem)[1]:
        return "with this many rows, XLA reads the large operand below the speed of memory"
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
    tiling = best_tiling(problem, device, layout.is_mappable(problem, "c"))
    call: Launch | Passes
    if tiling.splits == 1:
        call = launch(tiling, problem.position("c"))
    else:
        product = launch(tiling, problem.scratch_position)
        call = partial_sums.added_up(product, problem, device, tiling.splits)
    return Plan(call, str(tiling), repacks, hermitian=True)


def launch(tiling: Tiling, target: int) -> Launch:
    """`target` is the position of the buffer that it stores to."""
    problem, aligned = tiling.problem, tiling.aligned_result
    result_map = layout.tensor_map(problem, "c", WARP_ROWS)._replace(buffer=target)
    batch_strides = [axis.c for axis in problem.batch[::-1]]
    batch_strides += [0] * (layout.MAX_BATCH_AXES - len(batch_strides))
    config = {
        **hopper_loop.config(tiling),
        "kAlignedRows": aligned,
        "kAlignedPairs": aligned and problem.n.size % 2 == 0 and problem.element_bytes("c") > 1,
    }
    preamble = f"#define ALIGNED_RESULT {int(aligned)}\n{hopper_loop.preamble(tiling)}"
    return hopper_loop.launch(
        tiling,
        kernel_source("hopper.cuh", problem, config, preamble),
        (
            layout.tensor_map(problem, "a", BOX_SIDE),
            layout.tensor_map(problem, "b", BOX_SIDE),
            *([result_map] if aligned else []),
            Pointer(target),
            Words((problem.m.size, problem.n.size, problem.m.c, *batch_strides)),
            arguments.scaling_operands(problem),
        ),
    )
