"""Lists the ways for a block to take a chain, and scores them as a single product's are scored."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jax_gemm.families.parts import occupancy
from jax_gemm.families.parts.banks import WARP
from jax_gemm.families.tiny import chain_slots
from jax_gemm.families.tiny.chain_slots import Settled
from jax_gemm.families.tiny.cost import RUN_BYTES, SPARE_REGISTERS, Effort, Runs, Tiling
from jax_gemm.families.tiny.runs import Run
from jax_gemm.families.tiny.tiling import tilings
from jax_gemm.model import chain_products
from jax_gemm.model.chain import Chain, Stage
from jax_gemm.model.device import Device
from jax_gemm.model.elements import CHUNK_BYTES
from jax_gemm.model.integers import round_up
from jax_gemm.model.problem import Problem

_PADDINGS = 3  # none, between matrices, and between lines
_THREADS = (128, 256)
_RUN_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024)
_FORMULA_REGISTERS = 28
_INDEXING_INSTRUCTIONS = 10  # for a thread to find its element
_READ_INSTRUCTIONS = 3
_BARRIER = Effort(issuing=8, banks=0, serial=30)


class ChainBlocking(NamedTuple):
    """A configuration of `tiny` for a chain."""

    threads: int
    matrices: int  # the members of the batch in one block's run
    padding: int  # a level of `chain_slots.padded`


class Arrangement(NamedTuple):
    """All that follows from a blocking."""

    runs: Sequence[Settled]  # of each slot
    places: Sequence[range]  # of each slot, in shared memory
    tilings: Sequence[Tiling | None]  # of each stage that multiplies
    resident_blocks: int  # with registers to spare
    cycles: float  # for one member

    @property
    def shared_bytes(self) -> int:
        return max(x.stop for x in self.places)


def formula_instructions(stage: Stage) -> int:
    """For one element of its target, beyond any product."""
    each_term = stage.formula.cost + _READ_INSTRUCTIONS * len(stage.sources)
    return stage.terms * each_term + _INDEXING_INSTRUCTIONS * (not stage.factors)


@functools.lru_cache(maxsize=16)
def ranked(chain: Chain, device: Device) -> dict[ChainBlocking, Arrangement]:
    """Each configuration that fits, the likely fastest first."""
    return dict(sorted(_options(chain, device), key=lambda option: option[1].cycles))


def _options(chain: Chain, device: Device) -> Iterator[tuple[ChainBlocking, Arrangement]]:
    plain, seen = chain_slots.runs_of(chain), []
    for level in range(_PADDINGS):
        if (runs := [chain_slots.padded(x, level) for x in plain]) in seen:
            continue
        seen.append(runs)
        for matrices, places in _run_lengths(chain, runs, device):
            for threads in _THREADS:
                blocking = ChainBlocking(threads, matrices, level)
                yield blocking, _arranged(chain, runs, places, blocking, device)


def _run_lengths(
    chain: Chain, runs: Sequence[Settled], device: Device
) -> list[tuple[int, list[range]]]:
    """Those whose slots take a fitting share of shared memory, or else the nearest to that."""
    found: list[tuple[int, list[range]]] = []
    for matrices in _RUN_LENGTHS:
        places = chain_slots.placed(chain.lifetimes, [x.bytes_held(matrices) for x in runs])
        size = max(x.stop for x in places)
        if size > (RUN_BYTES[1] if found else device.shared_bytes):
            break
        found = [*found * (size > RUN_BYTES[0]), (matrices, places)]
    return found


def _arranged(
    chain: Chain,
    runs: Sequence[Settled],
    places: Sequence[range],
    blocking: ChainBlocking,
    device: Device,
) -> Arrangement:
    threads, matrices, _ = blocking
    shared_bytes = max(x.stop for x in places)

    def resident_blocks(registers: int) -> int:
        held = round_up(registers + SPARE_REGISTERS, 8)
        return max(1, occupancy.resident_blocks(threads, held, shared_bytes, device.shared_bytes))

    @functools.cache
    def best_tiling(problem: Problem, own: Runs) -> Tiling:
        def cycles_if_all_were_alike(tiling: Tiling) -> float:
            whole = (len(chain.products) * x for x in tiling.effort(matrices, threads))
            return Effort(*whole).cycles(resident_blocks(tiling.registers))

        return min(_tilings(problem, own, device), key=cycles_if_all_were_alike)

    chosen = [best_tiling(*_posed(chain, x, runs)) if x.factors else None for x in chain.stages]
    efforts = [x.effort(matrices, threads) for x in chosen if x] + [_BARRIER] * len(chosen)
    for stage in chain.stages:
        elements = matrices * chain.slots[stage.target].elements
        wavefronts = _formula_wavefronts(
            stage, runs[stage.target], *(runs[x] for x in stage.sources)
        )
        efforts.append(Effort.of(elements, threads, formula_instructions(stage), wavefronts))
    resident = resident_blocks(max(x.registers if x else _FORMULA_REGISTERS for x in chosen))
    cycles = Effort(*map(sum, zip(*efforts, strict=True))).cycles(resident)
    return Arrangement(runs, places, chosen, resident, cycles / matrices)


def _posed(chain: Chain, product: Stage, runs: Sequence[Settled]) -> tuple[Problem, Runs]:
    a, b = (dataclasses.replace(runs[x.slot], outer_major=x.k_major) for x in product.factors)
    # A thread reads as many columns of b at once as it stores, even if it stores a narrower type.
    c = dataclasses.replace(runs[product.target], most_vector=CHUNK_BYTES // b.element_bytes)
    return chain_products.of_one_member(chain, product), (a, b, c)


@functools.lru_cache(maxsize=128)
def _tilings(problem: Problem, runs: Runs, device: Device) -> list[Tiling]:
    return list(tilings(problem, runs, device))


@functools.lru_cache(maxsize=128)
def _formula_wavefronts(stage: Stage, target: Run, *sources: Run) -> float:
    """For a warp to compute 32 neighbouring elements of the target."""
    matrix, offset = np.divmod(np.arange(4 * WARP), target.lines * target.length)
    total = 0.0
    for operand, run in zip(stage.formula.operands, sources, strict=True):
        index, element = offset * stage.terms, np.zeros_like(offset)
        for size, stride in reversed(operand.walk):
            index, element = index // size, element + index % size * stride
        total += run.wavefronts(run.offsets(matrix, *np.divmod(element, run.length)), 1)
    stored = 0 if stage.factors else max(1, target.element_bytes // 4)
    return stage.terms * total + stored
