"""A product as the implementations see it: axes with strides into three flat buffers."""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, Self

from jax_gemm.model.chain import Chain
from jax_gemm.model.elements import FP8_RESULTS, REAL_PARTS, STORED
from jax_gemm.model.epilogue import Epilogue, scaling_epilogue
from jax_gemm.model.integers import ceil_div
from jax_gemm.model.narrow import Narrow, bits_of
from jax_gemm.model.signature import Signature, numbered

Buffer = Literal["a", "b", "c"]
BUFFERS: tuple[Buffer, ...] = ("a", "b", "c")
MAX_RAGGED_ROWS = 2**30  # so that two counts of rows add up in int32


class Axis(NamedTuple):
    """One loop of `c += a * b`. Strides are in elements, and 0 where a buffer lacks the axis."""

    size: int
    a: int
    b: int
    c: int

    def stride(self, buffer: Buffer) -> int:
        return self.a if buffer == "a" else self.b if buffer == "b" else self.c

    def swapped(self) -> "Axis":
        return Axis(self.size, self.b, self.a, self.c)


UNIT_AXIS = Axis(1, 0, 0, 0)


class Operand(NamedTuple):
    """One side of a product."""

    position: int  # among the call's operands. Transposing the product does not change it
    dtype: str  # may be real though the other side is complex
    conjugated: bool = False
    is_indexed: bool = False  # indices choose its matrices, which otherwise are taken in turn
    ranges_widely: bool = False  # its values likely span many magnitudes, which slows `split`
    narrow: Narrow | None = None  # if its buffer holds codes, which are widened to `dtype`


def operands_of_type(dtype: str) -> tuple[Operand, Operand]:
    return Operand(0, dtype), Operand(1, dtype)


class Feature(enum.Enum):
    """What a product may have beyond `c = a @ b`. Each value is the message that refuses it."""

    GROUPS = "it takes no ragged groups"
    INVARIANCE = "it is not batch-invariant"
    CHOSEN_ROWS = "it reads and stores no rows through an index"
    GATE = "it takes no second product"
    EPILOGUE = "it takes no epilogue"
    REDUCTION = "it cannot reduce the product's rows"
    INDICES = "it takes no indices"
    SUMMED_PAIRS = "it cannot add up the products of repeated indices"
    SCALING = "it takes no alpha and beta"
    GRAM = "it takes no Gram product"
    CHAIN = "it takes no chain of products"
    REAL_OPERAND = "it takes no real operand beside a complex one"
    NARROW_OPERAND = "it takes no quantised operand"
    FP8_RESULT = "it stores no fp8"


class Scaling(NamedTuple):
    """The result is alpha times the product, plus beta times any addend."""

    has_addend: bool
    alpha_may_be_zero: bool
    xla_can_fold: bool = False  # XLA can fuse the scaling: alpha is a number, and any beta is 1
    in_place: bool = False  # the addend's buffer may become the result's


class Indexing(NamedTuple):
    """Indices on the device choose the matrices of a and b for each of `pairs` products."""

    pairs: int
    sums_pairs: bool  # a matrix of the result is the sum of a run of pairs, not one pair


class Gather(NamedTuple):
    """An index on the device chooses each ragged row of an operand from a source."""

    buffer: Buffer
    is_scaled: bool = False  # each row is then multiplied by a float32 of its own
    source_rows: int = 0


# How a gated product finds its two b's among the columns of one array, if it does.
Pairing = Literal["halves", "interleaved"]


class Grouping(NamedTuple):
    """Starts on the device cut one axis into ragged groups. The one batch axis counts them."""

    # If true, k is cut and each group has a matrix of c. If not, m is cut and each has one of b.
    sums_groups: bool
    gather: Gather | None = None
    permutes: bool = False  # a permutation on the device says where each row of c is stored
    pairing: Pairing | None = None  # b then has twice n's columns


def or_unit(axis: Axis) -> Axis:
    return axis if axis.size > 1 else UNIT_AXIS


