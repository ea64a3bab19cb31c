"""What a kernel family says of itself."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

from jax_gemm.families.parts.estimates import Work
from jax_gemm.model.device import Device
from jax_gemm.model.plan import Plan
from jax_gemm.model.problem import Feature, Problem


@dataclasses.dataclass(frozen=True, eq=False)
class Family:
    """Each function is given only problems whose features the family has declared."""

    name: str
    features: set[Feature]
    refusal: Callable[[Problem, Device], str | None]  # why it cannot run a problem, if it cannot
    plan: Callable[[Problem, Device, Any], Plan]  # takes one of `configurations`
    # Lists its configurations for a problem, as plain named tuples, the likely fastest first.
    configurations: Callable[[Problem, Device], Sequence[Any]] = lambda *_: [None]
    # Lists the launches of the first configuration. A family without this runs only when named.
    work: Callable[[Problem, Device], list[Work]] | None = None
    # A lower bound on the total `beside_xla` of those launches, or None if they are sure to have
    # none. It takes any problem, and spares the router `work` where XLA is sure to win.
    least_beside_xla: Callable[[Problem, Device], float | None] = lambda *_: None
    # Gives the first of `configurations`, if that can be found sooner than the whole list.
    first_configuration: Callable[[Problem, Device], Any] | None = None
    # Lists the launches for data that a guard refuses, if the default must allow for those.
    refused_work: Callable[[Problem, Device], list[Work]] = lambda *_: []
    # Where this is false, it runs only when named.
    is_costed_on: Callable[[Device, Sequence[Feature]], bool] = lambda *_: True
    tie_break: float = 1  # above 1 if another of ours with the same estimate is usually faster
    handler: Literal["launch", "cublas", "host"] = "launch"

    def competes_on(self, device: Device, features: Sequence[Feature] = ()) -> bool:
        return self.work is not None and self.is_costed_on(device, features)

    def posed(self, problem: Problem) -> Problem:
        """The problem as this family gets it: XLA makes a real operand complex if it must be."""
        if problem.has_real_operand and Feature.REAL_OPERAND not in self.features:
            return problem.with_promoted_operands()
        return problem

    def obstacle(self, problem: Problem, device: Device) -> str | None:
        """Why it cannot run the problem: the first feature that it lacks, or else its `refusal`."""
        lacking = (x.value for x in problem.features if x not in self.features)
        return next(lacking, None) or self.refusal(problem, device)

    def best_configuration(self, problem: Problem, device: Device) -> Any:
        if self.first_configuration:
            return self.first_configuration(problem, device)
        return self.configurations(problem, device)[0]

    def best_plan(self, problem: Problem, device: Device) -> Plan:
        return self.plan(problem, device, self.best_configuration(problem, device))
