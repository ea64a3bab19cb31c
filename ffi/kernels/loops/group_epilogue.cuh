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

  __forceinline__ void store(const Tile& tile, int row, const SlabSums& sums, u8* scratch) {
    if constexpr (Config::kScalesRows || Config::kInterleavesGate) {
      SlabSums ready;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int own = min(row + 8 * half + lane_index() / 4, tile.end - 1);
        const auto scaled = [&, scale = scale_of(own)](int at) { return sums[at] * scale; };
#pragma unroll
        for (int at = 2 * half; at < kSums; at += Config::kInterleavesGate ? 8 : 4) {
          if constexpr (Config::kInterleavesGate) {
            const int place = at / 8 * 4 + 2 * half;
            deal(scaled(at), scaled(at + 4), ready + place);
            deal(scaled(at + 1), scaled(at + 5), ready + kSums / 2 + place);
          } else {
            ready[at] = scaled(at);
            ready[at + 1] = scaled(at + 1);
          }
        }
      }
      Base::store(tile, row, ready, scratch);
    } else {
      Base::store(tile, row, sums, scratch);
    }
  }

 private:
  using Sum = typename Shape::Sum;
  static constexpr int kSums = sizeof(SlabSums) / sizeof(Sum);

  Sum scale_of(int row) const {
    if constexpr (Config::kScalesRows) return __ldg(buffers_.row_scales() + row);
    return 1;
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
