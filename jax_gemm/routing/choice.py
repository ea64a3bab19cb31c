"""Chooses among a region's candidates. Each kind of request is a filter on the one list."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax_gemm.families import FAMILIES
from jax_gemm.families.family import Family
from jax_gemm.model import narrow_forms, sorted_pairs
from jax_gemm.model.device import TARGETS, Device
from jax_gemm.model.elements import HALF_FLOATS
from jax_gemm.model.forms import forms
from jax_gemm.model.plan import Plan
from jax_gemm.model.problem import Problem
from jax_gemm.model.region import Region
from jax_gemm.routing import tuning_file, tunings
from jax_gemm.routing.candidates import Candidate, candidates
from jax_gemm.routing.request import Pinned, Request, checked_request, refuse
from jax_gemm.routing.tuning_file import Tuning

BY_NAME = "asked for by name"

_FUSED_TIE_BREAK = 0.97  # a fused kernel wins a near tie, since it stores less
_SHORT_SUM = 32
_LONGEST_INVARIANT_SPLIT = 2**24  # `split`'s accuracy guard counts in float32


class Question(NamedTuple):
    """The arguments of `choose`. A report keeps them, to cost the answer and to try changes."""

    region: Region
    device: Device
    request: Request
    unfused: Problem


class Choice(NamedTuple):
    name: str
    reason: str
    plan: Plan | None = None  # None for XLA
    problem: Problem | None = None  # as the family takes it
    question: Question | None = None  # None if only XLA could run it

    @property
    def sorts_pairs(self) -> bool:
        return bool(self.question and sorted_pairs.is_sorted(self.problem, self.question.unfused))


_insisted: contextvars.ContextVar[Request | None] = contextvars.ContextVar("insisted", default=None)


@contextlib.contextmanager
def insisting_on(implementation: str | Pinned) -> Iterator[None]:
    """Gives this implementation every product that is lowered inside, whatever was asked for."""
    token = _insisted.set(checked_request("explain", implementation))
    try:
        yield
    finally:
        _insisted.reset(token)


def choose(
    region: Region, device: Device, request: Request, unfused: Problem | None = None
) -> Choice:
    """How to run a region. If it has an epilogue, `unfused` is its problem without that."""
    request = _insisted.get() or request
    question = Question(region, device, request, unfused or region.problem)
    return _answer(*question)._replace(question=question)


def _answer(region: Region, device: Device, request: Request, unfused: Problem) -> Choice:
    if request.name == "xla":
        return Choice("xla", BY_NAME)
    if request.name in FAMILIES:
        if problem := _by_name(request.pinned or Pinned(request.name), region, unfused, device):
            named = Candidate(request.name, problem, 0, 0)
            _, entry = tunings.obeyed(region, device, request.name, [named], named)
            tuned = f", and {_measured(device)}" if entry and entry.configuration else ""
            return _planned(named, BY_NAME + tuned, entry, device, request)
        if not request.derived:
            raise _refusal(request.name, unfused, device, request)
    if request.allows_xla and not device.is_gpu and not tunings.exist(device):
        return left_by_the_estimates(device)

    may_be_tuned = tunings.exist(device)
    offered = candidates(region, unfused, device, request.allows_xla and not may_be_tuned)
    listed = [x for x in offered if _is_allowed(x, device, request)]
    if not listed:
        raise _refusal(_most_general(unfused, device), unfused, device, request)
    usual = min(listed, key=lambda x: _rank(x, listed[0] if request.allows_xla else None))
    best, entry = usual, None
    if may_be_tuned:
        best, entry = tunings.obeyed(region, device, request.name and "native", listed, usual)
    if best.name == "xla":
        return Choice("xla", _measured(device)) if entry else left_by_the_estimates(device)
    reason = _measured(device) if entry else _reason(best, listed[0], device, request)
    return _planned(best, reason, entry, device, request)


def _measured(device: Device) -> str:
    return f"the fastest that `tune` measured on {device.name}, as {tuning_file.path()} records"


def left_by_the_estimates(device: Device) -> Choice:
    return Choice("xla", f"no kernel of ours is known to be clearly faster on {device.name}")


def _by_name(named: Pinned, region: Region, unfused: Problem, device: Device) -> Problem | None:
    """The first form that the family takes: fused before unfused, and then as `forms` has it."""
    family = FAMILIES[named.name]
    preferred = (named.sorts_pairs and sorted_pairs.as_ragged(region.problem)) or region.problem
    listed = (x for whole in (preferred, unfused) for x in forms(whole, region))
    wanted = (x for x in listed if named.narrow in (None, narrow_forms.narrow_sides(x)))
    return next((x for x in map(family.posed, wanted) if not family.obstacle(x, device)), None)


def _is_allowed(candidate: Candidate, device: Device, request: Request) -> bool:
    if candidate.problem.batch_invariant:
        return candidate.name in _with_the_same_bits(candidate.problem, device)
    return candidate.name != "xla" or request.name is None


def _with_the_same_bits(problem: Problem, device: Device) -> tuple[str, ...]:
    """The families with the one arithmetic and order that the type, the precision and K fix."""
    if not device.is_gpu:
        return ("host",)
    if problem.k_size <= _SHORT_SUM:  # the two add the same terms in the same order
        return "tiny", "simt"
    if device.is_hopper and problem.sums_groups and problem.k_size < 128:
        return ("simt",)
    is_split = problem.k_size <= _LONGEST_INVARIANT_SPLIT and not problem.grouping
    if problem.dtype == "float32" and is_split:
        return ("split",)
    if problem.dtype in HALF_FLOATS:
        return ("hopper",) if device.is_hopper else ("mma",)
    return ("simt",)


def _rank(candidate: Candidate, xla: Candidate | None) -> tuple[bool, bool, float]:
    """A sort key. Ours must beat XLA even at its cautious time, so XLA wins where it is unclear."""
    is_unclear = xla is not None and candidate.cautious_seconds > xla.seconds
    tie_break = FAMILIES[candidate.name].tie_break if candidate.name in FAMILIES else 1
    tie_break *= _FUSED_TIE_BREAK if candidate.problem.epilogue else 1
    return not candidate.fits, is_unclear, tie_break * candidate.seconds


def _reason(best: Candidate, first: Candidate, device: Device, request: Request) -> str:
    if best.problem.batch_invariant:
        return "batch-invariant, so its arithmetic follows from the type, the precision and K alone"
    if request.name is None and not first.fits:
        return "XLA would store the product, which no card can hold"
    if request.name is None and best is not first:
        return f"estimated at {first.seconds / best.seconds:.1f} times XLA's speed"
    if request.name in FAMILIES:
        family = FAMILIES[request.name]
        cause = family.obstacle(family.posed(best.problem), device)
        return f"a derivative that {request.name!r} refuses, as {cause}"
    return "the fastest of ours that accepts it"


def _most_general(problem: Problem, device: Device) -> str:
    """The family whose refusal says best why none can run a problem."""
    if problem.batch_invariant:
        return _with_the_same_bits(problem, device)[-1]
    return "simt" if problem.grouping else "naive"


def _refusal(name: str, problem: Problem, device: Device, request: Request) -> Exception:
    causes = {x.name: x.obstacle(x.posed(problem), device) for x in FAMILIES.values()}
    cause, able = str(causes[name]), [x for x in causes if causes[x] is None]
    if not device.is_gpu:  # often by accident, as when JAX was installed without CUDA
        cause += " (`python -m jax_gemm info` says how to get one working)"
    is_free = problem.batch_invariant and name != request.name
    return refuse(request, problem, cause, [] if is_free else able)


def _planned(
    candidate: Candidate, reason: str, entry: Tuning | None, device: Device, request: Request
) -> Choice:
    name, problem, pinned = candidate.name, candidate.problem, request.pinned
    family = FAMILIES[name]
    if pinned and pinned.name == name:
        if pinned.planned_for:
            device = TARGETS[pinned.planned_for].run_by(device)
        count = pinned.multiprocessors or device.multiprocessors
        device = dataclasses.replace(device, multiprocessors=count)
        configuration = pinned.pick(family.configurations(problem, device))
    elif entry:
        configuration = tunings.configuration(entry, family.configurations(problem, device))
    else:
        configuration = family.best_configuration(problem, device)
    return Choice(name, reason, _plan(family, problem, device, configuration), problem)


@functools.lru_cache(maxsize=64)
def _plan(family: Family, problem: Problem, device: Device, configuration: Any) -> Plan:
    return family.plan(problem, device, configuration)
