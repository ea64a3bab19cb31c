"""Estimates how long a product takes, from the loads that its launches put on the GPU.

A load is anything that can set a launch's pace, such as its bytes or its multiplications.
costs.json has the picoseconds that a unit of each takes on Hopper, as fitted by tuning/fit.py.
"""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from jax_gemm.families.parts.pace import Pace
from jax_gemm.model.device import Device
from jax_gemm.model.elements import CHUNK_BYTES, REAL_PARTS, STORED, is_exact
from jax_gemm.model.integers import ceil_div, round_up
from jax_gemm.model.plan import Repack
from jax_gemm.model.problem import BUFFERS, Buffer, Problem

COSTS_FILE = Path(__file__).with_name("costs.json")
_FITTED = json.loads(COSTS_FILE.read_text())
_MMA_CYCLE = 590
# The passes that no timed problem has are set by hand, from timings of their own.
_COSTS: dict[str, dict[str, float]] = {
    **_FITTED,
    "gather": {"start": 1.5e6, "bytes": 0.37, "elements": 0.7},
    "gathered reduction": {"start": 2.9e6, "bytes": 0.2, "rows": 60, "products across k": 2.2},
    "scatter": {"start": 2.5e6, "elements": 1.2, "read elements": 1.5},
    "sort": {"start": 50e6, "pairs": 150},
    "loop steps": {"start": 0, "steps": 30e6},
    "mma": {"start": 2.5e6, "bytes": 0.23, "mma cycles": _MMA_CYCLE},
    "split": {**_FITTED["split"], "mma cycles": _MMA_CYCLE},
    "hopper widening": {
        "start": 1e6,
        "bytes": 0.21,
        "cycles": 505,
        "cycles at the power limit": 380,
    },
    "widening": {"start": 1e6, "bytes": 0.28, "elements": 0.55},
    "row reduction": {"start": 2e6, "bytes": 0.23, "instructions": 0.03},
    "residue pass": {"start": 2.5e6, "bytes": 0.245, "instructions": 0.05},
    "row sums": {"start": 3e6, "bytes": 0.27, "steps": 400e3},
    "epilogue": {"start": 0, "bytes": 0.35, "instructions": 0.07},
}

# The cost of one multiplication without tensor cores, relative to float32.
_EFFORTS = {"float64": 2.2, "complex64": 3.4, "complex128": 8, "int64": 6.4, "uint64": 6.4}
_INTEGER_EFFORT = 1.5
_INSTRUCTIONS_A_COPY = 20  # XLA's loops run this many in the time that it takes to move an element
_L2_BYTES = 32 << 20
XLA_TILE_SIDE = 200  # roughly, of the tiles that XLA counts when it decides to split a sum
_RAMP_PRODUCTS = 2e9  # fewer multiplications than this do not keep the GPU full


class Work(NamedTuple):
    """The loads that one launch puts on the GPU."""

    kind: str  # a key of costs.json
    loads: Mapping[str, float]
    temporary_bytes: int = 0
    doubt: float = 1  # above 1 if it now and then takes far longer than its loads say
    # Its time as a multiple of that of XLA's own product, where timings show that the two keep in
    # step. That is far more exact than the ratio of two estimates.
    beside_xla: float | None = None

    def times(self, count: float) -> "Work":
        ratio = self.beside_xla and count * self.beside_xla
        return self._replace(doubt=count * self.doubt, beside_xla=ratio)


def seconds(
    launches: list[Work],
    pace: Pace | None = None,
    all_costs: Mapping[str, Mapping[str, float]] = _COSTS,
) -> float:
    """The launches' total time, by default on the fitted card.

    A launch's loads partly overlap, so they add in quadrature.
    """
    total = 0.0
    for kind, loads, *_ in launches:
        costs = all_costs[kind]
        if pace:
            loads = {name: x * pace.slowdown(kind, name) for name, x in loads.items()}
        total += costs["start"] + math.hypot(*(x * costs.get(name, 0) for name, x in loads.items()))
    return total * 1e-12


def effort(problem: Problem) -> float:
    usual = _EFFORTS.get(problem.dtype, _INTEGER_EFFORT if is_exact(problem.dtype) else 1)
    return usual / (2 if problem.has_real_operand else 1)


