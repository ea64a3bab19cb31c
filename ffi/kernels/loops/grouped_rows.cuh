// A ragged product: each group of rows has a matrix of its own. Group g is the rows from starts[g]
// up to starts[g + 1], and its tiles start on its first row. Their loads may run on into the next
// group, which touches only sums that are never stored.
#pragma once

#include "common/batch.cuh"
#include "common/epilogue.cuh"
#include "common/shared_memory.cuh"
#include "loops/dense_scheduler.cuh"

namespace jax_gemm {

// Numbers the tiles group after group, and deals them to the clusters in turn. A warp counts those
// of 32 groups at once, and never looks back. The grid's one batch axis is the groups.
template <class Config>
class GroupScheduler {
  using Shape = Geometry<Config>;

 public:
  static constexpr bool kByWarp = true;

  GroupScheduler(const DenseGrid& grid, const int* starts)
      : grid_(grid), starts_(starts), index_(blockIdx.x / Shape::kClusterSize) {}

  bool next(Tile& tile) {
    const u32 groups = grid_.batch_sizes[0], columns = grid_.columns;
    for (; first_group_ < groups; first_group_ += 32) {
      const u32 group = first_group_ + lane_index();
      const int first = __ldg(starts_ + min(group, groups));
      const int end = __ldg(starts_ + min(group + 1, groups));
      const u32 tiles = rows_of_tiles(first, end) * columns;
      const u32 through = passed_ + sum_up_to_lane(tiles);
      if (const u32 ahead = __ballot_sync(~0u, through > index_)) {
        const int lane = __ffs(ahead) - 1;
        tile.batch = {static_cast<int>(first_group_) + lane};
        tile.first = __shfl_sync(~0u, first, lane);
        tile.end = __shfl_sync(~0u, end, lane);
        place(tile, index_ - __shfl_sync(~0u, through - tiles, lane));
        index_ += gridDim.x / Shape::kClusterSize;
        return true;
      }
      passed_ = __shfl_sync(~0u, through, 31);
    }
    return false;
  }

 private:
  static u32 rows_of_tiles(int first, int end) {
    constexpr u32 kHeight = Config::kTileM * Config::kClusterM;
    return ceil_div(static_cast<u32>(end - first), kHeight);
  }

  static u32 sum_up_to_lane(u32 value) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const u32 lower = __shfl_up_sync(~0u, value, distance);
      if (lane_index() >= distance) value += lower;
    }
    return value;
  }

  // Bands of equal height: a thin last one would read the whole matrix again for little work.
  void place(Tile& tile, u32 within) const {
    const u32 rows = rows_of_tiles(tile.first, tile.end), wanted = grid_.band_rows;
    const u32 bands = max((rows + wanted / 2) / wanted, 1u);
    move_to<Config>(place_in_bands(within, rows, grid_.columns, ceil_div(rows, bands)), tile);
    tile.row += tile.first;
    tile.first_k_block = 0;
    tile.k_blocks = grid_.k_blocks;
  }

  const DenseGrid& grid_;
  const int* starts_;
  u32 index_;
  u32 first_group_ = 0, passed_ = 0;  // the tiles of the groups before it
};

// Stores only the rows of a tile's own group, and at the end fills the rows of no group, whose sums
// are zero. `Whole` is the store of a dense product. With kClipsRows it stops at the last row of
// the layout that it is made with. Config also has kAlignedRows and kPermutesRows.
template <class Config, class Whole>
class GroupStore {
  using Out = typename Config::Out;
  static_assert(!Config::kPermutesRows || (Whole::kClipsRows && Config::kResults == 1));

 public:
  static constexpr int kWarpBytes = Whole::kWarpBytes;

  GroupStore(Whole whole, const EpilogueBuffers& buffers, const StridedResult& layout,
             const Indices& indices, int groups)
      : whole_(whole),
        buffers_(buffers),
        layout_(layout),
        starts_(indices.starts),
        places_(indices.b),
        groups_(groups) {}

  template <class Values>
  __forceinline__ void store(Tile tile, int row, const Values& values, u8* scratch) {
    if (row >= tile.end) return;
    tile.batch = {};
    if constexpr (Whole::kClipsRows) {
      const StridedResult clipped{tile.end, layout_.columns, layout_.row_stride};
      if constexpr (Config::kPermutesRows) {
        Whole(buffers_.results, clipped, places_).store(tile, row, values, scratch);
      } else {
        Whole(buffers_.results, clipped).store(tile, row, values, scratch);
      }
    } else if (row + kWarpRows <= tile.end) {
      whole_.store(tile, row, values, scratch);
    } else {
      store_last_rows(tile, row, values);
    }
  }

  void finish() {
    fill(0, __ldg(starts_));
    fill(__ldg(starts_ + groups_), layout_.rows);
    whole_.finish();
  }

 private:
  template <class Values>
  __forceinline__ void store_last_rows(const Tile& tile, int first_row,
                                       const Values& values) const {
    const int first_column = tile.column + lane_index() % 4 * 2;
    const int columns_left = static_cast<int>(layout_.columns) - first_column;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + 8 * half + lane_index() / 4;
      auto* target = buffers_.result<Values::kNumber>() + row * layout_.row_stride + first_column;
#pragma unroll
      for (int column = 0; column < Geometry<Config>::kWidth; column += 8) {
        const auto from = values.template from<8>(column);
        if (row < tile.end && column < columns_left) {
          store_pair(target + column, from[2 * half], from[2 * half + 1]);
        }
      }
    }
  }

  // Shared among all blocks.
  void fill(i64 first_row, i64 end_row) const {
    constexpr int kWidth = Config::kAlignedRows ? kChunkBytes / sizeof(Out) : 1;
    constexpr int kThreads = Geometry<Config>::kStoringThreads;
    const i64 per_row = layout_.columns / kWidth;
    const int thread = blockIdx.x * kThreads + threadIdx.x - Geometry<Config>::kFirstStoringThread;
    for (i64 at = first_row * per_row + thread; at < end_row * per_row;
         at += gridDim.x * kThreads) {
      Vector<Out, kWidth> chunk;
#pragma unroll
      for (int lane = 0; lane < kWidth; ++lane) {
        chunk.at[lane] =
            Epilogue(buffers_).finish(typename Geometry<Config>::Sum{}, at * kWidth + lane);
      }
      const i64 place =
          Config::kPermutesRows ? __ldg(places_ + at / per_row) * per_row + at % per_row : at;
      reinterpret_cast<Vector<Out, kWidth>*>(buffers_.result<0>())[place] = chunk;
    }
  }

  Whole whole_;
  const EpilogueBuffers& buffers_;
  const StridedResult& layout_;
  const int* starts_;
  const int* places_;
  int groups_;
};

}  // namespace jax_gemm
