// Turns narrow codes into the weights that they stand for, (code - zero point) * scale, two at a
// time and in registers. Each weight is rounded once, to the type that it is multiplied in.
//
// A Narrow, which is Config::ANarrow or Config::BNarrow, has
//   kBits           4 or 8, or 0 if nothing is narrow
//   kSigned         of an integer
//   kExponentBits   of a float, or 0
//   kFirstSpecial   the least magnitude that is an inf or a NaN, or 0 if none is
//   kFactors        0, 1 for scales, or 2 for zero points as well
//   Factor          their type: In, if a code less its zero point is exact in that, or float
//   kGroup          how many neighbours share their factors. If 0, the whole axis does
//   kGroupsK        whether those lie along k, and not along the operand's other axis
#pragma once

#include "common/numeric.cuh"

namespace jax_gemm {

constexpr u32 twice(u32 half) { return half * 0x10001; }

// Two 16-bit floats in a word. Before sm_90, bfloat16 has no arithmetic but fma.
template <class Half>
struct HalfPair {
  static constexpr int kMantissaBits = kSame<Half, Float16> ? 10 : 7;
  static constexpr int kExponentBits = 15 - kMantissaBits, kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr u32 kSigns = twice(0x8000);

  static constexpr u32 power_of_two(int power) { return twice((kBias + power) << kMantissaBits); }
  static constexpr u32 kInfinities = power_of_two(kBias + 1);

  static u32 fma(u32 a, u32 b, u32 c) {
    u32 d;
    if constexpr (kSame<Half, Float16>) {
      asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
    } else {
      asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
    }
    return d;
  }

  static u32 sum(u32 a, u32 b) { return fma(a, power_of_two(0), b); }
  static u32 difference(u32 a, u32 b) { return fma(b, power_of_two(0) | kSigns, a); }
  static u32 product(u32 a, u32 b) { return fma(a, b, kSigns); }
};

// (word & mask) ^ flipped. With two constants, the compiler would take two instructions.
inline u32 masked_then_flipped(u32 word, u32 mask, u32 flipped) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(flipped));
  return word;
}

// Each digit of `order` names a byte of the word, or with 8 added, that byte's sign eight times.
inline u32 permuted(u32 word, u32 order) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(order));
  return word;
}

// An integer goes into the mantissa of a power of two, which is then subtracted.
template <class Narrow, class Half>
u32 decoded_integers(u32 codes) {
  using Pair = HalfPair<Half>;
  constexpr u32 kPower = Pair::power_of_two(Pair::kMantissaBits);
  constexpr u32 kTopBit = twice(1 << (Narrow::kBits - 1)), kLowBits = kTopBit - twice(1);
  if constexpr (Narrow::kBits <= Pair::kMantissaBits) {
    constexpr u32 kZero = Narrow::kSigned ? kPower | kTopBit : kPower;
    return Pair::difference(masked_then_flipped(codes, kTopBit | kLowBits, kZero), kZero);
  } else {  // the top bit lands in the exponent, where it makes 128 into 256
    const u32 low = masked_then_flipped(codes, kLowBits, kPower);
    const u32 top = masked_then_flipped(codes, kTopBit, kPower);
    if constexpr (Narrow::kSigned) return Pair::difference(low, top);
    return Pair::sum(low, Pair::difference(top, kPower | kTopBit));
  }
}

// A float's fields move to their places, and a power of two makes up for the other bias.
template <class Narrow, class Half>
u32 decoded_floats(u32 codes_at_top) {
  using Pair = HalfPair<Half>;
  constexpr int kSpare = 16 - Narrow::kBits, kBias = (1 << (Narrow::kExponentBits - 1)) - 1;
  if constexpr (Narrow::kExponentBits == Pair::kExponentBits) {
    return codes_at_top & twice(0x10000 - (1 << kSpare));
  } else {
    const u32 magnitudes = codes_at_top & twice(0x8000 - (1 << kSpare));
    u32 moved = magnitudes >> (Pair::kExponentBits - Narrow::kExponentBits);
    if constexpr (Narrow::kFirstSpecial) {
      constexpr u32 kToSign = twice(0x8000 - (Narrow::kFirstSpecial << kSpare));
      moved |= permuted(magnitudes + kToSign, 0xbb99) & Pair::kInfinities;
    }
    return Pair::product(moved | (codes_at_top & Pair::kSigns),
                         Pair::power_of_two(Pair::kBias - kBias));
  }
}

// float8_e4m3fn takes fewer integer instructions, which set the pace. Its NaN first reads as 480.
// That alone overflows when it is scaled up, and zero times the inf is a NaN.
template <class Half>
u32 decoded_e4m3(u32 codes, int bit) {
  using Pair = HalfPair<Half>;
  constexpr int kShift = Pair::kMantissaBits - 3;
  constexpr u32 kAnEighthMore = twice(1 << kShift);
  const u32 signed_halves = permuted(codes, bit ? 0xb391 : 0xa280);
  const u32 values = Pair::product(signed_halves << kShift & twice(0x8000 | 0x7f << kShift),
                                   Pair::power_of_two(Pair::kBias - 7));
  const u32 scaled = Pair::product(values, Pair::power_of_two(Pair::kBias - 8) | kAnEighthMore);
  return Pair::fma(scaled, 0, values);
}

// The two codes that start at `bit` of each half. Both 16-bit types hold every code exactly.
template <class Narrow, class Half>
u32 decoded(u32 codes, int bit) {
  if constexpr (Narrow::kExponentBits == 4) {
    return decoded_e4m3<Half>(codes, bit);
  } else if constexpr (Narrow::kExponentBits) {
    return decoded_floats<Narrow, Half>(codes << (16 - Narrow::kBits - bit));
  } else {
    return decoded_integers<Narrow, Half>(codes >> bit);
  }
}

// Of two weights.
template <class Narrow>
struct Factors {
  Vector<typename Narrow::Factor, 2> scales, zero_points;
};

// As one word of 16-bit floats, or as two floats.
template <class In, class Narrow>
auto widened(u32 codes, int bit, const Factors<Narrow>& factors) {
  if constexpr (kSame<typename Narrow::Factor, float>) {
    const u32 pair = decoded<Narrow, BFloat16>(codes, bit);
    Vector<float, 2> weights = {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
#pragma unroll
    for (int at = 0; at < 2; ++at) {
      if constexpr (Narrow::kFactors > 1) weights.at[at] -= factors.zero_points.at[at];
      if constexpr (Narrow::kFactors > 0) weights.at[at] *= factors.scales.at[at];
    }
    if constexpr (kSame<In, float>) {
      return weights;
    } else {
      return narrow_packed<In>(weights.at[0], weights.at[1]);
    }
  } else {
    u32 pair = decoded<Narrow, In>(codes, bit);
    if constexpr (Narrow::kFactors > 1) {
      pair = HalfPair<In>::difference(pair, __builtin_bit_cast(u32, factors.zero_points));
    }
    if constexpr (Narrow::kFactors > 0) {
      pair = HalfPair<In>::product(pair, __builtin_bit_cast(u32, factors.scales));
    }
    return pair;
  }
}

}  // namespace jax_gemm
