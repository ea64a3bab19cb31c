"""The benchmark's rows, by family."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from jax_gemm.bench import context, layers, libraries, programs, quantised, reduced
from jax_gemm.model.elements import ELEMENTS
from jax_gemm.routing.request import Pinned

SHORT_NAMES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
    "float64": "f64",
    "complex64": "c64",
    "complex128": "c128",
}


@dataclasses.dataclass(frozen=True)
class Workload:
    implementation: str | None
    dtype: str
    m: int
    n: int
    k: int
    batch: int = 1
    precision: str | None = None
    a_transposed: bool = False  # stored K x M
    b_transposed: bool = False  # stored N x K
    beside_xla: bool = True  # XLA spends seconds tuning each product, too long for a sweep
    operation: str = "matmul"  # a key of bench.operations.OPERATIONS
    stack: int = 0  # for gather_matmul: the matrices that b, and a unless it is one row, has
    groups: int = 0  # for ragged products
    shared_a: bool = False  # one matrix against the whole batch of b
    real_a: bool = False  # though b is complex
    data: str | None = None  # "graded" along K over 2^80, or "infinite" in every other row of a
    planned_for: str | None = None  # a target for which a Hopper GPU stands in

    @property
    def asked_for(self) -> Any:
        """As the `implementation` argument."""
        if self.implementation and self.planned_for:
            return Pinned(self.implementation, planned_for=self.planned_for)
        return self.implementation

    @property
    def name(self) -> str:
        power = self.batch.bit_length() - 1
        count = f"2^{power}" if self.batch == 2**power and power > 10 else str(self.batch)
        parts = [
            None if self.operation == "matmul" else self.operation,
            "real by" if self.real_a else None,
            SHORT_NAMES.get(self.dtype, self.dtype),
            self.precision,
            f"{count} of" if self.batch > 1 else None,
            f"{self.m}x{self.n}" + (f"x{self.k}" if self.k else ""),
            f"from {self.stack}" if self.stack else None,
            f"in {self.groups} groups" if self.groups else None,
            "shared A" if self.shared_a else None,
            "A^T" if self.a_transposed else None,
            "B^T" if self.b_transposed else None,
            self.data,
        ]
        return " ".join(filter(None, parts))

    @property
    def operand_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        batch = (self.batch,) if self.batch > 1 else ()
        a = (self.k, self.m) if self.a_transposed else (self.m, self.k)
        b = (self.n, self.k) if self.b_transposed else (self.k, self.n)
        stack = (self.stack,) if self.stack else batch
        if self.groups:
            return a, (self.groups, *b)
        a_stack = () if self.shared_a else stack if self.m > 1 else batch
        return (*a_stack, *a), (*stack, *b)

    @property
    def bytes(self) -> int:
        """Each operand read once, and the result written once. Of a stack, what is chosen."""
        results = {"gemm": 2, "to_complex": 4}.get(self.operation, 1)  # in the operands' type
        # The share of a stack that random indices are expected to reach.
        chosen = 1 - (1 - 1 / self.stack) ** self.batch if self.stack else 1
        a_size, b_size = map(math.prod, self.operand_shapes)
        a, b = a_size * (chosen if self.m > 1 else 1), b_size * chosen
        elements = (a / 2 if self.real_a else a) + (0 if self.operation == "gram" else b)
        elements += results * self.batch * self.m * self.n
        return int(self._products * elements * ELEMENTS[self.dtype].bytes)

    @property
    def _products(self) -> int:
        return 2 if self.operation == "ragged_gradients" else 1

    @property
    def operations(self) -> int:
        """Those that the result needs: half of a Gram product's, which XLA does not know."""
        each = (4 if self.real_a else 8) if self.dtype.startswith("complex") else 2
        each *= self._products
        return (
            each * self.batch * self.m * self.n * self.k // (2 if self.operation == "gram" else 1)
        )

    def shrunk(self) -> "Workload":
        """Small enough for the `host` loops, which stand in where there is no GPU."""
        m, n, k = (min(side, 64) for side in (self.m, self.n, self.k))
        batch, stack = min(self.batch, 16), min(self.stack, 4)
        groups = min(self.groups, 4)
        small = dataclasses.replace(self, m=m, n=n, k=k, batch=batch, stack=stack, groups=groups)
        return dataclasses.replace(small, implementation="host", planned_for=None)


