"""Chooses an implementation. A pure function of the problem and the device: nothing is timed."""

import dataclasses
from typing import NamedTuple, Protocol

from jax_gemm.device import Device
from jax_gemm.implementations import (
    cublas,
    cutlass,
    half,
    hopper,
    host,
    naive,
    simt,
    skinny,
    split,
    tiny,
)
from jax_gemm.plan import Plan
from jax_gemm.problem import Problem


class Implementation(Protocol):
    def refusal(self, problem: Problem, device: Device) -> str | None:
        """Why it cannot run this problem, or None if it can."""

    def advantage(self, problem: Problem, device: Device) -> str | None:
        """Why it clearly beats XLA on a problem that it accepts and suits, or None."""

    def plan(self, problem: Problem, device: Device) -> Plan:
        """How it runs a problem that it accepts."""


# Fastest first, wherever several accept a problem.
IMPLEMENTATIONS: dict[str, Implementation] = {
    "skinny": skinny,
    "tiny": tiny,
    "split": split,
    "hopper": hopper,
    "cublas": cublas,
    "simt": simt,
    "naive": naive,
    "host": host,
    "cutlass": cutlass,
    "half": half,
}
# `cutlass` compiles for seconds and needs more headers, and `half` is inexact.
_ONLY_BY_NAME = ("cutlass", "half")
_TAKE_GROUPS = ("hopper", "simt", "host")
# These accept more than they are the fastest at, and read the real operand of a complex product
# as it is. For the others XLA makes it complex.
_SPECIALISTS = {"skinny": skinny.suits, "split": split.suits}


class Request(NamedTuple):
    """The caller's `implementation`, and whether this product is a derivative of the caller's."""

    name: str | None
    derived: bool = False


class Choice(NamedTuple):
    name: str
    reason: str
    plan: Plan | None = None  # None for XLA
    real: tuple[bool, bool] = (False, False)  # the operands that the call takes unpromoted


def check_name(operation: str, name: object) -> None:
    names = ("native", "xla", *IMPLEMENTATIONS)
    if name is not None and not (isinstance(name, str) and name in names):
        raise ValueError(
            f"{operation}: unknown implementation {name!r}. "
            f"Use None or one of {', '.join(map(repr, names))}."
        )


def refuse(request: Request, product: object, cause: str, able: list[str]) -> ValueError:
    return ValueError(
        f"jax_gemm: implementation {request.name!r} cannot run the product {product}: {cause}. "
        f"These can: {', '.join(map(repr, [*able, 'xla']))}."
    )


def _refusal(name: str, problem: Problem, device: Device) -> str | None:
    if problem.grouping and name not in _TAKE_GROUPS:
        return "it takes no ragged groups"
    return IMPLEMENTATIONS[name].refusal(problem, device)


def choose(problem: Problem, device: Device, request: Request) -> Choice:
    promoted = dataclasses.replace(problem, real=(False, False))
    posed = {name: problem if name in _SPECIALISTS else promoted for name in IMPLEMENTATIONS}
    refusals = {name: _refusal(name, posed[name], device) for name in IMPLEMENTATIONS}
    able = [name for name, refusal in refusals.items() if refusal is None]

    def take(name: str, reason: str) -> Choice:
        plan = IMPLEMENTATIONS[name].plan(posed[name], device)
        return Choice(name, reason, plan, posed[name].real)

    unsuited = [x for x in able if x in _SPECIALISTS and not _SPECIALISTS[x](problem, device)]
    unnamed = [name for name in able if name not in (*_ONLY_BY_NAME, *unsuited)]
    if request.name is None:
        for name in unnamed:
            if advantage := IMPLEMENTATIONS[name].advantage(posed[name], device):
                return take(name, advantage)
        return Choice("xla", f"no kernel of ours is known to be clearly faster on {device.name}")
    if request.name in able:
        return take(request.name, "asked for by name")
    if request.name == "native":
        if unnamed:
            return take(unnamed[0], "the best native implementation that accepts it")
        raise refuse(request, problem, str(refusals["simt" if problem.grouping else "naive"]), able)
    refusal = str(refusals[request.name])
    if request.derived and unnamed:
        return take(unnamed[0], f"a derivative that {request.name!r} refuses, as {refusal}")
    raise refuse(request, problem, refusal, able)
