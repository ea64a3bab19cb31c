"""Operands that are stored as codes of 4 or 8 bits, which stand for (code - zero point) * scale."""

from typing import NamedTuple

from jax_gemm.model.elements import CHUNK_BYTES, ELEMENTS
from jax_gemm.model.integers import round_up

GROUP_MULTIPLE = 16  # so that the terms of one instruction share their factors


class Code(NamedTuple):
    bits: int
    is_signed: bool = True
    exponent_bits: int = 0  # none in an integer
    first_special: int = 0  # the least magnitude that is an inf or a NaN, if any is


CODES = {
    "int4": Code(4),
    "uint4": Code(4, is_signed=False),
    "int8": Code(8),
    "uint8": Code(8, is_signed=False),
    "float4_e2m1fn": Code(4, exponent_bits=2),
    "float8_e4m3fn": Code(8, exponent_bits=4, first_special=0x7F),
    "float8_e5m2": Code(8, exponent_bits=5, first_special=0x7C),
}


def bits_of(dtype: str) -> int:
    """Of one element in a GPU's memory, where two of 4 bits share a byte."""
    return CODES[dtype].bits if dtype in CODES else 8 * ELEMENTS[dtype].bytes


class Narrow(NamedTuple):
    """How an operand is stored. Its factors are its scales, and then any zero points.

    Each kind of factor has a buffer, with a matrix for each of the operand's, in the order of the
    problem's batch. That has a line for each group, with a factor for each place along the other
    axis, and then zeros up to a whole chunk.
    """

    dtype: str  # a key of CODES
    factors: int = 0
    factor_dtype: str = "float32"
    group: int = 0  # this many neighbours share their factors. If 0, the whole axis does
    groups_k: bool = True  # the groups lie along k, and not along the operand's other axis
    repeats: int = 1  # along a line, this many neighbours have equal factors. If 0, they all do

    @property
    def code(self) -> Code:
        return CODES[self.dtype]

    @property
    def has_blocks(self) -> bool:
        """Whether factors are shared by runs of neighbours, and not only along whole axes."""
        return self.group > 0 or self.repeats > 1

    @property
    def factor_bytes(self) -> int:
        return ELEMENTS[self.factor_dtype].bytes

    def factor_pitch(self, length: int) -> int:
        return round_up(length, CHUNK_BYTES // self.factor_bytes)

    def __str__(self) -> str:
        groups = f" in groups of {self.group}" if self.group else ""
        return self.dtype + groups + " with zero points" * (self.factors > 1)
