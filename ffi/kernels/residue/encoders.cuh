// What becomes of 128 entries of a line, which a warp reads with `entry(k)`. It stores those before
// `left`, a multiple of 4, at `target` in the first plane.
//
// Tables: kModuli, and kByteWeights, which has for each part and modulus the residues of a number's
// eight places as two words, and then the residue that takes out the bias.
#pragma once

#include "common/epilogue.cuh"
#include "common/warp.cuh"
#include "residue/lines.cuh"

namespace jax_gemm {

template <class Side, class Entry>
double part_of(const Entry& entry, int part) {
  if constexpr (kIsComplex<Entry>) {
    return part == 0 ? entry.re : conjugate_if<Side::kConjugated>(entry).im;
  } else {
    return entry;
  }
}

// Byte `place` of each of four words.
inline u32 gathered_bytes(const u32 (&words)[4], int place) {
  const u32 choice = 0x40 + 0x11 * place;
  return __byte_perm(__byte_perm(words[0], words[1], choice),
                     __byte_perm(words[2], words[3], choice), 0x5410);
}

// Scaled and rounded, modulo each modulus. If both operands are complex, the planes hold
// re + r * im and then re - r * im, where r is a square root of -1.
template <class Side>
struct ResidueEncoder {
  template <class Entries>
  static void store(const Entries& entry, const int* shifts, int left, u8* target,
                    const PlaneStrides& strides) {
    const int first = 4 * lane_index();
    if (first >= left) return;
    u64 biased[Side::kParts][4];
#pragma unroll
    for (int part = 0; part < Side::kParts; ++part) {
      const double scale = power_of_two(shifts[part]);
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        biased[part][at] = __double2ll_rn(part_of<Side>(entry(first + at), part) * scale) + kBias;
      }
    }
    for_each_number<Config::kModuli>([&]<int kIndex>(Number<kIndex>) JAX_GEMM_INLINED {
      constexpr u32 kModulus = kModuli[kIndex];
      u32 residues[Side::kParts][4];
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        const u32 re = congruent<0, kIndex>(biased[0][at]);
        if constexpr (Side::kParts == 1) {
          residues[0][at] = reduced<kModulus>(re);
        } else {
          const u32 im = congruent<Config::kSharesScale, kIndex>(biased[1][at]);
          residues[0][at] = reduced<kModulus>(Config::kSharesScale ? re + im : re);
          residues[1][at] =
              reduced<kModulus>(Config::kSharesScale ? re - im + kModulus * 8192 : im);
        }
      }
#pragma unroll
      for (int part = 0; part < Side::kParts; ++part) {
        u8* word = target + (part * Config::kModuli + kIndex) * strides.plane + first;
        *reinterpret_cast<u32*>(word) = gathered_bytes(residues[part], 0);
      }
    });
  }

 private:
  static constexpr i64 kBias = i64{1} << 56;

  // Under 2^19.
  template <int kPart, int kIndex>
  static u32 congruent(u64 number) {
    constexpr u32 kLow = kByteWeights[kPart][kIndex][0], kHigh = kByteWeights[kPart][kIndex][1];
    constexpr u32 kStart = kByteWeights[kPart][kIndex][2];
    return __dp4a(u32(number >> 32), kHigh, __dp4a(u32(number), kLow, kStart));
  }

  // Exact under 2^24.
  template <u32 kModulus>
  static u32 reduced(u32 number) {
    return kModulus == 256 ? number : number - kModulus * __umulhi(number, ~0u / kModulus + 1);
  }
};

// An integer's bytes, the least first.
template <class Side>
struct ByteEncoder {
  template <class Entries>
  static void store(const Entries& entry, const int*, int left, u8* target,
                    const PlaneStrides& strides) {
    const int first = 4 * lane_index();
    if (first >= left) return;
#pragma unroll
    for (int place = 0; place < sizeof(typename Side::Stored); ++place) {
      u32 words[4];
#pragma unroll
      for (int at = 0; at < 4; ++at) words[at] = entry(first + at) >> place / 4 * 32;
      *reinterpret_cast<u32*>(target + place * strides.plane + first) =
          gathered_bytes(words, place % 4);
    }
  }
};

// Unrounded, with each part as a real line of its own.
template <class Side>
struct PlainEncoder {
  template <class Entries>
  static void store(const Entries& entry, const int*, int left, u8* target,
                    const PlaneStrides& strides) {
#pragma unroll
    for (int at = 0; at < 4 * Side::kParts; ++at) {
      const int k = at / Side::kParts * 32 + lane_index(), part = at % Side::kParts;
      double* line = reinterpret_cast<double*>(target + part * strides.plane);
      if (k < left) line[k] = part_of<Side>(entry(k), part);
    }
  }
};

}  // namespace jax_gemm
