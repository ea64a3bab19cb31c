"""The loads of a residue product's launches, if the guard accepts its data and if it refuses it."""

from jax_gemm.families.parts import estimates
from jax_gemm.families.parts.estimates import Work
from jax_gemm.families.parts.pace import pace_of
from jax_gemm.families.residue import guard, product
from jax_gemm.families.residue.planes import Planes
from jax_gemm.model.device import Device

_HOPPER_FLOAT64_SHARE = 0.92  # of its estimated cycles, that the float64 product was timed at
_SKIPPED = Work("residue pass", {})  # a launch that returns at once


def _pass(moved_bytes: float, instructions: float) -> Work:
    return Work("residue pass", {"bytes": moved_bytes, "instructions": instructions})


def _source_bytes(planes: Planes) -> int:
    return sum(side.source_bytes for side in planes.stored_sides)


def _outputs(planes: Planes) -> float:
    """With those that pad the rows."""
    return planes.of_bytes.outputs / planes.count / (2 if planes.problem.gram else 1)


def judging(planes: Planes) -> list[Work]:
    if not planes.is_guarded:
        return []
    pairs = planes.a.parts * planes.b.parts * _outputs(planes)
    return [_pass(_source_bytes(planes), 2 * _source_bytes(planes)), _pass(0, 15 * pairs)]


def accepted(planes: Planes, tiling: product.Tiling) -> list[Work]:
    """The cut, the products and the rebuilding."""
    written = sum(side.entries * side.count for side in planes.stored_sides)
    residues = _outputs(planes) * planes.count
    read = residues * planes.of_bytes.element_bytes("c")
    cutting, rebuilding = (6, 7 + 3 * planes.shares_scale) if planes.is_guarded else (4, 6)
    return [
        _pass(_source_bytes(planes) + written, cutting * written),
        product.work(planes, tiling),
        _pass(read + planes.problem.buffer_bytes("c"), rebuilding * residues),
    ]


def refused(planes: Planes, device: Device) -> list[Work]:
    """The plain cut, and the float64 product of every tile."""
    tiling = guard.float64_tiling(planes, device)
    cycles = tiling.cycles * (_HOPPER_FLOAT64_SHARE if device.has_fast_float64 else 1)
    loads = {
        "mma cycles": cycles,
        "bytes": _source_bytes(planes) + planes.problem.buffer_bytes("c"),
    }
    return [_pass(2 * _source_bytes(planes), 0), Work("mma", loads)]


def of_accepted_data(planes: Planes, tiling: product.Tiling) -> list[Work]:
    return [*judging(planes), *accepted(planes, tiling), *[_SKIPPED] * 2 * planes.is_guarded]


def of_refused_data(planes: Planes, device: Device) -> list[Work]:
    return [*judging(planes), *[_SKIPPED] * 3, *refused(planes, device)]


def verdicts(planes: Planes, tiling: product.Tiling, device: Device) -> guard.Verdicts | None:
    """Refused tiles are worth taking apart for as many waves as the residues would save."""
    if not planes.is_guarded:
        return None
    pace, float64 = pace_of(device, planes.problem.dtype), guard.float64_tiling(planes, device)
    plain = estimates.seconds(refused(planes, device)[-1:], pace)
    share = 1 - estimates.seconds(accepted(planes, tiling), pace) / plain
    waves = max(0, int(share * float64.waves))
    return guard.Verdicts(float64, waves * float64.clusters)
