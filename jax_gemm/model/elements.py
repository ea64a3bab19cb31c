"""The element types that the native code computes in, by NumPy name."""

from typing import NamedTuple


class Element(NamedTuple):
    bytes: int
    kernel_type: str  # in ffi/kernels/common/numeric.cuh
    xla_type: int  # XLA's PrimitiveType


ELEMENTS = {
    "bool": Element(1, "Bool", 1),
    "int8": Element(1, "i8", 2),
    "int16": Element(2, "u16", 3),
    "int32": Element(4, "u32", 4),
    "int64": Element(8, "u64", 5),
    "uint8": Element(1, "u8", 6),
    "uint16": Element(2, "u16", 7),
    "uint32": Element(4, "u32", 8),
    "uint64": Element(8, "u64", 9),
    "float16": Element(2, "Float16", 10),
    "bfloat16": Element(2, "BFloat16", 16),
    "float32": Element(4, "float", 11),
    "float64": Element(8, "double", 12),
    "complex64": Element(8, "Complex<float>", 15),
    "complex128": Element(16, "Complex<double>", 18),
}

# An epilogue can also round a result to these.
FP8_RESULTS = {
    "float8_e4m3fn": Element(1, "Float8<4>", 20),
    "float8_e5m2": Element(1, "Float8<5>", 19),
}
STORED = {**ELEMENTS, **FP8_RESULTS}

CHUNK_BYTES = 16  # the widest access to memory

HALF_FLOATS = ("float16", "bfloat16")
FLOATS = (*HALF_FLOATS, "float32", "float64", "complex64", "complex128")
REAL_PARTS = {"complex64": "float32", "complex128": "float64"}
BYTE_INTEGERS = ("int8", "uint8")
BYTE_TYPES = ("bool", *BYTE_INTEGERS)


def is_exact(dtype: str) -> bool:
    return dtype == "bool" or "int" in dtype
