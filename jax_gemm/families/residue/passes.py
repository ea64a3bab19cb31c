"""The passes of a residue product over its operands, and over its result."""

from jax_gemm.families.parts import arguments
from jax_gemm.families.parts.partial_sums import unrounded
from jax_gemm.families.parts.source import Fields, kernel_source
from jax_gemm.families.residue import ieee
from jax_gemm.families.residue.guard import Verdicts, words_of
from jax_gemm.families.residue.moduli import tables
from jax_gemm.families.residue.planes import HELD_ENTRIES, Planes, Side
from jax_gemm.model.device import Device
from jax_gemm.model.integers import ceil_div, power_of_two_at_most
from jax_gemm.model.plan import Argument, Kernel, Launch, Pointers, Words

_SURVEY_THREADS = 512
_POOLS_BYTES = 2 * 24 * (_SURVEY_THREADS + _SURVEY_THREADS // 32)  # as findings.cuh has them
_STAGED_COLUMNS = 128
_STAGED_ROW_BYTES = 8 * 145  # of float64, as StagedRows pads it
_CUT_THREADS = 256
_CUT_RESIDENT_BLOCKS = 4
_REBUILT_ROWS = 8  # by a block, with a warp for each


def _operand_source(header: str, planes: Planes, config: Fields) -> str:
    """The same whatever the epilogue."""
    return kernel_source(header, unrounded(planes.problem), config, tables(planes.moduli))


def _side_config(side: Side) -> Fields:
    conjugated = side.planes.problem.is_conjugated(side.buffer)
    return {**side.source_config(), "kConjugated": conjugated}


def _side_arguments(side: Side, tiles: int, is_plain: bool) -> tuple[Argument, ...]:
    """As SideBuffers and SideLayout have them."""
    layout = (*side.source_words(), tiles, side.planes.depth, *side.strides(is_plain))
    return Pointers((side.source_position, *side.positions)), Words(layout)


def _surveyed_lines(side: Side) -> int:
    """By a block, with at least a warp for each."""
    most = _SURVEY_THREADS // 32
    if not side.planes.reads_once:
        return most
    return min(most, power_of_two_at_most(HELD_ENTRIES // side.parts // side.planes.depth))


def survey(planes: Planes, device: Device) -> Launch:
    """It makes the planes too, if the operands are read once."""

    def blocks(side: Side) -> int:
        return side.matrices * ceil_div(side.lines, _surveyed_lines(side))

    held_rows = planes.reads_once * HELD_ENTRIES // _STAGED_COLUMNS
    shared_bytes = _POOLS_BYTES + held_rows * _STAGED_ROW_BYTES
    config: Fields = {
        **planes.config(),
        "kThreads": _SURVEY_THREADS,
        "kHeldRows": held_rows,
        "kSharedBytes": shared_bytes,
        "A": {**_side_config(planes.a), "kBlockLines": _surveyed_lines(planes.a)},
        "B": {**_side_config(planes.b), "kBlockLines": _surveyed_lines(planes.b)},
    }
    return Launch(
        Kernel(_operand_source("residue/survey.cuh", planes, config), device.architecture),
        device.compiled_for,
        (
            *_side_arguments(planes.a, blocks(planes.a), is_plain=False),
            *_side_arguments(planes.b, blocks(planes.b), is_plain=False),
            Pointers((planes.verdicts_position,)),
        ),
        blocks=sum(map(blocks, planes.stored_sides)),
        threads=_SURVEY_THREADS,
        shared_bytes=shared_bytes,
    )


def _tile_lines(side: Side) -> int:
    return 32 // side.parts


def _tiles(side: Side) -> int:
    stretches = ceil_div(side.planes.depth, _STAGED_COLUMNS)
    return side.matrices * ceil_div(side.lines, _tile_lines(side)) * stretches


def cut_tiles(planes: Planes) -> int:
    return sum(map(_tiles, planes.stored_sides))


def cut(planes: Planes, verdicts: Verdicts | None, device: Device, is_plain: bool) -> Launch:
    """Into planes, or with `is_plain` into lines, where the float64 product needs a copy."""
    sides = ieee.copied_sides(planes) if is_plain else planes.stored_sides

    def side_config(side: Side) -> Fields:
        return {**_side_config(side), "kTileLines": _tile_lines(side)}

    def side_arguments(side: Side) -> tuple[Argument, ...]:
        return _side_arguments(side, _tiles(side) * (side in sides), is_plain)

    config: Fields = {
        **planes.config(),
        "kIsPlain": is_plain,
        "kThreads": _CUT_THREADS,
        "kResidentBlocks": _CUT_RESIDENT_BLOCKS,
        "A": side_config(planes.a),
        "B": side_config(planes.b),
    }
    # The plain cut seldom has work, and a small grid returns sooner.
    tiles, resident = sum(map(_tiles, sides)), _CUT_RESIDENT_BLOCKS * device.multiprocessors
    return Launch(
        Kernel(_operand_source("residue/cut.cuh", planes, config), device.architecture),
        device.compiled_for,
        (
            *side_arguments(planes.a),
            *side_arguments(planes.b),
            Pointers((planes.verdicts_position,)),
            Words(words_of(verdicts)),
        ),
        blocks=min(tiles, resident) if is_plain else tiles,
        threads=_CUT_THREADS,
    )


def rebuilt_tiles(planes: Planes) -> int:
    return arguments.tile_count(planes.problem, _REBUILT_ROWS, _STAGED_COLUMNS)


def rebuild(planes: Planes, verdicts: Verdicts | None, device: Device) -> Launch:
    shifts = (side.positions.shifts for side in (planes.a, planes.b))
    config: Fields = {
        **planes.config(),
        **(verdicts.config(planes) if verdicts else {"kTileRows": 1, "kTileColumns": 1}),
        "kBlockRows": _REBUILT_ROWS,
        "A": {"kParts": planes.a.parts},
        "B": {"kParts": planes.b.parts},
    }
    source = kernel_source("residue/rebuild.cuh", planes.whole, config, tables(planes.moduli))
    return Launch(
        Kernel(source, device.architecture),
        device.compiled_for,
        (
            Pointers((planes.sums_position, *shifts, planes.verdicts_position)),
            Words((*planes.target_words(), *planes.sum_strides, *words_of(verdicts))),
            arguments.epilogue_buffers(planes.problem),
        ),
        blocks=rebuilt_tiles(planes),
        threads=32 * _REBUILT_ROWS,
    )
