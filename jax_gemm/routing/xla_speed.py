"""Estimates how XLA runs a lone, plain product and how long it takes, as of JAX 0.11 on Hopper."""

import math
from collections.abc import Collection

from jax_gemm.families.parts import estimates
from jax_gemm.families.parts.estimates import XLA_TILE_SIDE, Work
from jax_gemm.families.parts.pace import Pace
from jax_gemm.model.device import Device
from jax_gemm.model.elements import CHUNK_BYTES, HALF_FLOATS, REAL_PARTS, is_exact
from jax_gemm.model.integers import ceil_div, power_of_two_at_most
from jax_gemm.model.problem import BUFFERS, Axis, Buffer, Problem, total_size, walk

_LEAST_TILED = 100  # XLA tiles a product only if its two matrices have this many elements


def _roles(problem: Problem) -> tuple[list[Axis], ...]:
    """The batch, row and column axes. An axis that one operand lacks counts as rows or columns."""
    kept = sorted((axis for axis in problem.axes if axis.c), key=lambda axis: -axis.c)
    roles = ((True, True), (True, False), (False, True))
    return tuple([axis for axis in kept if (axis.a > 0, axis.b > 0) == role] for role in roles)


def _splits(problem: Problem, batch: int, m: int, n: int, device: Device) -> int:
    """The number of parts that XLA cuts each sum into when there are too few tiles for the GPU."""
    tiles, k = batch * ceil_div(m, XLA_TILE_SIDE) * ceil_div(n, XLA_TILE_SIDE), problem.k_size
    is_narrow_integer = is_exact(problem.dtype) and problem.element_bytes("a") < 4
    is_short = k < (200 if is_narrow_integer else 500) * math.sqrt(tiles)
    if is_short or problem.dtype == "int32" or (batch > 4 and m * n < 200):
        return 1
    return power_of_two_at_most(min(128, device.multiprocessors / tiles, max(2, k / 200)))


def is_a_loop(problem: Problem) -> bool:
    """Whether XLA runs it as an elementwise loop or a reduction, and so can fuse its neighbours."""
    batch, m, n = map(total_size, _roles(problem))
    if problem.k_size == 1 or _is_a_reduction(problem, batch, m, n):
        return True
    if is_exact(problem.dtype):
        return not _widens_bytes(problem)
    return problem.dtype == "float32" and (m + n) * problem.k_size < _LEAST_TILED


def _is_a_reduction(problem: Problem, batch: int, m: int, n: int) -> bool:
    return min(m, n) == 1 and not (batch == 1 and problem.dtype in HALF_FLOATS)


def _widens_bytes(problem: Problem) -> bool:
    """Whether it is int8 to int32, the one integer product that XLA gives to the tensor cores."""
    return (problem.dtype, problem.out_dtype) == ("int8", "int32") and not problem.converted


def work(problem: Problem, device: Device, copied: Collection[Buffer] = BUFFERS) -> list[Work]:
    """XLA's launches for the product. Its copies are listed only for the `copied` buffers."""
    batch, m, n = map(total_size, _roles(problem))
    if problem.k_size == 1:
        return [_outer_product(problem)]
    if _is_a_reduction(problem, batch, m, n):
        return _reduction(problem, "a" if m > n else "b")
    splits = _splits(problem, batch, m, n, device)
    product = (
        _loop(problem, splits)
        if is_a_loop(problem)
        else _tiles(problem, device, (batch, m, n), splits)
    )
    return [*_copies(problem, splits, copied), product, *estimates.partial_sums(problem, splits)]


def seconds(launches: list[Work], pace: Pace | None = None) -> float:
    """The time of XLA's launches. XLA times its own kernels and cuBLAS's, and keeps the faster."""
    on_cublas = [x._replace(kind=x.kind.replace("xla tiles", "cublas")) for x in launches]
    return min(estimates.seconds(launches, pace), estimates.seconds(on_cublas, pace))


def _copies(problem: Problem, splits: int, copied: Collection[Buffer]) -> list[Work]:
    """An operand is copied to conjugate it, to pad its sums, or to join its rows into one axis."""
    _, rows, columns = _roles(problem)
    result = _copy(problem, "c", rows, splits) or _copy(problem, "c", columns, splits)
    each = {
        "a": _copy(problem, "a", rows, splits),
        "b": _copy(problem, "b", columns, splits),
        "c": result,
    }
    return [launch for buffer in copied for launch in each[buffer]]


def _copy(problem: Problem, buffer: Buffer, axes: list[Axis], splits: int) -> list[Work]:
    size = problem.element_bytes(buffer)
    transposes = len(walk(axes, buffer)) > 1 or (buffer != "c" and len(walk(problem.k, buffer)) > 1)
    pads = buffer != "c" and splits > 1 and problem.k_size * size % (CHUNK_BYTES * splits)
    if transposes or pads or problem.is_conjugated(buffer):
        return [estimates.copy(problem.buffer_bytes(buffer) // size, size, transposes)]
    return []


def _outer_product(problem: Problem) -> Work:
    outputs = problem.outputs
    loads = {
        "bytes": problem.bytes,
        "outputs": outputs,
        "odd outputs": outputs * (outputs % 4 > 0),
        "wide bytes": problem.buffer_bytes("c") * (problem.element_bytes("c") > 4),
    }
    return Work("xla outer product", loads)


def _reduction(problem: Problem, larger: Buffer) -> list[Work]:
    products, k = total_size(problem.axes), problem.k_size
    along_k = estimates.runs_along_k(problem, larger)
    loads = {
        "bytes": problem.bytes,
        "products": products,
        "odd products": products * estimates.oddness(problem, larger),
        "short rows": along_k * problem.outputs,
        "bytes across k": (not along_k) * problem.bytes,
        "steps": min(k, 2048),
        "steps across k": (not along_k) * min(k, 8192),
    }
    # XLA cannot fuse a complex128 product that it must also conjugate and read across k.
    is_apart = problem.dtype == "complex128" and problem.is_conjugated(larger) and not along_k
    return [
        *[estimates.copy(products, 16, transposes=False)] * is_apart,
        Work("xla reduction", loads),
    ]


def _tiles(problem: Problem, device: Device, sizes: tuple[int, int, int], splits: int) -> Work:
    batch, m, n = sizes
    if (m + n) * problem.k_size < _LEAST_TILED and problem.dtype in HALF_FLOATS:
        return Work("xla padded", {"matrices": batch})
    loads = estimates.tiled_loads(problem, device, sizes, splits)
    if _widens_bytes(problem):
        return Work("xla tiles float16", {name: load / 2 for name, load in loads.items()})
    library = "cublas" if problem.dtype in REAL_PARTS else "xla tiles"
    return Work(f"{library} {estimates.arithmetic_of(problem)}", loads)


def _loop(problem: Problem, splits: int) -> Work:
    """The work of XLA's loop kernel, in which each thread computes one output."""
    problem = problem.with_row_major_result()
    products, size, depth = total_size(problem.axes), problem.element_bytes("a"), problem.k_size
    apart = min(1, depth / splits * size / 128) * min(1, problem.n.size / 32)
    strided = estimates.runs_along_k(problem, "b") * products * apart
    loads = {
        "bytes": problem.bytes,
        "products": products,
        "multiplied bytes": products * size,
        "strided products": strided,
        "strided bytes": strided * size,
        "odd products": products * (problem.n.size % 4 > 0),
        "outputs": problem.outputs * splits,
        "steps": depth / splits,
        "steps between whole pages": (problem.n.size * size % 1024 == 0) * depth / splits,
    }
    return Work("xla int32 loop" if problem.dtype == "int32" else "xla loop", loads)
