"""Products whose rows are reduced: which the kernels take, and how blocks share a row of tiles."""

from typing import NamedTuple

from jax_gemm.families.parts import arguments
from jax_gemm.families.parts.source import Fields
from jax_gemm.model.elements import CHUNK_BYTES
from jax_gemm.model.integers import ceil_div
from jax_gemm.model.problem import Problem

WARP_BYTES = CHUNK_BYTES  # the scratch of ReducingEpilogue, if it holds no operands
_MOST_SUMS = 128
_LIGHT_STATE_BYTES = 16
_LONGEST_ROW = 2**29  # so that a run's first column, found by multiplying, has 31 bits
_MOST_RUNS = 256
_SLOT_BYTES = 32 << 20  # for all the slots, unless the operands are larger
_HELD_BYTES = 16 << 20  # of a, which L2 keeps while b streams through
_REREADING_COST = 1.3
_WHOLE_LOAD_INSTRUCTIONS = 12  # the wait for it


class Runs(NamedTuple):
    """A row of tiles is cut into a `number` of runs. The last may be shorter."""

    number: int
    length: int


def refusal(problem: Problem) -> str | None:
    """For a problem with one K axis, if it reduces."""
    if not (problem.reduces and problem.epilogue):
        return None
    length = problem.epilogue.row_length
    if (problem.n.size, problem.n.c) != (length, 1) or problem.m.c not in (0, length):
        return "it reduces only whole rows of matrices, which must lie in order"
    if problem.has_narrow_operand or problem.has_real_operand or len(problem.k) > 1:
        return "it reduces only a product of two plain operands, summed along one axis"
    if cause := arguments.broadcast_refusal(problem):
        return cause
    return f"it reduces rows of at most {_LONGEST_ROW} elements" if length > _LONGEST_ROW else None


def most_sums(problem: Problem) -> int:
    """That a thread can hold beside its reducers."""
    assert problem.epilogue is not None
    if problem.epilogue.state_bytes > _LIGHT_STATE_BYTES:
        return 32
    return _MOST_SUMS if len(problem.epilogue.reducers) <= 2 else 64


def is_light(problem: Problem) -> bool:
    """Whether its reducers leave a thread the registers for the largest tiles."""
    return most_sums(problem) == _MOST_SUMS


def instructions(problem: Problem) -> float:
    """For each element. A thread loads four elements' share of a row at once."""
    assert problem.epilogue is not None
    loads = sum(x.walk[-1][1] for x in problem.epilogue.operands if not x.is_scalar)
    return (
        problem.epilogue.cost + loads / 4 + _WHOLE_LOAD_INSTRUCTIONS * problem.epilogue.whole_loads
    )


def runs(problem: Problem, tile: tuple[int, int], at_once: int, slots: int = 1) -> Runs:
    """The likely fastest for `at_once` blocks. A run fills `slots`."""
    height, width = tile
    rows, columns = (
        problem.batch_size * ceil_div(problem.m.size, height),
        ceil_div(problem.n.size, width),
    )
    row_bytes = min(height, problem.m.size) * problem.k_size * problem.element_bytes("a")

    def cost(option: Runs) -> float:
        held = min(rows, ceil_div(at_once, option.number)) * row_bytes
        waves = ceil_div(rows * option.number, at_once)
        return waves * (option.length + 1) * (_REREADING_COST if held > _HELD_BYTES else 1)

    fitting = max(_SLOT_BYTES, problem.bytes) // (slots * problem.buffer_bytes("c"))
    counts = range(1, max(1, min(columns, fitting, _MOST_RUNS)) + 1)
    lengths = dict.fromkeys(ceil_div(columns, x) for x in counts)
    return min((Runs(ceil_div(columns, x), x) for x in lengths), key=cost)


def config(problem: Problem, tile_columns: int, held_tiles: int) -> Fields:
    """As ffi/kernels/loops/reducing.cuh asks."""
    return {
        "Terms": "jax_gemm::Terms",
        "kHeldTiles": held_tiles,
        "kRaggedEdge": problem.n.size % tile_columns > 0,
    }
