"""Plain loops in C++, so that a machine with no GPU can run the whole custom-call path."""

from jax_gemm.device import Device
from jax_gemm.plan import HostLoops, Plan
from jax_gemm.problem import Problem


def refusal(problem: Problem, device: Device) -> str | None:
    return "it runs on the CPU, and this product is on a GPU" if device.is_gpu else None


def advantage(problem: Problem, device: Device) -> str | None:
    return None


def plan(problem: Problem, device: Device) -> Plan:
    kept, summed = problem.loop_nest()
    loops = HostLoops(
        tuple(kept),
        tuple(summed),
        problem.conjugated,
        bool(problem.scaling),
        bool(problem.indexing),
    )
    return Plan(loops, "plain loops on one thread")
