"""One thread an output. Slow, but it takes any element type and any strides."""

from jax_gemm.families.family import Family
from jax_gemm.families.parts import arguments, estimates, row_sums
from jax_gemm.families.parts.estimates import Work
from jax_gemm.families.parts.source import kernel_source
from jax_gemm.model.device import Device, gpu_refusal
from jax_gemm.model.integers import ceil_div
from jax_gemm.model.plan import MAX_BLOCKS, Kernel, Launch, Plan, Words
from jax_gemm.model.problem import Feature, Problem, total_size

_THREADS = 256


def refusal(problem: Problem, device: Device) -> str | None:
    if total_size(problem.loop_nest()[0]) > MAX_BLOCKS * _THREADS:
        return "its result has more elements than a grid has threads"
    return gpu_refusal(device)


def work(problem: Problem, device: Device) -> list[Work]:
    if row_sums.takes(problem):
        return row_sums.work(problem)
    kept, k, size = problem.loop_nest()[0], problem.k_size, problem.element_bytes("a")
    inner, products = kept[-1], problem.pairs * problem.m.size * problem.n.size * k
    cache_lines = min(32, inner.size) * min(1, max(inner.a, inner.b) * size / 128)  # of a warp
    loads = {
        "bytes": estimates.moved_bytes(problem),
        "divisions": problem.outputs * len(kept),
        "products": products,
        "multiplied bytes": products * size,
        "strided products": products * cache_lines,
        "products of short rows": products * min(128, k * size) / inner.size,
        "steps": k * problem.pairs / problem.batch_size,
    }
    if problem.sums_pairs:  # each thread waits for every index in turn
        loads = {name: 6 * load for name, load in loads.items()}
    # It is quick only on what L2 holds.
    return [Work("naive", loads, doubt=1.3), *estimates.epilogue(problem)]


def plan(problem: Problem, device: Device, _: None = None) -> Plan:
    if row_sums.takes(problem):
        return row_sums.plan(problem, device)
    kept, summed = problem.loop_nest()
    outputs = total_size(kept)
    config: dict[str, int | str] = {
        "Index": "u32" if outputs < 2**32 else "u64",  # whose division is far slower
        "kThreads": _THREADS,
        "kBatchAxes": 1,
        "kKeptAxes": len(kept),
        "kSummedAxes": len(summed),
        "kConjugateA": problem.is_conjugated("a"),
        "kConjugateB": problem.is_conjugated("b"),
    }
    launch = Launch(
        Kernel(kernel_source("naive.cuh", problem, config), device.architecture),
        device.compiled_for,
        (
            *arguments.matrix_pointers(problem),
            arguments.epilogue_buffers(problem),
            arguments.indices(problem),
            Words((outputs, total_size(kept[1:]), *arguments.axis_words([*kept, *summed]))),
        ),
        blocks=ceil_div(outputs, _THREADS),
        threads=_THREADS,
    )
    return Plan(launch, "one thread an output")


FAMILY = Family(
    "naive",
    {
        Feature.SCALING,
        Feature.GRAM,
        Feature.INDICES,
        Feature.SUMMED_PAIRS,
        Feature.EPILOGUE,
        Feature.INVARIANCE,
    },
    refusal,
    plan,
    work=work,
)
