// The steps between a sum and the results: none, gemm's alpha and beta, or a fused formula. Each
// Operand and Result is generated, and every result is laid out as the first is.
//
// Config: Out, kOperands, kResults, kAddend, kScalesRows, kBatchInvariant.
#pragma once

#include "common/elementwise.cuh"

namespace jax_gemm {

struct EpilogueBuffers {
  void* results[Config::kResults];
  static constexpr int kOperandSlots = Config::kOperands ? Config::kOperands : 1;
  const void* operands[kOperandSlots + Config::kScalesRows];

  // What each row of a ragged a is multiplied by.
  const float* row_scales() const {
    return in_global_memory(
        static_cast<const float*>(operands[kOperandSlots - !Config::kScalesRows]));
  }

  template <int kNumber>
  auto* result() const {
    return in_global_memory(static_cast<typename Result<kNumber>::Stored*>(results[kNumber]));
  }

  template <int kNumber>
  const auto* operand() const {
    using Stored = typename Operand<kNumber>::Stored;
    return in_global_memory(static_cast<const Stored*>(operands[kNumber]));
  }

  // Its element for the result's at `offset`.
  template <int kNumber>
  const auto* operand_at(i64 offset) const {
    using Own = Operand<kNumber>;
    return operand<kNumber>() + Own::Walk::offset(static_cast<typename Own::Offset>(offset));
  }

 private:
  template <class T>
  static T* in_global_memory(T* pointer) {
    __builtin_assume(__isGlobal(pointer));
    return pointer;
  }
};

// For a lambda that is so long that it might become a call, which would put the sums in memory.
#define JAX_GEMM_INLINED __attribute__((always_inline))

template <int kCount, int kFirst = 0, class Visit>
__forceinline__ void for_each_number(Visit visit) {
  if constexpr (kFirst < kCount) {
    visit(Number<kFirst>{});
    for_each_number<kCount, kFirst + 1>(visit);
  }
}

// Of what no thread writes, so that the load can be shared, and moved past stores.
template <class T>
T load_constant(const T* address) {
  const auto as = [&]<class Word>(Word) {
    return __builtin_bit_cast(T, __ldg(reinterpret_cast<const Word*>(address)));
  };
  if constexpr (sizeof(T) == 1) return as(u8{});
  if constexpr (sizeof(T) == 2) return as(u16{});
  if constexpr (sizeof(T) == 4) return as(u32{});
  if constexpr (sizeof(T) == 8) return as(u64{});
  if constexpr (sizeof(T) == 16) return as(uint4{});
}

// One element at a time. The addend is an operand with the first result's type and layout, which a
// kernel loads as it stores that. For gemm it may be the result's own buffer.
class Epilogue {
  using Out = Config::Out;

 public:
  static constexpr bool kHasAddend = Config::kAddend >= 0;

  explicit Epilogue(const EpilogueBuffers& buffers) : buffers_(buffers) {}

  const Out* addend() const {
    return kHasAddend ? static_cast<const Out*>(buffers_.operands[Config::kAddend * kHasAddend])
                      : nullptr;
  }

  // Gives the first result, unrounded, and stores any others. Touches no memory unless `inside`.
  template <class Sum>
  __forceinline__ SumOf<Out> operator()(Sum sum, Out addend, i64 offset, bool inside = true) const {
    // A sum may underflow to -0, which the zeros that pad only some tiles would make +0.
    if constexpr (Config::kBatchInvariant) sum = sum + Sum{};
    const auto read = [&]<int kNumber>(Number<kNumber>) {
      if constexpr (kNumber == Config::kAddend) {
        return addend;
      } else {
        return inside || Operand<kNumber>::kScalar
                   ? load_constant(buffers_.operand_at<kNumber>(offset))
                   : typename Operand<kNumber>::Stored{};
      }
    };
    for_each_number<Config::kResults, 1>([&]<int kNumber>(Number<kNumber>) {
      using Own = Result<kNumber>;
      const auto value = narrow<typename Own::Stored>(Own::of(sum, sum, read));
      if (inside) buffers_.result<kNumber>()[offset] = value;
    });
    return Result<0>::of(sum, sum, read);
  }

  template <class Sum>
  Out finish(Sum sum, i64 offset) const {
    return narrow<Out>((*this)(sum, kHasAddend ? addend()[offset] : Out{}, offset));
  }

 private:
  const EpilogueBuffers& buffers_;
};

}  // namespace jax_gemm