def total_size(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def merge_axes(axes: Iterable[Axis]) -> list[Axis]:
    """Drops axes of size 1, and joins neighbours (outermost first) that nest in every buffer."""
    merged: list[Axis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        if merged and merged[-1][1:] == tuple(axis.size * stride for stride in axis[1:]):
            axis = axis._replace(size=merged.pop().size * axis.size)
        merged.append(axis)
    return merged


def walk(axes: Iterable[Axis], buffer: Buffer) -> list[tuple[int, int]]:
    """The fewest (size, stride) pairs, outermost first, that step through `axes` in one buffer."""
    alone = (Axis(axis.size, axis.stride(buffer), 0, 0) for axis in axes)
    return [(axis.size, axis.a) for axis in merge_axes(alone)]


def _contiguous_or_long(axis: Axis) -> tuple[int, ...]:
    return (1 in axis[1:], axis.size)


@dataclasses.dataclass(frozen=True)
class Problem:
    """A non-empty product. The buffers are dense, and each axis is as long as merging can make it.

    Rows or columns that do not merge into one axis become batch axes, along which the other
    operand is shared. With indexing, each buffer has a batch axis of its own instead.
    """

    batch: tuple[Axis, ...]  # outermost in c first
    m: Axis
    n: Axis
    k: tuple[Axis, ...]  # at least one
    a: Operand
    b: Operand
    # The epilogue's type, the operands' type, float32 for 16-bit floats, or int32 for 8 bits.
    out_dtype: str
    highest: bool = False  # float32 may not be multiplied as TF32
    converted: bool = False  # XLA's own product would have other types
    gram: bool = False  # b is a's conjugate transpose, so one triangle of c gives the other
    scaling: Scaling | None = None
    indexing: Indexing | None = None
    grouping: Grouping | None = None
    epilogue: Epilogue | None = None
    batch_invariant: bool = False  # an element's bits may depend only on its own row and column
    chain: Chain | None = None  # is computed whole. The other fields describe its widest product
    whole_k: int = 0  # of a longer sum, if the outermost batch axis counts its chunks

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        """The hash is cached because the planners look a problem up hundreds of times."""
        return hash(tuple(getattr(self, x.name) for x in dataclasses.fields(self)))

    @classmethod
    def from_axes(
        cls, axes: Sequence[Axis], dtype: str, out_dtype: str, highest: bool = False
    ) -> Self:
        sides = operands_of_type(dtype)
        return cls((), UNIT_AXIS, UNIT_AXIS, (), *sides, out_dtype, highest).regrouped(axes)

    def regrouped(
        self,
        axes: Sequence[Axis],
        preference: Callable[[Axis], tuple[int, ...]] = _contiguous_or_long,
    ) -> Self:
        """The product over `axes`, with m and n the candidates that `preference` ranks highest."""
        kept = merge_axes(sorted((x for x in axes if x.c), key=lambda x: -x.c))
        summed = merge_axes(sorted((x for x in axes if not x.c), key=lambda x: -x.a))
        m = max((x for x in kept if x.a and not x.b), key=preference, default=UNIT_AXIS)
        n = max((x for x in kept if x.b and not x.a), key=preference, default=UNIT_AXIS)
        batch = tuple(x for x in kept if x not in (m, n))
        return dataclasses.replace(self, batch=batch, m=m, n=n, k=tuple(summed or [UNIT_AXIS]))

    def with_row_major_result(self) -> Self:
        """This product or its transpose, whichever has n inside m in the result."""
        if self.grouping or self.m.size == 1 or 0 < self.n.c < self.m.c:
            return self
        return self.transposed()

    def transposed(self) -> Self:
        """The same sums, with the roles of the operands exchanged."""
        return dataclasses.replace(
            self,
            batch=tuple(axis.swapped() for axis in self.batch),
            m=self.n.swapped(),
            n=self.m.swapped(),
            k=tuple(axis.swapped() for axis in self.k),
            a=self.b,
            b=self.a,
        )

    @functools.cached_property
    def dtype(self) -> str:
        """The type that the operands are multiplied in."""
        return self.a.dtype if self.a.dtype in REAL_PARTS else self.b.dtype

    @property
    def has_real_operand(self) -> bool:
        return self.a.dtype != self.b.dtype

    @property
    def allows_tf32(self) -> bool:
        return self.dtype in ("float32", "complex64") and not self.highest

    @functools.cached_property
    def features(self) -> list[Feature]:
        present = {
            Feature.GROUPS: self.grouping,
            Feature.INVARIANCE: self.batch_invariant,
            Feature.CHOSEN_ROWS: self.gather or self.permutes,
            Feature.GATE: self.is_gated,
            Feature.EPILOGUE: self.epilogue,
            Feature.REDUCTION: self.reduces,
            Feature.INDICES: self.indexing,
            Feature.SUMMED_PAIRS: self.sums_pairs,
            Feature.SCALING: self.scaling,
            Feature.GRAM: self.gram,
            Feature.CHAIN: self.chain,
            Feature.REAL_OPERAND: self.has_real_operand,
            Feature.NARROW_OPERAND: self.has_narrow_operand,
            Feature.FP8_RESULT: self.stores_fp8,
        }
        return [feature for feature, is_present in present.items() if is_present]

    @functools.cached_property
    def axes(self) -> tuple[Axis, ...]:
        return (*self.batch, self.m, self.n, *self.k)

    @functools.cached_property
    def batch_size(self) -> int:
        """The number of matrices in the result."""
        return total_size(axis for axis in self.batch if axis.c)

    @property
    def batch_loops(self) -> tuple[Axis, ...]:
        """The batch as a kernel steps through it: at least one axis, and just one if indexed."""
        if self.indexing is None:
            return self.batch or (UNIT_AXIS,)
        strides = (sum(axis.stride(buffer) for axis in self.batch) for buffer in BUFFERS)
        return (Axis(self.batch_size, *strides),)

    @property
    def pairs(self) -> int:
        """The number of pairs of matrices that are multiplied."""
        return self.indexing.pairs if self.indexing else self.batch_size

    @property
    def groups(self) -> int:
        return self.batch[0].size if self.grouping else 1

    @property
    def groups_rows(self) -> bool:
        return self.grouping is not None and not self.grouping.sums_groups

    @property
    def sums_groups(self) -> bool:
        return self.grouping is not None and self.grouping.sums_groups

    @property
    def gather(self) -> Gather | None:
        return self.grouping.gather if self.grouping else None

    def gathers(self, buffer: Buffer) -> bool:
        return self.gather is not None and self.gather.buffer == buffer

    @property
    def scales_rows(self) -> bool:
        """Whether the kernel scales gathered rows. If they are summed, XLA scales the others."""
        return self.groups_rows and self.gather is not None and self.gather.is_scaled

    @property
    def permutes(self) -> bool:
        return self.grouping is not None and self.grouping.permutes

    @property
    def pairing(self) -> Pairing | None:
        return self.grouping.pairing if self.grouping else None

    def with_whole_b(self) -> Self:
        """With the columns of both products, if they share a b."""
        doubled = self.n._replace(size=2 * self.n.size)
        return dataclasses.replace(self, n=doubled) if self.pairing else self

    @property
    def spread(self) -> int:
        """The neighbouring columns of b that give one of the result."""
        return 2 if self.pairing == "interleaved" else 1

    def with_grouping(self, **changes: Any) -> Self:
        assert self.grouping is not None
        return dataclasses.replace(self, grouping=self.grouping._replace(**changes))

    @property
    def sums_pairs(self) -> bool:
        return self.indexing is not None and self.indexing.sums_pairs

    @functools.cached_property
    def k_size(self) -> int:
        return total_size(self.k)

    @property
    def chunks(self) -> int:
        return self.batch[0].size if self.whole_k else 1

    def dtype_of(self, buffer: Buffer) -> str:
        return self.out_dtype if buffer == "c" else (self.a if buffer == "a" else self.b).dtype

    def element_bytes(self, buffer: Buffer) -> int:
        """As the element is multiplied, which for a lone narrow operand is once it is widened."""
        if self.multiplies_codes and buffer != "c":
            return 1
        return STORED[self.dtype_of(buffer)].bytes

    @property
    def has_narrow_operand(self) -> bool:
        return bool(self.a.narrow or self.b.narrow)

    @property
    def multiplies_codes(self) -> bool:
        """Both operands are narrow, so their codes are multiplied, and the sums then scaled."""
        return bool(self.a.narrow and self.b.narrow)

    @property
    def widens_codes(self) -> bool:
        """One operand alone is narrow, so a kernel widens it to the other's type."""
        return bool(self.a.narrow) != bool(self.b.narrow)

    def narrow(self, buffer: Buffer) -> Narrow | None:
        return None if buffer == "c" else (self.a if buffer == "a" else self.b).narrow

    def stored_bits(self, buffer: Buffer) -> int:
        narrow = self.narrow(buffer)
        return bits_of(narrow.dtype if narrow else self.dtype_of(buffer))

    def buffer_bytes(self, buffer: Buffer) -> int:
        if buffer == "c" and self.epilogue and self.reduces:
            return self.outputs // self.epilogue.row_length * self.epilogue.state_bytes
        return ceil_div(self._elements[buffer] * self.stored_bits(buffer), 8)

    def outer(self, buffer: Buffer) -> Axis:
        """The axis of an operand's matrices that is not summed."""
        return self.m if buffer == "a" else self.n

    @functools.cached_property
    def _elements(self) -> dict[Buffer, int]:
        return {buffer: total_size(x for x in self.axes if x.stride(buffer)) for buffer in BUFFERS}

    @property
    def matrix_bytes(self) -> tuple[int, int, int]:
        """The bytes in one matrix of a, of b and of the result."""
        m, n, k, size = self.m.size, self.n.size, self.k_size, self.element_bytes("a")
        return m * k * size, k * n * size, m * n * self.element_bytes("c")

    @property
    def outputs(self) -> int:
        return self._elements["c"]

    @property
    def real_products(self) -> int:
        """The multiplications of real numbers in the whole product."""
        parts = math.prod(2 if self.dtype_of(x) in REAL_PARTS else 1 for x in BUFFERS[:2])
        return parts * self.pairs * self.m.size * self.n.size * self.k_size

    @functools.cached_property
    def bytes(self) -> int:
        """The bytes moved if each operand is read once, and the result written once."""
        return sum(map(self.buffer_bytes, BUFFERS))

    @property
    def streamed_bytes(self) -> int:
        """Like `bytes`, but a matrix that indices choose is read once for each pair."""
        return self.with_plain_batch().bytes

    def with_promoted_operands(self) -> Self:
        """This problem after XLA has converted a real operand of a complex product to complex."""
        if not self.has_real_operand:
            return self
        a, b = (side._replace(dtype=self.dtype) for side in (self.a, self.b))
        return dataclasses.replace(self, a=a, b=b)

    def with_plain_batch(self) -> Self:
        """This problem with any indexed batch as one plain axis, as if a and b were gathered."""
        return dataclasses.replace(self, batch=self.batch_loops) if self.indexing else self

    @functools.cached_property
    def signature(self) -> Signature[int]:
        """The position of each buffer in the custom call."""
        steps, sides = self.last_steps, sorted((self.a, self.b), key=lambda x: x.position)
        of_a, of_b = (side.narrow.factors if side.narrow else 0 for side in sides)
        call = numbered(
            a_indices=bool(self.indexing) or self.gathers("a"),
            b_indices=bool(self.indexing) or self.gathers("b") or self.permutes,
            starts=bool(self.grouping) or self.sums_pairs,
            gate=self.is_gated and not self.pairing,
            factors=(of_a + self.scales_rows, of_b),
            broadcasts=len(steps.operands) if steps else 0,
            results=len(self.result_dtypes),
        )
        return call if self.a.position == 0 else call.swapped()

    def position(self, buffer: Buffer) -> int:
        call = self.signature
        return call.results[0] if buffer == "c" else call.a if buffer == "a" else call.b

    @functools.cached_property
    def last_steps(self) -> Epilogue | None:
        """The epilogue, or gemm's alpha and beta written as an epilogue."""
        if self.scaling:
            added = (self.scaling.has_addend, self.scaling.in_place)
            return scaling_epilogue(self.out_dtype, self.outputs, *added)
        return self.epilogue

    @functools.cached_property
    def is_gated(self) -> bool:
        return self.epilogue is not None and self.epilogue.is_gated

    @functools.cached_property
    def reduces(self) -> bool:
        """If so, c is never stored, and its strides only place the epilogue's operands."""
        return self.epilogue is not None and bool(self.epilogue.reducers)

    @property
    def result_dtypes(self) -> list[str]:
        return self.epilogue.result_dtypes if self.epilogue else [self.out_dtype]

    @property
    def stores_fp8(self) -> bool:
        return any(dtype in FP8_RESULTS for dtype in self.result_dtypes)

    def with_epilogue(self, epilogue: Epilogue) -> Self:
        return dataclasses.replace(self, epilogue=epilogue, out_dtype=epilogue.result_dtypes[0])

    def is_conjugated(self, buffer: Buffer) -> bool:
        is_complex = self.dtype_of(buffer) in REAL_PARTS
        return buffer != "c" and is_complex and (self.a if buffer == "a" else self.b).conjugated

    def loop_nest(self) -> tuple[list[Axis], list[Axis]]:
        """The result's axes in memory order, and the summed axes. Neither list is empty."""
        outermost, batch = (self.batch_loops, ()) if self.indexing else ((), self.batch)
        kept = [axis for axis in (*batch, self.m, self.n) if axis.size > 1]
        return [*outermost, *sorted(kept, key=lambda axis: -axis.c)] or [UNIT_AXIS], list(self.k)

    def __str__(self) -> str:
        types = self.dtype if self.dtype == self.out_dtype else f"{self.dtype}->{self.out_dtype}"
        sizes = f"{self.m.size}x{self.n.size}x{self.k_size}"
        if self.grouping:
            return f"{types}, {sizes} in {self.groups} groups"
        return f"{types}, {self.pairs} of {sizes}" if self.batch else f"{types}, {sizes}"
