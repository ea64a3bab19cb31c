"""Long sums that several blocks share: each stores a partial result, and a last pass adds them."""

import dataclasses

from jax_gemm.families.parts import arguments
from jax_gemm.families.parts.source import kernel_source
from jax_gemm.model.device import Device
from jax_gemm.model.elements import HALF_FLOATS
from jax_gemm.model.integers import ceil_div, power_of_two_at_most, round_up
from jax_gemm.model.plan import Kernel, Launch, Passes, Pointer, Words
from jax_gemm.model.problem import Axis, Problem

_THREADS = 256
_CHUNK_MULTIPLE = 128  # whole K blocks, and as aligned as the sum is
_SUM_TYPES = {
    **dict.fromkeys(HALF_FLOATS, "float32"),
    **dict.fromkeys(("int8", "uint8", "int16", "uint16"), "int32"),
}


def unrounded(problem: Problem) -> Problem:
    """The problem that has a partial result as its result."""
    wide = _SUM_TYPES.get(problem.dtype, problem.dtype)
    return dataclasses.replace(problem, out_dtype=wide, scaling=None, epilogue=None)


def in_chunks(problem: Problem, most: int) -> Problem:
    """With each chunk of its one summed axis as a product of its own, outermost in the batch."""
    (k,) = problem.k
    length = round_up(ceil_div(k.size, most), _CHUNK_MULTIPLE)
    if (count := ceil_div(k.size, length)) == 1:
        return problem
    return dataclasses.replace(
        unrounded(problem),
        batch=(Axis(count, length * k.a, length * k.b, problem.outputs), *problem.batch),
        k=(k._replace(size=length),),
        whole_k=k.size,
    )


def of_chunks(passes: Passes, problem: Problem, device: Device, chunks: int) -> Passes:
    """The call for `problem`, from that for `in_chunks` of it."""
    if chunks == 1:
        return passes
    result, scratch = unrounded(problem).position("c"), problem.signature.scratch
    launches = [
        launch.renumbered(lambda at: at if at < result else at - result + scratch)
        for launch in passes.launches
    ]
    added = added_up(launches[-1], problem, device, chunks)
    return Passes((*launches[:-1], *added.launches), added.scratch_bytes + passes.scratch_bytes)


def added_up(product: Launch, problem: Problem, device: Device, splits: int) -> Passes:
    """`product` stores the partial results in scratch, each laid out as the result is."""
    lanes = min(power_of_two_at_most(splits / 4), _THREADS // 4)
    source = kernel_source("partial_sums.cuh", problem, {"kThreads": _THREADS, "kLanes": lanes})
    finish = Launch(
        Kernel(source, device.architecture),
        device.compiled_for,
        (
            Pointer(problem.signature.scratch),
            Pointer(problem.position("c")),
            arguments.epilogue_buffers(problem),
            Words((problem.outputs, splits)),
        ),
        blocks=ceil_div(problem.outputs, _THREADS // lanes),
        threads=_THREADS,
    )
    return Passes((product, finish), (splits * unrounded(problem).buffer_bytes("c"),))
