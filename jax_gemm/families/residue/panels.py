"""Cuts a residue product into chunks of its sum, and into panels that take the scratch in turn."""

import dataclasses
import functools
from collections.abc import Iterator

from jax_gemm.families.parts import estimates, partial_sums
from jax_gemm.families.parts.pace import pace_of
from jax_gemm.families.residue import costs, product
from jax_gemm.families.residue.planes import Planes
from jax_gemm.model.device import Device
from jax_gemm.model.elements import is_exact
from jax_gemm.model.integers import ceil_div, round_up
from jax_gemm.model.plan import allowed_scratch_bytes
from jax_gemm.model.problem import Axis, Problem

_SIDE = 128  # of a tile, roughly. A panel's rows or columns are a multiple of it
_LEAST_CHUNK = 256
_MOST_PANELS = 9  # a call has at most 64 launches
_ROOM_FOR_VERDICTS = 1.01


def _longest_chunk(problem: Problem) -> int:
    """So that 32 bits hold a sum of products of bytes, unless only its last bits count."""
    if not is_exact(problem.dtype):
        return 2**16
    return 2**14 if problem.element_bytes("a") == 8 else problem.k_size


def _in_chunks(problem: Problem, device: Device) -> Planes:
    """Also where a small result would leave multiprocessors idle, were it refused."""
    planes = Planes(problem, problem)
    rows, columns = (ceil_div(x.lines * x.parts, _SIDE) for x in (planes.a, planes.b))
    tiles = problem.batch_size * (rows * (rows + 1) // 2 if problem.gram else rows * columns)
    wanted = min(device.multiprocessors // tiles, problem.k_size // _LEAST_CHUNK)

    def no_longer_than(longest: int) -> Problem:
        needed = ceil_div(problem.k_size, longest)
        return partial_sums.in_chunks(problem, round_up(needed, max(wanted, 1)))

    fewest = no_longer_than(_longest_chunk(problem))
    options = [Planes(fewest, fewest)]
    if fewest.chunks == 1 or not planes.is_guarded:
        return options[0]
    # Chunks that are short enough to be read once take more instructions, and have more results.
    held = no_longer_than(planes.longest_held)
    options.append(Planes(held, held, reads_once=True))
    return min(options, key=lambda x: _seconds(problem, x, device))


def _seconds(problem: Problem, planes: Planes, device: Device) -> float:
    launches = costs.of_accepted_data(planes, device, product.fastest(planes, device))
    launches += estimates.partial_sums(problem, planes.whole.chunks)
    return estimates.seconds(launches, pace_of(device, problem.dtype))


def _along(planes: Planes, axis: Axis, count: int) -> Iterator[Planes]:
    whole = planes.whole
    length = round_up(ceil_div(axis.size, count), 1 if axis in whole.batch else _SIDE)
    for first in range(0, axis.size, length):
        part = {axis: axis._replace(size=min(length, axis.size - first))}
        *batch, m, n = (part.get(x, x) for x in (*whole.batch, whole.m, whole.n))
        origin = Axis(1, first * axis.a, first * axis.b, first * axis.c)
        panel = dataclasses.replace(whole, batch=tuple(batch), m=m, n=n)
        if whole.whole_k and axis == whole.batch[0]:  # only the last panel has the short chunk
            terms = min(length * whole.k_size, whole.whole_k - first * whole.k_size)
            panel = dataclasses.replace(panel, whole_k=terms)
        yield dataclasses.replace(planes, problem=panel, origin=origin)


@functools.lru_cache(maxsize=16)
def panels_of(problem: Problem, device: Device) -> list[Planes]:
    """The fewest that keep to the memory rule, or come nearest. The first is the largest."""
    planes = _in_chunks(problem, device)
    whole, panels = planes.whole, [planes]
    allowed = allowed_scratch_bytes(problem.bytes) - (whole.chunks > 1) * whole.buffer_bytes("c")
    axes = (*whole.batch, *(() if problem.gram else (whole.m, whole.n)))
    for count in range(2, _MOST_PANELS + 1):
        if _ROOM_FOR_VERDICTS * sum(panels[0].scratch_bytes) <= allowed:
            return panels
        options = [panels, *(list(_along(planes, x, count)) for x in axes if x.size > 1)]
        panels = min(options, key=lambda each: sum(each[0].scratch_bytes))
    if problem.gram and is_exact(problem.dtype):  # both triangles come out the same
        return panels_of(dataclasses.replace(problem, gram=False), device)
    return panels
