"""The loads of a residue product's launches, if the guard accepts its data and if it refuses it."""

from jax_gemm.families.parts import estimates
from jax_gemm.families.parts.estimates import Work
from jax_gemm.families.parts.pace import pace_of
from jax_gemm.families.residue import guard, ieee, product
from jax_gemm.families.residue.planes import Planes
from jax_gemm.model.device import Device

# For each byte that is cut and each sum that is rebuilt: of integers, and of residues.
_INSTRUCTIONS = (3, 3), (5.4, 9.5)
# For each byte of lines that are surveyed as they are cut: if they lie across k, and along it.
_HOLDING_INSTRUCTIONS = 30, 11.5
_SKIPPED = Work("residue pass", {})  # a launch that returns at once


def _pass(moved_bytes: float, instructions: float) -> Work:
    return Work("residue pass", {"bytes": moved_bytes, "instructions": instructions})


def _source_bytes(planes: Planes) -> int:
    return sum(side.source_bytes for side in planes.stored_sides)


def _outputs(planes: Planes) -> float:
    """With those that pad the rows."""
    return planes.of_bytes.outputs / planes.count / (2 if planes.problem.gram else 1)


def _cut(planes: Planes) -> Work:
    written = sum(side.entries * side.count for side in planes.stored_sides)
    surveying = planes.reads_once * sum(
        side.source_bytes * _HOLDING_INSTRUCTIONS[side.runs_along_k] for side in planes.stored_sides
    )
    cutting, _ = _INSTRUCTIONS[planes.is_guarded]
    return _pass(_source_bytes(planes) + written, cutting * written + surveying)


def judging(planes: Planes) -> list[Work]:
    if not planes.is_guarded:
        return []
    survey = _cut(planes) if planes.reads_once else _pass(_source_bytes(planes), 0)
    return [survey, _pass(0, 2 * _outputs(planes))]


def accepted(planes: Planes, device: Device, tiles: product.Tiles) -> list[Work]:
    """The cut if it is still to come, the products and the rebuilding."""
    residues = _outputs(planes) * planes.count
    read = residues * planes.of_bytes.element_bytes("c")
    _, rebuilding = _INSTRUCTIONS[planes.is_guarded]
    return [
        *[_cut(planes)] * (not planes.reads_once),
        product.work(planes, device, tiles),
        _pass(read + planes.problem.buffer_bytes("c"), rebuilding * residues),
    ]


def refused(planes: Planes, device: Device) -> list[Work]:
    """The plain cut, and the float64 product of every tile."""
    cycles = ieee.cycles(ieee.tiling_of(planes, device))
    loads = {
        "mma cycles": cycles,
        "bytes": _source_bytes(planes) + planes.problem.buffer_bytes("c"),
    }
    copied = sum(side.source_bytes for side in ieee.copied_sides(planes))
    return [_pass(2 * copied, 0), Work("mma", loads)]


def of_accepted_data(planes: Planes, device: Device, tiles: product.Tiles) -> list[Work]:
    return [*judging(planes), *accepted(planes, device, tiles), *[_SKIPPED] * 2 * planes.is_guarded]


def of_refused_data(planes: Planes, device: Device) -> list[Work]:
    return [*judging(planes), *[_SKIPPED] * (3 - planes.reads_once), *refused(planes, device)]


def verdicts(planes: Planes, device: Device, tiles: product.Tiles) -> guard.Verdicts | None:
    """Refused tiles are worth taking apart for as many waves as the residues would save."""
    if not planes.is_guarded:
        return None
    pace, float64 = pace_of(device, planes.problem.dtype), ieee.tiling_of(planes, device)
    plain = estimates.seconds(refused(planes, device)[-1:], pace)
    share = 1 - estimates.seconds(accepted(planes, device, tiles), pace) / plain
    waves = max(0, int(share * float64.waves))
    return guard.Verdicts(float64, waves * float64.clusters)