def _tiny(dtype: str, side: int, log2_batch: int, precision: str | None = None) -> Workload:
    return Workload("tiny", dtype, side, side, side, 2**log2_batch, precision)


def _sweep(dtype: str, m: int, n: int, k: int) -> Workload:
    one = Workload("tiny", dtype, m, n, k, beside_xla=False)
    return dataclasses.replace(one, batch=(400 << 20) // one.bytes)


def _cube(dtype: str, side: int, precision: str | None = "highest", **more: Any) -> Workload:
    return Workload(None, dtype, side, side, side, precision=precision, **more)


def _gram(dtype: str, rows: int, k: int, precision: str | None = None, batch: int = 1) -> Workload:
    return Workload(None, dtype, rows, rows, k, batch, precision, operation="gram")


_LARGER_SIDES = (33, 36, 40, 43, 48, 50, 56, 57, 63, 64)
_OBLONG = [(2, 32, 2), (32, 2, 32), (32, 32, 2), (2, 2, 32), (3, 17, 29), (27, 6, 11), (13, 30, 20)]

_DENSE = [
    Workload("hopper", "bfloat16", 2048, 2048, 2048),
    Workload("hopper", "bfloat16", 4096, 4096, 4096),
    Workload("hopper", "bfloat16", 8192, 8192, 8192),
    Workload("hopper", "bfloat16", 8192, 14336, 4096, b_transposed=True),
    Workload("hopper", "bfloat16", 4096, 14336, 8192, a_transposed=True),
    Workload("hopper", "bfloat16", 512, 512, 512, batch=256),
]

_MMA = [
    *(
        Workload("mma", "bfloat16", side, side, side, a_transposed=a, b_transposed=b)
        for side in (4096, 8192)
        for a in (False, True)
        for b in (False, True)
    ),
    Workload("mma", "bfloat16", 4097, 4097, 4097),
    Workload("split", "float32", 4096, 4096, 4096, precision="highest"),
    Workload("mma", "bfloat16", 49152, 1408, 2048, operation="ragged_dot", groups=64),
    Workload("mma", "bfloat16", 49152, 1408, 2048, operation="ragged_gradients", groups=64),
    Workload("mma", "int8", 4096, 4096, 4096),
]

Row = Workload | programs.Program | libraries.LibraryProgram

FAMILIES: dict[str, Sequence[Row]] = {
    "tiny": [
        _tiny("complex64", 2, 22),
        _tiny("complex64", 4, 20),
        _tiny("complex128", 3, 20),
        _tiny("float64", 3, 21),
        _tiny("float32", 8, 19, "highest"),
        _tiny("bfloat16", 8, 20),
        _tiny("float32", 3, 22),
        _tiny("float32", 32, 15),
    ],
    "tiny-sizes": [
        _sweep(dtype, *sides)
        for dtype in SHORT_NAMES
        for sides in [*((side,) * 3 for side in (*range(2, 33), *_LARGER_SIDES)), *_OBLONG]
    ],
    "dense": _DENSE,
    "odd": [
        Workload("hopper", "bfloat16", 4097, 4097, 4097),
        Workload("hopper", "bfloat16", 8192, 50257, 768),
    ],
    "integer": [
        Workload(None, dtype, 4096, 4096, 4096)
        for dtype in ("int8", "bool", "int16", "int32", "int64")
    ],
    "named": [
        *(dataclasses.replace(row, implementation="cublas") for row in _DENSE),
        Workload("cutlass", "float16", 512, 512, 512, batch=256),
        Workload("simt", "float32", 4096, 4096, 4096, precision="highest"),
        Workload("half", "float16", 4096, 4096, 4096),
    ],
    "accurate": [
        *(_cube("float32", side) for side in (1024, 2048, 4096, 8192)),
        _cube("complex64", 4096),
        _cube("complex64", 4096, real_a=True),
        _cube("float32", 8192, None),
        _cube("complex64", 4096, None),
    ],
    "guarded": [
        *(
            _cube("float32", side, data=data)
            for data in ("graded", "infinite")
            for side in (1024, 2048, 4096)
        ),
        *(_cube("complex64", 4096, data=data) for data in ("graded", "infinite")),
        _cube("float32", 8192, None, data="graded"),
    ],
    "wide": [
        *(_cube("float64", side, None) for side in (4096, 8192)),
        *(_cube("complex128", side, None) for side in (2048, 4096, 8192)),
        _cube("complex128", 4096, None, real_a=True),
        _gram("complex128", 4096, 4096),
        Workload(None, "float32", 512, 512, 2**19, precision="highest", a_transposed=True),
        *(
            _cube(dtype, side, None, data=data)
            for dtype, side in (("float64", 4096), ("complex128", 2048))
            for data in ("graded", "infinite")
        ),
    ],
    "skinny": [
        Workload("native", "complex64", 4, 2**24, 4, precision="highest"),
        Workload("native", "complex64", 2, 4096, 2, 2**13, "highest"),
        Workload("native", "float32", 2**24, 3, 3),
        Workload("native", "float32", 3, 3, 2**24, a_transposed=True),
        Workload("native", "float32", 16, 16, 2**22, precision="highest", a_transposed=True),
        Workload("native", "bfloat16", 16, 14336, 4096),
        Workload("native", "bfloat16", 64, 14336, 4096),
        Workload("native", "bfloat16", 64, 4096, 14336),
        Workload("native", "float32", 8192, 1, 8192),
    ],
    "gram": [
        _gram("bfloat16", 4096, 16384),
        _gram("float32", 4096, 4096, "highest"),
        _gram("float64", 4096, 4096),
        _gram("complex64", 4096, 4096, "highest"),
        _gram("float32", 4096, 4096),
        *(
            _gram(dtype, side, side)
            for dtype in ("bfloat16", "float32", "float64")
            for side in (256, 1024)
        ),
        *(_gram("float32", side, side, "highest") for side in (256, 1024)),
        _gram("float32", 64, 64, batch=4096),
    ],
    "gemm": [
        Workload(None, "bfloat16", 4096, 4096, 4096, operation="gemm"),
        Workload(None, "bfloat16", 8192, 8192, 256, operation="gemm"),
        Workload(None, "float64", 8192, 8192, 128, operation="gemm"),
        Workload(None, "complex64", 3, 3, 3, 2**21, a_transposed=True, operation="gemm"),
    ],
    "ragged": [
        Workload(None, "bfloat16", 16384, 14336, 4096, operation="ragged_dot", groups=8),
        Workload(None, "bfloat16", 49152, 1408, 2048, operation="ragged_dot", groups=64),
        Workload(None, "bfloat16", 49152, 1408, 2048, operation="ragged_gradients", groups=64),
        Workload(None, "bfloat16", 1024, 768, 2048, operation="ragged_dot", groups=128),
    ],
    "indexed": [
        Workload(None, "float32", 32, 32, 32, 2**18, operation="gather_matmul", stack=4096),
        Workload(None, "bfloat16", 128, 128, 128, 2**14, operation="gather_matmul", stack=512),
        Workload(None, "bfloat16", 1, 16, 4096, 1024, operation="gather_matmul", stack=64),
        Workload(None, "bfloat16", 1, 1408, 2048, 64, operation="gather_matmul", stack=64),
    ],
    "mma": [
        *(dataclasses.replace(row, planned_for="sm_86") for row in _MMA),
        Workload("mma", "float64", 4096, 4096, 4096),
    ],
    "fused": programs.FUSED,
    "programs": programs.WHOLE,
    "context": context.CONTEXT,
    "quantised": quantised.QUANTISED,
    "reduced": reduced.REDUCED,
    "layers": layers.LAYERS,
    "libraries": libraries.LIBRARIES,
    "invariant": [
        Workload(None, dtype, m, 4096, 4096, precision=precision, operation="invariant")
        for dtype, precision in (("bfloat16", None), ("float32", None), ("float32", "highest"))
        for m in (4096, 1)
    ],
    "to-complex": [
        Workload(None, dtype, 8191, 8193, 0, operation="to_complex")
        for dtype in ("float32", "float64")
    ],
}

_ONLY_BY_NAME = ("tiny-sizes", "quantised", "reduced", "layers", "libraries")
DEFAULT_FAMILIES = tuple(family for family in FAMILIES if family not in _ONLY_BY_NAME)
