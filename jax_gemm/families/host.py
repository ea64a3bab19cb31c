"""Plain loops in C++, so that a machine with no GPU can run the whole custom-call path."""

from jax_gemm.families.family import Family
from jax_gemm.model.device import Device
from jax_gemm.model.plan import HostExtras, HostLoops, Plan
from jax_gemm.model.problem import UNIT_AXIS, Feature, Problem


def refusal(problem: Problem, device: Device) -> str | None:
    return "it runs on the CPU, and this product is on a GPU" if device.is_gpu else None


def plan(problem: Problem, device: Device, _: None = None) -> Plan:
    kept, summed = problem.loop_nest()
    extras = HostExtras.SCALING if problem.scaling else HostExtras.NONE
    if problem.indexing:
        extras = HostExtras.INDICES
    elif problem.groups_rows:
        extras = HostExtras.GROUPED_ROWS
        kept = [problem.m._replace(b=problem.batch[0].b), problem.n]
    elif problem.sums_groups:
        extras = HostExtras.GROUPED_SUMS
        (rows,), summed = summed, [UNIT_AXIS]
        kept = [problem.batch[0]._replace(a=rows.a, b=rows.b), problem.m, problem.n]
    first, second = sorted((problem.a, problem.b))
    loops = HostLoops(tuple(kept), tuple(summed), (first.conjugated, second.conjugated), extras)
    return Plan(loops, "plain loops on one thread")


FAMILY = Family(
    "host",
    {
        Feature.SCALING,
        Feature.GRAM,
        Feature.INDICES,
        Feature.SUMMED_PAIRS,
        Feature.GROUPS,
        Feature.CHOSEN_ROWS,
        Feature.EPILOGUE,
        Feature.GATE,
        Feature.INVARIANCE,
    },
    refusal,
    plan,
    work=lambda *_: [],
    handler="host",
)
