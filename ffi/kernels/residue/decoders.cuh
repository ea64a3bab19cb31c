// Puts four neighbouring elements together from their sums in each plane.
//
// Tables: kProductLimbs, the moduli's product in limbs of 16 bits, and kLimbWeights, which has for
// each part and pair of planes the limbs of their two weights in the Chinese remainder theorem.
#pragma once

#include "common/epilogue.cuh"

namespace jax_gemm {

constexpr int kLimbs = 7;

// The integer nearest to zero that is congruent to the limbs' sum. Exact if float64 can hold it.
inline double least_remainder(const u32 (&limbs)[kLimbs]) {
  constexpr float kInverse = 1 / (kProductLimbs[6] + kProductLimbs[5] * 0x1p-16f);
  const int quotient = __float2int_rn((limbs[6] + limbs[5] * 0x1p-16f) * kInverse);
  i64 words[3] = {};
  for_each_number<kLimbs>([&]<int kLimb>(Number<kLimb>) {
    constexpr int kWord = kLimb < 6 ? kLimb / 2 : 2, kOfProduct = kProductLimbs[kLimb];
    words[kWord] +=
        i64{int(limbs[kLimb]) - quotient * kOfProduct} * (i64{1} << 16 * (kLimb - 2 * kWord));
  });
  const double upper = fma(double(words[2]), 0x1p32, double(words[1] + (words[0] >> 32)));
  return fma(upper, 0x1p32, double(u32(words[0])));
}

// Config: kPlanes, kModuli, kSharesScale. They are still scaled.
template <int kParts>
void from_residues(const u8* sums, i64 plane_stride, Vector<double, kParts> (&elements)[4]) {
  constexpr int kPairs = (Config::kSharesScale ? Config::kPlanes : Config::kModuli) / 2;
  // A word has two planes' residues for one element, and then for the next.
  u32 pairs[2][Config::kPlanes / 2];
#pragma unroll
  for (int pair = 0; pair < Config::kPlanes / 2; ++pair) {
    const u32 even = __ldg(reinterpret_cast<const u32*>(sums + 2 * pair * plane_stride));
    const u32 odd = __ldg(reinterpret_cast<const u32*>(sums + (2 * pair + 1) * plane_stride));
    pairs[0][pair] = __byte_perm(even, odd, 0x5140);
    pairs[1][pair] = __byte_perm(even, odd, 0x7362);
  }
  for_each_number<kParts>([&]<int kPart>(Number<kPart>) JAX_GEMM_INLINED {
    constexpr int kFirst = Config::kSharesScale ? 0 : kPart * kPairs;
    u32 limbs[4][kLimbs] = {};
    for_each_number<kLimbs>([&]<int kLimb>(Number<kLimb>) JAX_GEMM_INLINED {
      for_each_number<kPairs>([&]<int kPair>(Number<kPair>) JAX_GEMM_INLINED {
        constexpr u32 kWeights = kLimbWeights[Config::kSharesScale * kPart][kPair][kLimb];
#pragma unroll
        for (int at = 0; at < 4; at += 2) {
          const u32 residues = pairs[at / 2][kFirst + kPair];
          limbs[at][kLimb] = __dp2a_lo(kWeights, residues, limbs[at][kLimb]);
          limbs[at + 1][kLimb] = __dp2a_hi(kWeights, residues, limbs[at + 1][kLimb]);
        }
      });
    });
#pragma unroll
    for (int at = 0; at < 4; ++at) elements[at].at[kPart] = least_remainder(limbs[at]);
  });
}

// With wrap-around. The heaviest plane comes first.
template <class Sum>
void from_bytes(const u8* sums, i64 plane_stride, Sum (&elements)[4]) {
#pragma unroll
  for (int plane = 0; plane < Config::kPlanes; ++plane) {
    const auto own =
        load_constant(reinterpret_cast<const Vector<u32, 4>*>(sums + plane * plane_stride));
#pragma unroll
    for (int at = 0; at < 4; ++at) elements[at] = (plane ? elements[at] << 8 : 0) + own.at[at];
  }
}

}  // namespace jax_gemm
