// Stores a warp's rows through shared memory, a cache line of each at a time, so that neighbouring
// lanes write neighbouring pieces. The pieces are as wide as the rows' alignment allows.
#pragma once

#include "common/shared_memory.cuh"
#include "loops/geometry.cuh"

namespace jax_gemm {

// Config also has kResultAlignment: the elements that every row starts and ends on a multiple of.
// With kPermutesRows, row i goes to row places[i].
template <class Config>
class StagedStore {
  static constexpr int kWidth = Geometry<Config>::kWidth;
  static constexpr int kPitch = kLineBytes + kChunkBytes;  // puts the rows in different banks

 public:
  static constexpr bool kClipsRows = true;
  static constexpr int kWarpBytes = kWarpRows * kPitch;

  StagedStore(void* const* results, const StridedResult& layout, const int* places = nullptr)
      : results_(results), layout_(layout), places_(places) {}

  template <class Values>
  __forceinline__ void store(const Tile& tile, int row, const Values& values, u8* scratch) {
    using Out = typename Values::Out;
    constexpr int kColumns = least(kLineBytes / sizeof(Out), kWidth);
    constexpr int kPerPiece =
        least(least(kChunkBytes / sizeof(Out), kColumns / 2), Config::kResultAlignment);
    constexpr int kRowLanes = least(kColumns / kPerPiece, 32), kRowsARound = 32 / kRowLanes;
    using Piece = Vector<Out, kPerPiece>;

    const int lane = lane_index();
    const int own_row = lane / kRowLanes, own_column = lane % kRowLanes * kPerPiece;
    const int rows_left = static_cast<int>(layout_.rows) - row - own_row;
    const int columns_left = static_cast<int>(layout_.columns) - tile.column - own_column;
    const int corner_row = Config::kPermutesRows ? 0 : row + own_row;
    Out* corner = static_cast<Out*>(results_[Values::kNumber]) +
                  layout_.offset<Config::kBatchAxes>(tile.batch, corner_row, tile.column);
    [[maybe_unused]] int places[ceil_div(kWarpRows, kRowsARound)];
    if constexpr (Config::kPermutesRows) {
#pragma unroll
      for (int down = 0; down < kWarpRows; down += kRowsARound) {
        places[down / kRowsARound] = down < rows_left ? __ldg(places_ + row + own_row + down) : 0;
      }
    }
    __builtin_assume(__isGlobal(corner));
    const auto staged = [&](int down, int across) {
      return reinterpret_cast<Out*>(scratch + down * kPitch) + across;
    };
#pragma unroll
    for (int first = 0; first < kWidth; first += kColumns) {
      const auto stretch = values.template from<kColumns>(first);
      __syncwarp();
#pragma unroll
      for (int pair = 0; pair < kColumns / 4; ++pair) {
        store_pair(staged(pair % 2 * 8 + lane / 4, pair / 2 * 8 + lane % 4 * 2), stretch[2 * pair],
                   stretch[2 * pair + 1]);
      }
      __syncwarp();
      Out* target = corner + first + own_column;
#pragma unroll 4
      for (int down = 0; down < kWarpRows; down += kRowsARound) {
        if constexpr (Config::kPermutesRows) {
          target = corner + first + own_column + places[down / kRowsARound] * layout_.row_stride;
        }
#pragma unroll
        for (int across = 0; across < kColumns; across += kRowLanes * kPerPiece) {
          const Piece piece =
              *reinterpret_cast<Piece*>(staged(own_row + down, own_column + across));
          if (down < rows_left && first + across < columns_left) {
            store_whole(reinterpret_cast<Piece*>(target + across), piece);
          }
        }
        target += kRowsARound * layout_.row_stride;
      }
    }
  }

  void finish() {}

 private:
  static constexpr int least(int first, int second) { return first < second ? first : second; }

  void* const* results_;
  const StridedResult& layout_;
  const int* places_;
};

}  // namespace jax_gemm
