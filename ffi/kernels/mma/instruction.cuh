// mma.sync for each type. In every type, one instruction adds the product of 16 rows and 8 columns
// over 32 bytes of k, which a lane holds in four words and in two.
#pragma once

#include "common/double_mma.cuh"
#include "common/half_mma.cuh"

namespace jax_gemm {

// Bools are counted, and narrowed as they are stored.
template <class In>
auto zero_sum() {
  if constexpr (sizeof(In) == 1) {
    return u32{};
  } else {
    return SumOf<In>{};
  }
}

template <class In>
using SumOfMma = decltype(zero_sum<In>());

// Without .satfinite these sums wrap around.
template <class In>
void byte_mma(u32 (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
#define JAX_GEMM_MMA(type)                                                       \
  asm volatile("mma.sync.aligned.m16n8k32.row.col.s32." type "." type            \
               ".s32 "                                                           \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])                  \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kSame<In, i8>) {
    JAX_GEMM_MMA("s8");
  } else {
    JAX_GEMM_MMA("u8");
  }
#undef JAX_GEMM_MMA
}

inline void tf32_mma(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// sm_80 has only the form for 8 rows, which later cards run at half their rate.
template <bool kEightRows>
void float64_mma(double (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  const double right = __hiloint2double(b[1], b[0]);
  const double left[2] = {__hiloint2double(a[1], a[0]), __hiloint2double(a[3], a[2])};
  if constexpr (kEightRows) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
                   : "+d"(d[2 * half]), "+d"(d[2 * half + 1])
                   : "d"(left[half]), "d"(right));
    }
  } else {
    double_mma(d, left[0], left[1], right);
  }
}

// `sums` are four neighbours among a thread's.
template <class Config, class Sum>
void issue_mma(Sum* sums, const u32 (&a)[4], u32 b_low, u32 b_high) {
  using In = typename Config::In;
  Sum(&d)[4] = *reinterpret_cast<Sum(*)[4]>(sums);
  if constexpr (sizeof(In) == 1) byte_mma<In>(d, a, {b_low, b_high});
  if constexpr (sizeof(In) == 2) half_mma<In>(d, a, {b_low, b_high});
  if constexpr (sizeof(In) == 4) tf32_mma(d, a, {b_low, b_high});
  if constexpr (sizeof(In) == 8) float64_mma<Config::kEightRows>(d, a, {b_low, b_high});
}

}  // namespace jax_gemm
