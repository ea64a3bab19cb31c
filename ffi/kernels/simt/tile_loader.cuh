// Moves one operand's tiles from global memory, through registers, to shared memory, where k is
// always the outer axis.
#pragma once

#include "common/shared_memory.cuh"

namespace jax_gemm {

// "Outer" is a's rows or b's columns. Layout: Stored, kKMajor, kConjugated, and kVector, the
// elements in one load along the major axis, which the operand's sizes and strides must be
// multiples of.
template <class Staged, class Layout, int kOuter, int kDepth, int kThreads>
class TileLoader {
  using In = typename Layout::Stored;
  static constexpr bool kKMajor = Layout::kKMajor;
  static constexpr int kVector = Layout::kVector;
  static constexpr int kPerLine = (kKMajor ? kDepth : kOuter) / kVector;
  static constexpr int kLines = kKMajor ? kOuter : kDepth;
  static constexpr int kLinesARound = kThreads / kPerLine;
  static constexpr int kRounds = kLines / kLinesARound;
  static_assert(kThreads % kPerLine == 0 && kLines % kLinesARound == 0);

 public:
  // The padding spreads a K-major operand's transposing stores over the banks.
  struct alignas(kChunkBytes) Tile {
    Staged at[kDepth][kOuter + kChunkBytes / sizeof(Staged)];
  };

  // `corner` is the first tile's first element, with `outer_left` rows or columns from there on.
  TileLoader(const In* corner, i64 outer_stride, i64 k_stride, int outer_left)
      : next_(corner + first_outer() * outer_stride + first_k() * k_stride),
        round_stride_(kLinesARound * (kKMajor ? outer_stride : k_stride)),
        tile_stride_(kDepth * k_stride),
        outer_left_(outer_left - first_outer()) {}

  // Starts reading the next tile. Past any edge it is zero.
  void fetch(int k_left) {
    k_left -= first_k();
    const In* source = next_;
#pragma unroll
    for (int round = 0; round < kRounds; ++round, source += round_stride_) {
      const int line = round * kLinesARound;
      held_[round] = {};
      if ((kKMajor ? line : 0) < outer_left_ && (kKMajor ? 0 : line) < k_left) {
        held_[round] = *reinterpret_cast<const Vector<In, kVector>*>(source);
      }
    }
    next_ += tile_stride_;
  }

  template <class Convert>
  void stage(Tile& tile, Convert convert) const {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int line = round * kLinesARound;
      Vector<Staged, kVector> values;
#pragma unroll
      for (int lane = 0; lane < kVector; ++lane) {
        values.at[lane] = conjugate_if<Layout::kConjugated>(convert(held_[round].at[lane]));
        if constexpr (kKMajor) tile.at[first_k() + lane][first_outer() + line] = values.at[lane];
      }
      if constexpr (!kKMajor) {
        *reinterpret_cast<decltype(values)*>(&tile.at[first_k() + line][first_outer()]) = values;
      }
    }
  }

 private:
  static int first_line() { return threadIdx.x / kPerLine; }
  static int position() { return threadIdx.x % kPerLine * kVector; }
  static int first_outer() { return kKMajor ? first_line() : position(); }
  static int first_k() { return kKMajor ? position() : first_line(); }

  const In* next_;
  i64 round_stride_, tile_stride_;
  int outer_left_;
  Vector<In, kVector> held_[kRounds];
};

}  // namespace jax_gemm