def oddness(problem: Problem, buffer: Buffer) -> float:
    """How misaligned a buffer's lines are: from 0 if aligned to 16 bytes, to 1 if only to 2."""
    strides = (axis.stride(buffer) for axis in problem.axes if axis.size > 1)
    size = problem.element_bytes(buffer)
    alignment = math.gcd(CHUNK_BYTES, *(stride * size for stride in strides if stride > 1))
    return math.log2(CHUNK_BYTES // alignment) / 3


def runs_along_k(problem: Problem, buffer: Buffer) -> bool:
    outer = problem.outer(buffer)
    return outer.size == 1 or min(x.stride(buffer) for x in problem.k) < outer.stride(buffer)


def copy(elements: int, element_bytes: int, transposes: bool) -> Work:
    """One of XLA's passes over an array."""
    loads = {"bytes": elements * element_bytes, "elements": elements}
    return Work("transposition" if transposes else "copy", loads, elements * element_bytes)


def elementwise(elements: int, moved_bytes: int, instructions: float = 0) -> Work:
    """One of XLA's loops, which reads and writes `moved_bytes` in all."""
    slowing = max(1, instructions / _INSTRUCTIONS_A_COPY)
    return Work("copy", {"bytes": moved_bytes / 2, "elements": elements * slowing})


def widening(problem: Problem, buffer: Buffer, read_bytes: int) -> Work:
    """XLA's pass that stores what some codes stand for. L2 takes the first of that at no cost."""
    written = problem.buffer_bytes(buffer)
    moved = read_bytes + max(0, written - _L2_BYTES)
    loads = {"bytes": moved, "elements": written / problem.element_bytes(buffer)}
    return Work("widening", loads, written)


def moved_bytes(problem: Problem) -> float:
    """The bytes moved. An indexed matrix is read for each pair, and counts less if L2 holds it."""
    if not problem.indexing:
        return problem.bytes
    total = float(problem.buffer_bytes("c"))
    for buffer, matrix_bytes in zip(BUFFERS[:2], problem.matrix_bytes, strict=False):
        is_held = problem.buffer_bytes(buffer) < min(_L2_BYTES, problem.pairs * matrix_bytes)
        total += problem.pairs * matrix_bytes * (0.55 if is_held else 1)
    return total


def further_result_bytes(problem: Problem) -> int:
    dtypes = problem.last_steps.result_dtypes[1:] if problem.last_steps else []
    return (not problem.reduces) * problem.outputs * sum(STORED[dtype].bytes for dtype in dtypes)


def epilogue_bytes(problem: Problem) -> int:
    """The bytes that the epilogue or scaling reads and writes, beyond the product's own."""
    operands = problem.last_steps.operands if problem.last_steps else ()
    read = problem.outputs * sum(STORED[x.dtype].bytes for x in operands if x.is_whole)
    return read + further_result_bytes(problem)


def epilogue(problem: Problem) -> list[Work]:
    """The work that an epilogue or scaling adds to a kernel that cannot hide it behind products."""
    cost = problem.epilogue.cost if problem.epilogue else 0
    loads = {"bytes": epilogue_bytes(problem), "instructions": cost * problem.outputs}
    return [Work("epilogue", loads)] if any(loads.values()) else []


def copies(staged: Problem, repacks: Mapping[int, Repack]) -> Iterator[Work]:
    for buffer in BUFFERS:
        if repack := repacks.get(staged.position(buffer)):
            elements, size = math.prod(repack.shape), staged.element_bytes(buffer)
            if list(repack.permutation) != sorted(repack.permutation):
                yield copy(elements, size, transposes=True)
            if (repack.line_pitch, repack.matrix_pitch) != (
                repack.line_length,
                repack.matrix_length,
            ):
                yield copy(elements // repack.line_length * repack.line_pitch, size, False)


def partial_sums(problem: Problem, splits: int) -> list[Work]:
    """The pass that adds up the parts of each sum, if the sums are split."""
    loads = {"bytes": splits * problem.outputs * max(4, problem.element_bytes("c"))}
    return [Work("partial sums", loads, loads["bytes"])] if splits > 1 else []


def arithmetic_of(problem: Problem) -> str:
    """A name for the arithmetic, shared by the types that a library multiplies equally fast."""
    if is_exact(problem.dtype):
        return "int8"
    has_tf32 = REAL_PARTS.get(problem.dtype, problem.dtype) == "float32"
    return problem.dtype.removeprefix("b") + " highest" * (has_tf32 and problem.highest)


def tiled_loads(
    problem: Problem, device: Device, sizes: tuple[int, int, int], splits: int = 1
) -> dict[str, float]:
    """The loads of a library's kernel, whose tiles are unknown. `sizes` are the batch, M and N."""
    batch, m, n = sizes
    (few, many), k = sorted((m, n)), problem.k_size
    a, b, c = map(problem.buffer_bytes, BUFFERS)
    along_k = [runs_along_k(problem, x) for x in BUFFERS[:2]]
    # A sum that is split among blocks is first padded to whole chunks, and so is aligned.
    odd_a, odd_b = (
        0 if splits > 1 and along else oddness(problem, x)
        for x, along in zip(BUFFERS, along_k, strict=False)
    )
    odd_c = oddness(problem, "c")
    odd_along_k = odd_a * a * along_k[0] + odd_b * b * along_k[1]
    shares_sums = batch * splits == 1 and not is_exact(problem.dtype)  # cuBLAS splits K by itself
    products = batch * m * n * k
    padded = batch * round_up(few, 32) * round_up(many, 32) * round_up(k, 8)
    steps = (not shares_sums) * k / splits
    tiles = batch * splits * ceil_div(m, 64) * ceil_div(n, 64)
    idle = round_up(tiles, device.multiprocessors) - tiles
    return {
        "bytes": moved_bytes(problem) + c * (splits - 1),
        "written bytes": c * splits,
        "odd read bytes": odd_a * a + odd_b * b,
        "odd bytes along k": odd_along_k,
        "odd written bytes": odd_c * c,
        "products": products,
        "first products": min(products, _RAMP_PRODUCTS),
        "padding": padded - products,
        "idle products": (not shares_sums) * idle * min(m, 64) * min(n, 64) * k / splits,
        "odd products": (odd_a**2 + odd_b**2) * products,
        # However slightly a sum is misaligned, it rules out the fastest kernels.
        "products of odd sums": bool(odd_along_k) * products,
        "products into odd rows": odd_c * products,
        "products across k": (not all(along_k)) * products,
        "streamed elements": batch * many * k,
        "outputs": batch * m * n * splits,
        "lines": batch * many * splits,
        "matrices": batch * splits,
        "steps": steps,
        "odd steps": max(odd_a, odd_b) * steps,
        "shared steps": shares_sums * math.sqrt(k),
    }
