"""Lists every way to run a region, XLA's among them, each with its time and its memory."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from jax_gemm.families import FAMILIES
from jax_gemm.families.family import Family
from jax_gemm.families.parts import estimates
from jax_gemm.families.parts.estimates import Work
from jax_gemm.families.parts.pace import pace_of
from jax_gemm.model import sorted_pairs
from jax_gemm.model.device import Device
from jax_gemm.model.forms import forms
from jax_gemm.model.plan import allowed_scratch_bytes
from jax_gemm.model.problem import BUFFERS, Buffer, Problem
from jax_gemm.model.region import Fate, Origin, Region
from jax_gemm.routing import chain_region, xla_region
from jax_gemm.routing.xla_region import XlaRun

# Our estimated time is multiplied by a margin before it is compared with XLA's.
_MARGIN = 1.15
_ODD_MARGIN = 1.4  # for operands with unaligned lines: nine estimates in ten err by less
# XLA runs an outer product as one plain loop, which it can merge with another's, as in a gradient.
_OUTER_PRODUCT_MARGIN = 2
# On a card that was not timed, a win must survive a kernel this many times less efficient.
_LISTED_CARD_DOUBT, _UNKNOWN_CARD_DOUBT = 2, 3
_PERMUTING_DOUBT = 1.6  # an H100 takes this much longer to permute rows than a gather's rate says
_LAUNCH_DOUBT_SECONDS = 1.5e-6
_SHORTEST_SECONDS = 7e-6  # below this the estimates tell nothing
_LEAST_GAIN_SECONDS = 0.3e-6
_LEAST_FUSED_GAIN_SECONDS = 3e-6  # each epilogue needs its own kernel, seconds of compiling
_MOST_BYTES = 128 << 30  # of one array, on the largest cards
_LEAST_REFUSED_SPEED = 0.81  # beside XLA, on data that a guard refuses: 0.8 and a margin
_LEAST_SHARE_OF_ESTIMATE = 0.74  # that cuBLAS was timed at in complex128, under the power limit


class Candidate(NamedTuple):
    name: str
    # As this candidate takes it: with no epilogue if it leaves that to XLA, and ragged if it sorts
    # an indexed product's pairs.
    problem: Problem
    seconds: float  # of the whole region
    cautious_seconds: float  # `seconds` plus a margin for error, to compare with XLA's `seconds`
    fits: bool = True  # within the memory that a call may take


@functools.lru_cache(maxsize=64)
def candidates(
    region: Region, unfused: Problem, device: Device, must_beat_xla: bool = False
) -> list[Candidate]:
    """Every way to run the region, XLA's first. `unfused` is its problem without any epilogue.

    With `must_beat_xla`, it saves time by leaving out some whose cautious time exceeds XLA's time.
    """
    if region.problem.chain:
        return _of_a_chain(region, unfused, device)
    xla = xla_region.run_of(region, unfused, device) if device.is_gpu else None
    posed = [region.problem, unfused, sorted_pairs.as_ragged(region.problem)]
    posed += (x for whole in (region.problem, unfused) for x in forms(whole, region))
    problems = dict.fromkeys(filter(None, posed))
    able = [
        (family, problem)
        for family in FAMILIES.values()
        for problem in map(family.posed, problems)
        if family.competes_on(device, problem.features)
        and not (must_beat_xla and xla and _is_sure_to_lose(family, problem, xla, device))
        and not family.obstacle(problem, device)
    ]
    if xla is None:  # there are no estimates for the CPU, so XLA is taken to be the faster
        able.sort(key=lambda pair: not pair[1].gather)
        return [Candidate("xla", unfused, 0, 0), *(Candidate(x.name, y, 1, 1) for x, y in able)]
    ours = (_costed(family, problem, region, xla, device) for family, problem in able)
    listed = [Candidate("xla", unfused, xla.seconds, xla.seconds), *ours]
    if region.problem.reduces and unfused.buffer_bytes("c") > _MOST_BYTES:
        listed = [x._replace(fits=x.fits and x.problem.reduces) for x in listed]
    return [_with_stored_operands(x, region, xla, device) for x in listed]


def _with_stored_operands(
    candidate: Candidate, region: Region, xla: XlaRun, device: Device
) -> Candidate:
    """Adds the passes that widen or gather an operand, where even XLA's own product needs them."""
    if not (any(region.narrows) or region.gather):
        return candidate
    problem, whole = candidate.problem, region.problem
    sides = zip(BUFFERS, region.origins, region.narrows, xla.fused_operands, strict=False)
    passes = [
        estimates.widening(whole, buffer, origin.read_bytes)
        for buffer, origin, narrow, is_fused in sides
        if narrow and origin.is_computed and not (is_fused or problem.narrow(buffer))
        for _ in range(2 if buffer == "b" and whole.is_gated else 1)
    ]
    if region.gather and not problem.gather:
        passes.append(_permuting(whole, region.gather.buffer))
    elif region.gather and region.gather.is_scaled and problem.sums_groups:
        other: Buffer = "b" if problem.gathers("a") else "a"
        size = problem.buffer_bytes(other)
        passes.append(estimates.elementwise(size // problem.element_bytes(other), 2 * size))
    seconds = estimates.seconds(passes, pace_of(device, problem.dtype))
    return candidate._replace(
        seconds=candidate.seconds + seconds, cautious_seconds=candidate.cautious_seconds + seconds
    )


def _is_sure_to_lose(family: Family, problem: Problem, xla: XlaRun, device: Device) -> bool:
    """Whether its cautious time must exceed XLA's time, as far as is known without costing it."""
    if problem.has_narrow_operand or problem.gather:  # it spares a pass that `xla` does not count
        return False
    ratio = family.least_beside_xla(problem, device)
    return xla.seconds < (_SHORTEST_SECONDS if ratio is None else ratio * xla.product_seconds)


def _costed(
    family: Family, problem: Problem, region: Region, xla: XlaRun, device: Device
) -> Candidate:
    assert family.work is not None
    own, written = family.work(problem, device), problem
    if sorted_pairs.is_sorted(problem, region.problem):
        written = family.posed(region.problem)
        own = [*own, *_sorting(problem, written.pairs)]
    forced = list(_forced(written, region, xla))
    products = 1 if problem.epilogue else xla_region.products_of(region)
    launches = [*(x.times(products) for x in own), *forced]
    if problem.reduces:  # XLA joins the slots
        launches.append(Work("row reduction", {"bytes": problem.buffer_bytes("c")}))
    if problem.sums_pairs:
        launches.append(Work("sort", {"pairs": problem.pairs}))
    if region.problem.epilogue and not problem.epilogue:
        launches.append(xla_region.epilogue_pass(region.problem, problem.element_bytes("c")))

    tied = sum(x.beside_xla * xla.product_seconds for x in launches if x.beside_xla)
    pace, doubt = pace_of(device, problem.dtype), doubt_of(device, problem.dtype)
    others = sum(x.doubt * estimates.seconds([x], pace) for x in launches if x.beside_xla is None)
    margin = doubt * _MARGIN
    if not tied:
        usual = margin * others + _LAUNCH_DOUBT_SECONDS
        cautious = max(usual, doubt * _margin_of_shape(problem) * others, _SHORTEST_SECONDS)
    else:  # on an unmeasured card the timed ratio to XLA may not hold, except for cuBLAS
        is_known = family.handler == "cublas" or device.is_measured(problem.dtype)
        cautious = tied * (1 if is_known else margin) + _MARGIN * others
        cautious += _LEAST_FUSED_GAIN_SECONDS if problem.epilogue else _LEAST_GAIN_SECONDS
    if refused := family.refused_work(problem, device):
        longer = products * (estimates.seconds(refused, pace) - estimates.seconds(own, pace))
        slowdown = (tied + others + longer) / _least_float64_seconds(region, xla, device)
        cautious = max(cautious, _LEAST_REFUSED_SPEED * slowdown * xla.seconds)

    moved = sum(origin.read_bytes for origin in region.origins)
    moved += problem.buffer_bytes("c") * (region.fate != Fate.REDUCED)
    fits = all(
        sum(x.temporary_bytes for x in each) <= allowed_scratch_bytes(touched)
        for each, touched in ((own, problem.bytes), (forced, moved))
    )
    return Candidate(family.name, problem, tied + others, cautious, fits)


def _least_float64_seconds(region: Region, xla: XlaRun, device: Device) -> float:
    """XLA may beat its estimate, but not the card's published rate."""
    products = region.problem.with_promoted_operands().real_products
    at_full_rate = 2e-12 * products / device.card.float64
    least = max(at_full_rate, _LEAST_SHARE_OF_ESTIMATE * xla.product_seconds)
    return xla.seconds + xla_region.products_of(region) * (least - xla.product_seconds)


def _sorting(ragged: Problem, pairs: int) -> Iterator[Work]:
    yield Work("sort", {"pairs": pairs})
    yield from (_permuting(ragged, buffer) for buffer in sorted_pairs.copied_buffers(ragged))


def _permuting(ragged: Problem, buffer: Buffer) -> Work:
    size = ragged.buffer_bytes(buffer)
    loads = {"bytes": size, "elements": size / ragged.element_bytes(buffer)}
    return Work("gather", loads, size, _PERMUTING_DOUBT)


def doubt_of(device: Device, dtype: str) -> int:
    if device.is_measured(dtype):
        return 1
    return _LISTED_CARD_DOUBT if device.listed_card else _UNKNOWN_CARD_DOUBT


def _margin_of_shape(problem: Problem) -> float:
    if problem.k_size == 1 and problem.element_bytes("c") <= 4:  # XLA is slower at wider types
        return _OUTER_PRODUCT_MARGIN
    is_odd = any(estimates.oddness(problem, x) for x in BUFFERS[:2])
    return _ODD_MARGIN if is_odd else _MARGIN


def _storing(problem: Problem, buffer: Buffer, origin: Origin) -> Work:
    size = problem.buffer_bytes(buffer)
    storing = estimates.elementwise(size // problem.element_bytes(buffer), origin.read_bytes + size)
    return storing._replace(temporary_bytes=size)


def _forced(problem: Problem, region: Region, xla: XlaRun) -> Iterator[Work]:
    """The passes that XLA would have fused into a product of its own, but cannot into a call."""
    for buffer, origin, is_fused in zip(BUFFERS, region.origins, xla.fused_operands, strict=False):
        is_stored_anew = origin.is_computed or problem.buffer_bytes(buffer) > origin.read_bytes
        is_spared = problem.narrow(buffer) or (problem.gram and buffer == "b")
        if is_fused and is_stored_anew and not is_spared:
            yield _storing(problem, buffer, origin)
    if xla.fuses_users:
        size = problem.buffer_bytes("c")
        yield estimates.elementwise(problem.outputs, 2 * size)._replace(temporary_bytes=size)


def _of_a_chain(region: Region, unfused: Problem, device: Device) -> list[Candidate]:
    """XLA's, then the products apart, each on its own route, and then those that take it whole."""
    problem, pace = region.problem, pace_of(device, unfused.dtype)
    assert problem.chain and region.around_chain
    apart = chain_region.taken_apart(problem.chain, region.around_chain, device)
    each = [candidates(*product, device) for product in apart.products]
    passes = estimates.seconds(apart.passes, pace)
    on_xla = chain_region.xla_seconds(problem.chain, apart, [x[0].seconds for x in each], device)
    listed = [Candidate("xla", unfused, on_xla, on_xla)]
    if ours := [x for x in each[0][1:] if x.fits]:
        best = [min(x, key=lambda candidate: candidate.seconds) for x in each]
        seconds = sum(x.seconds for x in best) + passes
        cautious = sum(x.cautious_seconds for x in best) + passes
        listed.append(ours[0]._replace(seconds=seconds, cautious_seconds=cautious))
    for family in FAMILIES.values():
        if family.work and not family.obstacle(problem, device):
            launches = [*family.work(problem, device), *apart.forced]
            seconds = sum(x.doubt * estimates.seconds([x], pace) for x in launches)
            cautious = doubt_of(device, unfused.dtype) * _MARGIN * seconds + _LAUNCH_DOUBT_SECONDS
            listed.append(
                Candidate(family.name, problem, seconds, max(cautious, _SHORTEST_SECONDS))
            )
    return listed
