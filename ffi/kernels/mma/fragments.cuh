// Brings one step of k from a stage into a warp's registers.
#pragma once

#include "loops/widening_reader.cuh"
#include "mma/geometry.cuh"

namespace jax_gemm {

// Reads fragments of 16 rows or columns. Their four words cover the two halves of those and of k:
// for a, with k changing last, and for b, which takes two instructions, with k changing first.
template <class Panel, bool kIsA>
class FragmentReader {
  static constexpr int kSize = Panel::kSize, kStepDepth = kStepBytes / kSize;

 public:
  // `first` is the warp's first row or column in the panel.
  explicit FragmentReader(int first) {
    const int lane = lane_index();
    if constexpr (Panel::kByMatrices) {
      const int outer = first + 8 * outer_half(lane / 8), k = k_half(lane / 8) * kStepDepth / 2;
      own_ = Panel::kKMajor ? place(outer + lane % 8, k) : place(outer, k + lane % 8);
    } else {
      own_ = place(first + lane / 4, lane % 4);
    }
  }

  // `panel` is an address in shared memory.
  void read(u32 (&words)[4], u32 panel, int fragment, int step) const {
    const int outer = 16 * fragment, k = step * kStepDepth;
    if constexpr (Panel::kByMatrices) {
      load_matrices<!Panel::kKMajor>(words, panel + moved(outer, k));
    } else if constexpr (kSize == 4) {
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const u32 address = panel + moved(outer + 8 * outer_half(word), k + 4 * k_half(word));
        asm volatile("ld.shared.b32 %0, [%1];" : "=r"(words[word]) : "r"(address) : "memory");
      }
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
                     : "=r"(words[2 * half]), "=r"(words[2 * half + 1])
                     : "r"(panel + moved(outer + 8 * half, k))
                     : "memory");
      }
    }
  }

 private:
  static int outer_half(int word) { return kIsA ? word % 2 : word / 2; }
  static int k_half(int word) { return kIsA ? word / 2 : word % 2; }

  static u32 place(int outer, int k) {
    return Panel::kKMajor ? Panel::offset(outer, k * kSize) : Panel::offset(k, outer * kSize);
  }

  u32 moved(int outer, int k) const {
    return Panel::kKMajor ? Panel::moved(own_, outer, k * kSize)
                          : Panel::moved(own_, k, outer * kSize);
  }

  u32 own_;
};

// A warp's rows and columns of one step, for each part.
template <class Config>
struct Fragments {
  u32 a[Config::kParts][Geometry<Config>::kSlabs][4];
  u32 b[Config::kParts][kWarpColumns / 16][4];
};

template <class Config>
class StageReader {
  using Shape = Geometry<Config>;

 public:
  StageReader(int first_row, int first_column) : a_(first_row), b_(Shape::kSpread * first_column) {}

  void read(Fragments<Config>& fragments, u32 stage, int step) {
    constexpr int kEach = Shape::kSpread * Shape::kWidth / 16;  // fragments of one panel of b
#pragma unroll
    for (int part = 0; part < Config::kParts; ++part) {
#pragma unroll
      for (int slab = 0; slab < Shape::kSlabs; ++slab) {
        a_.read(fragments.a[part][slab], stage + part * Shape::APanel::kBytes, slab, step);
      }
      if constexpr (Shape::kIsNarrow) {
        b_.read(fragments.b[part], stage, step);
      } else {
#pragma unroll
        for (int at = 0; at < kWarpColumns / 16; ++at) {
          const u32 panel = stage + Shape::kBStart + (part + at / kEach) * Shape::BPanel::kBytes;
          b_.read(fragments.b[part][at], panel, at % kEach, step);
        }
      }
    }
  }

  static void put_in_order(typename Shape::SlabSums& sums) {
    if constexpr (Shape::kIsNarrow) WideningReader<Config>::put_in_order(sums);
  }

 private:
  FragmentReader<typename Shape::APanel, true> a_;
  Either<Shape::kIsNarrow, WideningReader<Config>, FragmentReader<typename Shape::BPanel, false>>
      b_;
};

}  // namespace jax_gemm
