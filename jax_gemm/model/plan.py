"""What an implementation makes of a Problem: one custom call, and any copies around it."""

import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import NamedTuple

MAX_BLOCKS = 2**31 - 1
_SPARE_BYTES = 64 << 20


def allowed_scratch_bytes(touched_bytes: int) -> int:
    """The memory rule, for operands and results of this size."""
    return 2 * touched_bytes + _SPARE_BYTES


class Pointer(NamedTuple):
    buffer: int  # its position in the call


class Pointers(NamedTuple):
    """A struct of pointers, passed by value. None is a null pointer."""

    buffers: tuple[int | None, ...]


class Words(NamedTuple):
    """A struct of 64-bit integers, passed by value."""

    values: tuple[int, ...]


class TensorMap(NamedTuple):
    """A TMA view of a buffer, contiguous axis first."""

    buffer: int
    element_bytes: int
    swizzle_bytes: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    box: tuple[int, ...]
    rounds_to_tf32: bool = False  # float32, as it is loaded


class Kernel(NamedTuple):
    source: str
    architecture: str
    needs_cutlass: bool = False


Argument = Pointer | Pointers | Words | TensorMap


@dataclasses.dataclass(frozen=True)
class Launch:
    kernel: Kernel
    capability: int
    arguments: tuple[Argument, ...]
    blocks: int
    threads: int
    cluster: int = 1
    shared_bytes: int = 0

    def renumbered(self, position: Callable[[int], int]) -> "Launch":
        """For a call that has its buffers in other positions."""

        def moved(argument: Argument) -> Argument:
            if isinstance(argument, Pointers):
                return Pointers(tuple(x if x is None else position(x) for x in argument.buffers))
            if isinstance(argument, Words):
                return argument
            return argument._replace(buffer=position(argument.buffer))

        return dataclasses.replace(self, arguments=tuple(map(moved, self.arguments)))


@dataclasses.dataclass(frozen=True)
class Passes:
    """Launches that run in turn. Scratch buffers follow the result, and start out as rubbish."""

    launches: tuple[Launch, ...]
    scratch_bytes: tuple[int, ...]


class HostExtras(enum.IntEnum):
    """What the operands after a and b are."""

    NONE = 0
    SCALING = 1
    INDICES = 2
    GROUPED_ROWS = 3
    GROUPED_SUMS = 4


@dataclasses.dataclass(frozen=True)
class HostLoops:
    """The axes that the CPU handler runs over, as (size, a, b, c) tuples."""

    kept: tuple[tuple[int, ...], ...]
    summed: tuple[tuple[int, ...], ...]
    conjugated: tuple[bool, bool] = (False, False)
    extras: HostExtras = HostExtras.NONE


class BlasMatrices(NamedTuple):
    """Column-major matrices, or a table of pointers to them."""

    buffer: int
    byte_offset: int
    operation: str  # "N", "T" or "C"
    leading: int
    stride: int


class BlasCall(NamedTuple):
    sizes: tuple[int, int, int, int]  # m, n, k and batch, in cuBLAS's terms
    dtype: str
    out_dtype: str
    tf32: bool
    tables: bool
    scalars: tuple[int, int] | None  # the buffers of alpha and beta
    matrices: tuple[BlasMatrices, ...]  # a, b and c


@dataclasses.dataclass(frozen=True)
class BlasSteps:
    """cuBLAS calls, and launches of one helper kernel. Scratch starts with cuBLAS's workspace."""

    steps: tuple[Launch | BlasCall, ...]
    workspace_bytes: int
    scratch_bytes: int


class Repack(NamedTuple):
    """How the buffer that a kernel sees differs from JAX's. XLA does the copy, and can fuse it.

    JAX's buffer, viewed as `shape` and transposed by `permutation`, is cut into lines of
    `line_length` elements that lie `line_pitch` apart. Those make matrices of `matrix_length`
    elements, which lie `matrix_pitch` apart.
    """

    shape: tuple[int, ...]
    permutation: tuple[int, ...]
    line_length: int
    line_pitch: int
    matrix_length: int
    matrix_pitch: int


Call = Launch | Passes | HostLoops | BlasSteps


@dataclasses.dataclass(frozen=True)
class Plan:
    call: Call
    summary: str
    repacks: Mapping[int, Repack] = dataclasses.field(default_factory=dict)  # by position
    hermitian: bool = False  # the result of a Gram product is exactly so as it stands
    slots: int = 0  # if rows are reduced, the states that each reducer leaves for one
    rounded: int | None = None  # the position of a float32 operand that XLA first rounds to TF32
