// What the SIMT kernel multiplies. The inner loop sees only Words; a Word of b, and of the sums,
// covers kColumns neighbouring columns.
#pragma once

#include "common/numeric.cuh"

namespace jax_gemm {

// Plain IEEE or wrap-around arithmetic, in the type that In is summed in.
template <class In>
struct PlainArithmetic {
  using Word = SumOf<In>;
  static constexpr int kColumns = 1;

  static Word left(In value) { return widen(value); }
  static Word right(In value) { return widen(value); }
  static Word accumulate(Word a, Word b, Word sum) { return multiply_add(a, b, sum); }
  static SumOf<In> result(Word sum, int) { return sum; }
};

// Whole registers, because the compiler would keep each bool in one of its few predicates.
template <>
struct PlainArithmetic<Bool> {
  using Word = u32;
  static constexpr int kColumns = 1;

  static Word left(Bool value) { return widen(value); }
  static Word right(Bool value) { return widen(value); }
  static Word accumulate(Word a, Word b, Word sum) { return sum | (a & b); }
  static bool result(Word sum, int) { return sum; }
};

// Two float16 sums in each instruction. a is doubled as it is staged, because one of the two pipes
// that run the instruction cannot broadcast half a register.
struct PackedHalfArithmetic {
  using Word = u32;
  static constexpr int kColumns = 2;

  static Word left(Float16 value) { return value.bits * 0x10001u; }
  static Float16 right(Float16 value) { return value; }
  static Word accumulate(Word a, Word b, Word sum) {
    asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
  }
  static float result(Word sum, int column) {
    return widen(Float16{static_cast<u16>(sum >> 16 * column)});
  }
};

}  // namespace jax_gemm
