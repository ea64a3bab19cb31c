// What a ragged product does to its sums before the formula sees them.
//
// Config: kScalesRows, kInterleavesGate, kPermutesRows.
#pragma once

#include "common/batch.cuh"
#include "loops/formula_epilogue.cuh"

namespace jax_gemm {

template <class Config, class Store>
class GroupEpilogue : public FormulaEpilogue<Store> {
  using Base = FormulaEpilogue<Store>;
  using Shape = Geometry<Config>;
  using SlabSums = typename Shape::SlabSums;

 public:
  GroupEpilogue(const Base& base, const EpilogueBuffers& buffers, const Indices& indices)
      : Base(base), buffers_(buffers), indices_(indices) {}

  void prepare(const Tile& tile, int row, u8* scratch) const {
    Base::prepare(tile, row, scratch);
    if constexpr (Config::kScalesRows || Config::kPermutesRows) {
      if ((row += lane_index() % kWarpRows) >= tile.end) return;
      if constexpr (Config::kScalesRows) prefetch_near(buffers_.row_scales() + row);
      if constexpr (Config::kPermutesRows) prefetch_near(indices_.b + row);
    }
  }

  // It changes the sums in place, since wgmma keeps their registers from one tile to the next.
  __forceinline__ void store(const Tile& tile, int row, SlabSums& sums, u8* scratch) {
    if constexpr (Config::kScalesRows) scale(sums, row, tile.end);
    if constexpr (Config::kInterleavesGate) separate(sums);
    Base::store(tile, row, sums, scratch);
  }

 private:
  using Sum = typename Shape::Sum;
  static constexpr int kSums = sizeof(SlabSums) / sizeof(Sum);

  __forceinline__ void scale(SlabSums& sums, int row, int end) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = min(row + 8 * half + lane_index() / 4, end - 1);
      const float factor = __ldg(buffers_.row_scales() + own);
#pragma unroll
      for (int at = 2 * half; at < kSums; at += 4) {
        sums[at] *= factor;
        sums[at + 1] *= factor;
      }
    }
  }

  // Puts the even columns in the left half and the odd ones in the right, as a gated tile has them.
  static __forceinline__ void separate(SlabSums& sums) {
    SlabSums apart;
#pragma unroll
    for (int pair = 0; pair < kSums / 4; ++pair) {
      const int at = pair / 2 * 8 + pair % 2 * 2;
      deal(sums[at], sums[at + 4], apart + 2 * pair);
      deal(sums[at + 1], sums[at + 5], apart + kSums / 2 + 2 * pair);
    }
#pragma unroll
    for (int at = 0; at < kSums; ++at) sums[at] = apart[at];
  }

  // Of one product's eight columns, lane q of a row's four has q and 4 + q. It gets 2q and 2q + 1.
  static void deal(Sum low, Sum high, Sum* pair) {
    const int lane = lane_index() % 4, giver = lane % 2 * 2 + lane / 2;
    const Sum first = __shfl_sync(~0u, lane % 2 ? high : low, giver, 4);
    const Sum second = __shfl_sync(~0u, lane % 2 ? low : high, giver ^ 1, 4);
    pair[0] = lane < 2 ? first : second;
    pair[1] = lane < 2 ? second : first;
  }

  const EpilogueBuffers& buffers_;
  const Indices& indices_;
};

}  // namespace jax_gemm
