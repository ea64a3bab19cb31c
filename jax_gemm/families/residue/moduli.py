"""The moduli, and the tables that the kernels take from them."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

_BIAS = 2**56  # makes a rounded entry positive
_LIMBS = 7
# Of the moduli's product, the most that a sum may reach: the quotient by it is found in float32.
_LARGEST_SHARE = 0.49


class Moduli(NamedTuple):
    """Coprime, and each at most 256."""

    each: tuple[int, ...]
    roots: tuple[int, ...] = ()  # of -1, if they serve for two complex operands

    @property
    def product(self) -> int:
        return math.prod(self.each)

    @property
    def most_squares(self) -> float:
        """Of a scaled line's entries. So no sum over two lines is larger."""
        return _LARGEST_SHARE * self.product

    def byte_weights(self) -> list[list[tuple[int, int, int]]]:
        """As encoders.cuh has them."""

        def weights(modulus: int, factor: int) -> tuple[int, int, int]:
            places = bytes(factor * 256**place % modulus for place in range(8))
            high, low = divmod(int.from_bytes(places, "little"), 2**32)
            return low, high, -factor * _BIAS % modulus

        of_parts = [(1,) * len(self.each), *filter(None, [self.roots])]
        return [list(map(weights, self.each, factors)) for factors in of_parts]

    def plane_weights(self) -> list[list[int]]:
        """For each part of an element, what each plane's residue counts for."""
        if not self.roots:
            return [self._weights([1] * len(self.each))]
        twice = [2 * root for root in self.roots]
        return [
            self._weights([2] * len(self.each)) * 2,
            self._weights(twice) + self._weights([-x for x in twice]),
        ]

    def _weights(self, divisors: Sequence[int]) -> list[int]:
        """Each is 1 / divisor modulo its own modulus, and 0 modulo the others."""
        others = [self.product // modulus for modulus in self.each]
        each = zip(others, divisors, self.each, strict=True)
        return [other * pow(other * divisor, -1, modulus) for other, divisor, modulus in each]

    def limb_weights(self) -> list[list[list[int]]]:
        """As decoders.cuh has them."""
        return [
            [
                [x | y << 16 for x, y in zip(_limbs(even), _limbs(odd), strict=True)]
                for even, odd in zip(weights[::2], weights[1::2], strict=True)
            ]
            for weights in self.plane_weights()
        ]


def _limbs(number: int) -> list[int]:
    return [number >> 16 * limb & 0xFFFF for limb in range(_LIMBS)]


def _with_roots(*each: int) -> Moduli:
    return Moduli(each, tuple(next(x for x in range(m) if (x * x + 1) % m == 0) for m in each))


REAL = Moduli((256, 253, 251, 249, 247, 245, 241, 239, 233, 229, 227, 223, 211, 199))
COMPLEX = _with_roots(241, 233, 229, 221, 205, 197, 193, 181, 173, 157, 149, 137, 113, 109, 101)


def _table(name: str, values: Any, storage: str = "constexpr") -> str:
    sizes, inner = "", values
    while not isinstance(inner, int):
        sizes, inner = f"{sizes}[{len(inner)}]", inner[0]
    braced = repr(values).translate(str.maketrans("[]()", "{}{}"))
    return f"[[maybe_unused]] {storage} u32 {name}{sizes} = {braced};"


@functools.cache
def tables(moduli: Moduli) -> str:
    """As device code."""
    divisors = [(modulus, 2**32 // modulus) for modulus in moduli.each]
    return "\n".join(
        [
            f"[[maybe_unused]] constexpr double kMostSquares = {moduli.most_squares.hex()};",
            _table("kModuli", moduli.each),
            _table("kDivisors", divisors, "__constant__"),
            _table("kByteWeights", moduli.byte_weights()),
            _table("kProductLimbs", _limbs(moduli.product)),
            _table("kLimbWeights", moduli.limb_weights()),
        ]
    )
