"""Says what could be changed about a product that was left to XLA.

Each figure is the router's own answer for the changed problem.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence

from jax_gemm.families.parts import estimates
from jax_gemm.families.parts.pace import pace_of
from jax_gemm.model.elements import CHUNK_BYTES
from jax_gemm.model.integers import round_up
from jax_gemm.model.problem import BUFFERS, Axis, Buffer, Problem
from jax_gemm.model.region import Region
from jax_gemm.reports.costs import best_of_ours, costed, estimate
from jax_gemm.routing.choice import BY_NAME, Question, choose, left_by_the_estimates
from jax_gemm.routing.request import Request

_WORTHWHILE = 1.3  # a smaller gain could well be an error of the estimates
_WORTH_TIMING = 1.05
_NEAR_THE_LIMIT = 1.25
_FEW_LAUNCHES_SECONDS = 5e-6
_BATCH = 64
_LARGE_SIDE = 8192
_NARROWER = {"float32": "bfloat16", "float64": "float32", "complex128": "complex64"}

# For words in the reason why only XLA can run a product. The other reasons say what to do.
_REMEDIES = {
    "symbolic": "Give it fixed sizes.",
    "several platforms": "Lower it for CUDA alone.",
    "the algorithm": "Leave out the algorithm, or use a preset such as BF16_BF16_F32.",
    "no CUDA GPU": "`python -m jax_gemm info` says how to get a GPU working.",
}


@functools.lru_cache(maxsize=256)
def advice_for(reason: str, question: Question | None) -> str:
    if question is None:
        return next((remedy for words, remedy in _REMEDIES.items() if words in reason), "")
    if not question.device.is_gpu:
        return ""
    seconds = costed(question)[0].seconds
    sentences = [*_of_the_limit(question, seconds)]
    if reason == BY_NAME:
        if gain := _gain(question._replace(request=Request(None)), seconds, least=1):
            sentences = [f'Without implementation="xla": {gain}.']
    elif not sentences and reason == left_by_the_estimates(question.device).reason:
        sentences += _of_our_best(question, seconds)
    for words, changed, products in _changes(question.unfused, seconds):
        if gain := _gain(_about(question, changed), seconds, products):
            sentences.append(f"{words}: {gain}.")
    return " ".join(sentences) or "No change of type, padding or layout is estimated to help."


def _gain(
    question: Question, seconds: float, products: int = 1, least: float = _WORTHWHILE
) -> str | None:
    """The speedup if `question` does the work of so many products, of `seconds` each."""
    choice = choose(*question)
    speedup = seconds / (estimate(choice).seconds or math.inf)
    if products > 1:  # a batch is no quicker than one of its products
        speedup = products * min(speedup, 1)
    return f"about {speedup:.1f}x, on {choice.name}" if speedup > least else None


def _of_our_best(question: Question, seconds: float) -> Iterator[str]:
    best = best_of_ours(question)
    if best is None or seconds < _WORTH_TIMING * best.seconds:
        return
    gain = f"{best.name} is estimated at {seconds / best.seconds:.1f}x"
    if best.fits:
        yield f"{gain}, which is within the estimates' error: `tune` would time both."
    else:
        yield f'{gain}, but needs much memory: implementation="{best.name}" accepts that.'


def _of_the_limit(question: Question, seconds: float) -> Iterator[str]:
    problem = question.unfused
    copy, pace = estimates.elementwise(0, problem.bytes), pace_of(question.device, problem.dtype)
    if seconds < _FEW_LAUNCHES_SECONDS:
        yield "It is so small that much of its time is the launch."
    elif seconds < _NEAR_THE_LIMIT * estimates.seconds([copy], pace):
        yield "XLA is already at the limit of the memory's bandwidth."
    elif not problem.grouping:
        side = _LARGE_SIDE
        axes = [Axis(side, side, 0, side), Axis(side, 0, side, 1), Axis(side, 1, 1, 0)]
        large = Problem.from_axes(axes, problem.dtype, problem.out_dtype, problem.highest)
        listed = costed(Question(Region.alone(large), question.device, question.request, large))
        least = min(x.seconds for x in listed) * problem.real_products / large.real_products
        if seconds < _NEAR_THE_LIMIT * least:
            yield f"XLA is already at the limit of the GPU's {problem.dtype} arithmetic."


def _changes(problem: Problem, seconds: float) -> Iterator[tuple[str, Problem, int]]:
    """Each change in words, the changed problem, and how many of the original it does."""
    if not (problem.indexing or problem.grouping or problem.gram):
        if seconds < _FEW_LAUNCHES_SECONDS:
            yield f"As one of {_BATCH} under vmap", _batched(problem), _BATCH
        if sizes := _aligned_sizes(problem):
            padding = " and ".join(f"{old} padded to {new}" for old, new in sizes.items())
            yield f"With {padding}", _laid_out(problem, sizes), 1
        summed_last = _laid_out(problem, {}, is_inner=lambda axis: not axis.c)
        yield "With both operands stored with their summed axes last", summed_last, 1
    if problem.highest and problem.dtype in ("float32", "complex64"):
        rounded = dataclasses.replace(problem, highest=False)
        yield "At default precision, if that is accurate enough", rounded, 1
    if narrow := _NARROWER.get(problem.dtype):
        yield f"In {narrow}, if that is accurate enough", _narrowed(problem), 1


def _about(question: Question, changed: Problem) -> Question:
    """The question for a changed problem, among the same neighbours."""
    region, old = question.region, question.unfused
    a, b = (
        x._replace(read_bytes=x.read_bytes * changed.buffer_bytes(y) // old.buffer_bytes(y))
        for x, y in zip(region.origins, BUFFERS, strict=False)
    )
    region = region._replace(problem=changed, origins=(a, b), narrows=(None, None))
    return question._replace(region=region, unfused=changed)


def _narrowed(problem: Problem) -> Problem:
    a, b = (x._replace(dtype=_NARROWER[x.dtype]) for x in (problem.a, problem.b))
    return dataclasses.replace(problem, a=a, b=b, out_dtype=_NARROWER[problem.out_dtype])


def _batched(problem: Problem) -> Problem:
    a, b, c = (problem.buffer_bytes(x) // problem.element_bytes(x) for x in BUFFERS)
    return problem.regrouped([Axis(_BATCH, a, b, c), *problem.axes])


def _aligned_sizes(problem: Problem) -> dict[int, int]:
    """The sizes that leave some buffer's lines unaligned, each with the next that would not."""
    multiple = CHUNK_BYTES // problem.element_bytes("a")
    contiguous = (x.size for x in problem.axes if 1 in x[1:])
    return {size: round_up(size, multiple) for size in contiguous if size % multiple}


def _laid_out(
    problem: Problem, sizes: dict[int, int], is_inner: Callable[[Axis], bool] = lambda _: False
) -> Problem:
    """The problem in dense buffers, with these sizes replaced, and chosen axes moved innermost."""
    axes = [axis for axis in problem.axes if axis.size > 1]

    def strides(buffer: Buffer) -> Sequence[int]:
        held = (axis for axis in axes if axis.stride(buffer))
        found, step = {}, 1
        for axis in sorted(held, key=lambda x: (not is_inner(x), x.stride(buffer))):
            found[axis], step = step, step * sizes.get(axis.size, axis.size)
        return [found.get(axis, 0) for axis in axes]

    grown = (sizes.get(axis.size, axis.size) for axis in axes)
    return problem.regrouped(list(map(Axis, grown, *map(strides, BUFFERS))))
