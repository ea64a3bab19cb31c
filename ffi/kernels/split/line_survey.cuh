// What is found out about a line as it is cut: first its range, and once it is scaled, its tally.
//
// Config: kParts, kSlow, kBatchInvariant, kReduces.
#pragma once

#include "split/lines.cuh"

namespace jax_gemm {

// The bits of the largest magnitude, and one less than those of the least that is not zero.
struct alignas(8) Range {
  u32 most, least;

  void join(Range other) { *this = {max(most, other.most), min(least, other.least)}; }
  void include(float value) {
    const u32 bits = __float_as_uint(value) & 0x7fffffff;
    join({bits, bits - 1});
  }
};

struct alignas(8) Tally {
  int significant;
  float lost;  // at most, by entries so small that float16's subnormals cut them short

  void join(Tally other) { *this = {significant + other.significant, lost + other.lost}; }
  void include(float value, float scaled) {
    constexpr float kWhole = Config::kParts == 1 ? 0x1p-14f : 0x1p-2f;
    const float size = fabsf(scaled);
    significant += size >= kSignificant;
    // The scaling itself may have flushed it to zero.
    const float own = fminf(size + 0x1p-100f, 0x1p-25f);
    // Equal terms add up to the same in any order.
    if (size < kWhole && value != 0) lost += Config::kBatchInvariant ? 0x1p-25f : own;
  }
};

// What matters of a Range, in one register: the largest entry's exponent, and flags.
class Outline {
 public:
  Outline() = default;
  explicit Outline(Range range)
      : bits_((range.most & kExponent) | (range.most == 0) * kZero |
              (range.least + 1 == range.most) * kOneMagnitude |
              (range.least < __float_as_uint(0x1p-102f)) * kBoosted) {
    asm volatile("" : "+r"(bits_));  // or the compiler keeps the flags apart
  }

  // The line is scaled by its square.
  float root() const { return power_of_two(half_shift()); }

  Line described(Tally tally, int depth) const {
    const float inverse = power_of_two(-half_shift()), infinity = __uint_as_float(kExponent);
    if constexpr (Config::kSlow) return {inverse};
    constexpr bool kHighest = Config::kParts > 1;
    // The share of |a| @ |b| that the losses may take: see docs/accuracy.md.
    const float allowed = kHighest ? min(max(depth, 64), 1 << 15) * 0x1p-27f : 0x1p-12f;
    const int slow_exponent = exponent() + boost();
    Line line = {inverse, __fdividef(tally.lost * kScaledLimit, allowed), depth - tally.significant,
                 slow_exponent < 127 ? slow_exponent : kWildExponent};
    if (bits_ & kZero) {  // its products are exact, whatever the other line lost
      line.needed = -infinity;
      line.faint = 0;
    } else if (kHighest && bits_ & kOneMagnitude && tally.significant <= 1) {
      line.needed = infinity;  // one entry, as in a permutation: the other line must keep every bit
    }
    if constexpr (Config::kReduces) {  // a moderate scale can be applied whole, which is quicker
      line.root *= line.root;
      if (!(bits_ & kZero) && abs(exponent()) > kModerateExponent) line.exponent = kWildExponent;
    }
    return line;
  }

 private:
  static constexpr u32 kExponent = 0x7f800000, kZero = 1, kOneMagnitude = 2, kBoosted = 4;
  static constexpr int kModerateExponent = 56;

  static float power_of_two(int exponent) { return __uint_as_float((127 + exponent) << 23); }

  int exponent() const { return static_cast<int>(bits_ >> 23) - 127; }
  // The slow route scales only lines whose last bits would be subnormal in bfloat16.
  int boost() const { return bits_ & kBoosted ? 24 : 0; }
  int half_shift() const { return (Config::kSlow ? boost() : 14 - exponent()) >> 1; }

  u32 bits_;
};

}  // namespace jax_gemm
