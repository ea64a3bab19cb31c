"""What `hopper` and `mma` share: the products that ffi/kernels/loops/product.cuh can run."""

from collections.abc import Callable, Mapping

from jax_gemm.families.parts import arguments, estimates, partial_sums, reducing, staging, widening
from jax_gemm.families.parts.estimates import Work
from jax_gemm.families.parts.source import Fields
from jax_gemm.families.parts.tile_grid import MAX_BATCH_AXES, innermost_first, result_alignment
from jax_gemm.model.device import Device
from jax_gemm.model.elements import CHUNK_BYTES, STORED
from jax_gemm.model.integers import ceil_div
from jax_gemm.model.plan import Argument, Launch, Passes, Repack, Words
from jax_gemm.model.problem import Buffer, Feature, Problem

FEATURES = {
    Feature.SCALING,
    Feature.GRAM,
    Feature.INDICES,
    Feature.SUMMED_PAIRS,
    Feature.GROUPS,
    Feature.CHOSEN_ROWS,
    Feature.EPILOGUE,
    Feature.REDUCTION,
    Feature.GATE,
    Feature.INVARIANCE,
    Feature.NARROW_OPERAND,
    Feature.FP8_RESULT,
}
_LEAST_SIDE = 64
_LONGEST_GATHERED_ROW = 2**27  # so that its bytes count in 32 bits


def refusal(staged: Problem, repacks: Mapping[int, Repack], least_depth: int) -> str | None:
    """`least_depth` is the fewest terms that one of the loop's K blocks has."""
    blocks = staged.pairs * ceil_div(staged.k_size, least_depth)
    if staged.sums_pairs and blocks > arguments.MAX_EXTENT:
        return "its sums over pairs are too long"
    if len(staged.batch) > MAX_BATCH_AXES:
        return f"its batch does not reduce to {MAX_BATCH_AXES} axes"
    cause = reducing.refusal(staged) or _epilogue_refusal(staged, repacks)
    cause = cause or _rows_refusal(staged, repacks)
    return cause or arguments.extent_refusal(staged, _LEAST_SIDE)


def _epilogue_refusal(staged: Problem, repacks: Mapping[int, Repack]) -> str | None:
    if (epilogue := staged.epilogue) is None:
        return None
    dtypes = [staged.dtype, *epilogue.result_dtypes, *(x.dtype for x in epilogue.operands)]
    if max(STORED[dtype].bytes for dtype in dtypes) > 4:
        return "its epilogue takes and gives at most 32 bits"
    if cause := staging.epilogue_refusal(staged, repacks) or arguments.broadcast_refusal(staged):
        return cause
    if epilogue.is_gated and (staged.b.position == 0 or staged.position("b") in repacks):
        return "it reads a second b only in place, and along the result's rows"
    return None


def _rows_refusal(staged: Problem, repacks: Mapping[int, Repack]) -> str | None:
    def is_in_chunks(length: int, buffer: Buffer) -> bool:
        return length * staged.stored_bits(buffer) % (8 * CHUNK_BYTES) == 0

    if (gather := staged.gather) is not None:
        length, _ = gathered_rows(staged)
        is_whole = is_in_chunks(length, gather.buffer) and length <= _LONGEST_GATHERED_ROW
        if staged.position(gather.buffer) in repacks or not is_whole:
            return f"it gathers only rows that are contiguous, in pieces of {CHUNK_BYTES} bytes"
    if staged.permutes and not is_in_chunks(staged.n.size, "c"):
        return f"it permutes only rows that are in pieces of {CHUNK_BYTES} bytes"
    if staged.pairing and not is_in_chunks(staged.n.size, "b"):
        return f"two products that share a b must each have pieces of {CHUNK_BYTES} bytes of a row"
    return None


def gathered_rows(problem: Problem) -> tuple[int, int]:
    """The elements in each row that is gathered, and its bytes."""
    assert problem.gather is not None
    buffer = problem.gather.buffer
    length = problem.outer(buffer).size if problem.sums_groups else problem.k_size
    return length, length * problem.element_bytes(buffer)


def copies(staged: Problem, repacks: Mapping[int, Repack]) -> list[Work]:
    return [*estimates.copies(staged, repacks), *widening.factor_copies(staged)]


def epilogue_traffic(problem: Problem) -> list[Work]:
    """An epilogue's further operands and results. A loop's cycles hold its instructions."""
    if not (further := estimates.epilogue_bytes(problem)):
        return []
    # Further results are stored while the next tile is multiplied.
    stored = estimates.further_result_bytes(problem)
    return [Work("epilogue", {"bytes": 0.75 * (further - stored) + 0.25 * stored})]


def staged_store_config(problem: Problem) -> Fields:
    alignment = result_alignment(problem)
    is_aligned = alignment * problem.element_bytes("c") >= CHUNK_BYTES
    return {"kResultAlignment": alignment, "kAlignedRows": is_aligned}


def result_arguments(problem: Problem, target: int) -> tuple[Argument, ...]:
    """The kernel's arguments between its operands and its grid. It stores to buffer `target`."""
    batch_strides = innermost_first([axis.c for axis in problem.batch], 0)
    return (
        arguments.epilogue_buffers(problem, target),
        Words((problem.m.size, problem.n.size, problem.m.c, *batch_strides)),
        arguments.indices(problem),
    )


def call(
    problem: Problem, device: Device, splits: int, storing_to: Callable[[int], Launch]
) -> Launch | Passes:
    """The product's launch, and then the sum of its partial results if it has any."""
    if splits == 1:
        return storing_to(problem.position("c"))
    return partial_sums.added_up(storing_to(problem.signature.scratch), problem, device, splits)
