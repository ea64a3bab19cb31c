// The warp-wide tensor-core instruction for 16-bit floats, and its loads (sm_80 and up).
#pragma once

#include "common/numeric.cuh"

namespace jax_gemm {

// Adds a 16x16 by 16x8 product to `d`.
template <class In>
void half_mma(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
#define JAX_GEMM_MMA(type)                                                       \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
               ".f32 "                                                           \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                  \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kSame<In, Float16>) {
    JAX_GEMM_MMA("f16");
  } else {
    JAX_GEMM_MMA("bf16");
  }
#undef JAX_GEMM_MMA
}

// Reads four matrices of eight chunks. Lane i names chunk i % 8 of matrix i / 8.
template <bool kTransposed>
void load_matrices(u32 (&words)[4], u32 address) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  }
}

// The same for one or two matrices, transposed.
template <int kCount>
void load_transposed(u32 (&words)[kCount], u32 address) {
  if constexpr (kCount == 1) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%0}, [%1];"
                 : "=r"(words[0])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(words[0]), "=r"(words[1])
                 : "r"(address)
                 : "memory");
  }
}

// The tensor cores would truncate.
template <int kFragments>
void round_to_tf32(u32 (&fragments)[kFragments][4]) {
#pragma unroll
  for (int at = 0; at < 4 * kFragments; ++at) {
    u32& bits = fragments[at / 4][at % 4];
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  }
}

}  // namespace jax_gemm
