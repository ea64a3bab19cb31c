// The scheduler and the epilogue of a product whose rows are reduced. A block walks along a run of
// tiles with its reducers in registers, and each warp that shares those rows then fills a slot.
//
// The grid's columns count the runs in a row of tiles, and its rows lie matrix after matrix.
// Config: kHeldTiles (how many tiles fill the ring of stages exactly, or 0), kRaggedEdge (some tile
// reaches past the last column), Terms, and what SlabValues asks for.
#pragma once

#include "common/reducers.cuh"
#include "loops/dense_scheduler.cuh"
#include "loops/formula_epilogue.cuh"

namespace jax_gemm {

// A tile's `first` is its run, and its `end` the number of tiles that follow it there.
template <class Config>
class WalkScheduler {
  static constexpr u32 kWidth = Geometry<Config>::kTileWidth;
  static_assert(Config::kClusterN == 1);

 public:
  static constexpr bool kByWarp = false;

  WalkScheduler(const DenseGrid& grid, u32 columns)
      : runs_(grid),
        in_row_(ceil_div(columns, kWidth)),
        length_(ceil_div<u32>(in_row_, grid.columns)) {}

  bool next(Tile& tile) {
    if (last_.end > 0) {
      last_.column += kWidth;
      --last_.end;
      ++walked_;
    } else if (runs_.next(last_)) {
      last_.first = last_.column / kWidth;
      last_.column *= length_;
      last_.end = min(length_, in_row_ - last_.first * length_) - 1;
      walked_ = 0;
    } else {
      return false;
    }
    tile = last_;
    tile.keeps_a = Config::kHeldTiles && walked_ >= Config::kHeldTiles;
    return true;
  }

 private:
  DenseScheduler<Config> runs_;
  u32 in_row_, length_;
  int walked_ = 0;
  Tile last_{};
};

template <class Config>
class ReducingEpilogue {
  using Shape = Geometry<Config>;
  using Reducers = RowReducers<Config>;
  using Terms = typename Config::Terms;
  static constexpr int kColumnWarps = Shape::kTileWidth / Shape::kWidth;
  static constexpr int kStretch = 32;  // the columns that are computed together
  static_assert(!Config::kHoldsOperands || Shape::kSlabs == 1);

 public:
  static constexpr bool kPreparesScratch = false;
  static constexpr int kWarpBytes = kChunkBytes + kHeldStart<Config, Config::kOperands>;

  ReducingEpilogue(const EpilogueBuffers& buffers, const StridedResult& layout,
                   const DenseGrid& grid)
      : buffers_(buffers), layout_(layout), grid_(grid) {}

  void prepare(const Tile& tile, int row, u8* scratch) const {
    if constexpr (Config::kHoldsOperands) {
      __syncwarp();
      hold_operands<Config>(buffers_, layout_, tile, row, scratch);
    }
  }

  // A warp's slabs come in turn, and so their reducers take turns at the front.
  __forceinline__ void store(const Tile& tile, int row, const Shape::SlabSums& sums, u8* scratch) {
    if constexpr (Config::kHoldsOperands) {
      wait_for_async_copies();
      __syncwarp();
    }
    Reducers own[2] = {held_[0][0], held_[0][1]};
    if (!Config::kRaggedEdge || tile.column + Shape::kWidth <= int(layout_.columns)) {
      take<false>(own, tile, row, sums, scratch);
    } else if (tile.column < int(layout_.columns)) {
      take<true>(own, tile, row, sums, scratch);
    }
    if (tile.end == 0) hand_over(own, tile, row);
#pragma unroll
    for (int at = 0; at < 2 * Shape::kSlabs; ++at) {
      held_[at / 2][at % 2] = at / 2 + 1 < Shape::kSlabs ? held_[at / 2 + 1][at % 2] : own[at % 2];
    }
  }

  void finish() const {}

 private:
  // A tile is first reduced alone, so that a long sum rounds less.
  template <bool kMayEnd>
  __forceinline__ void take(Reducers (&own)[2], const Tile& tile, int row,
                            const Shape::SlabSums& sums, const u8* scratch) const {
    const SlabValues<0> values(buffers_, layout_, tile, row, sums, scratch);
    const int first = tile.column + lane_index() % 4 * 2;
    const int end = static_cast<int>(layout_.columns) - first;
    RowReducers<Config, kStretch / 4> of_tile[2];
    for_each_number<Shape::kWidth / kStretch>([&]<int kNumber>(Number<kNumber>) JAX_GEMM_INLINED {
      const bool is_past = tile.column + kNumber * kStretch >= int(layout_.columns);
      if (kMayEnd && kNumber > 0 && is_past) return;
      const auto stretch = values.template from<kStretch, kMayEnd>(kNumber * kStretch);
      const auto column = [](int at) { return kNumber * kStretch + at / 2 * 8 + at % 2; };
      for_each_number<2>([&]<int kHalf>(Number<kHalf>) JAX_GEMM_INLINED {
        Terms elements[kStretch / 4];
        for_each_number<kStretch / 4>([&]<int kAt>(Number<kAt>) JAX_GEMM_INLINED {
          elements[kAt] = stretch.template of<Terms>(kAt / 2 * 4 + kHalf * 2 + kAt % 2);
        });
        of_tile[kHalf].template take<kMayEnd>(elements, column, end);
      });
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) own[half].join(of_tile[half], first);
  }

  __forceinline__ void hand_over(Reducers (&own)[2], const Tile& tile, int row) const {
    const int slot =
        tile.first * kColumnWarps + u32(tile.column) % Shape::kTileWidth / Shape::kWidth;
    i64 matrix = 0, matrices = 1;
#pragma unroll
    for (int axis = 0; axis < Config::kBatchAxes; ++axis) {
      matrix += tile.batch.at[axis] * matrices;
      matrices *= grid_.batch_sizes[axis];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own_row = row + lane_index() / 4 + 8 * half;
      own[half].template store<4>(buffers_, slot, matrix * layout_.rows + own_row,
                                  matrices * layout_.rows, grid_.columns * kColumnWarps,
                                  own_row < layout_.rows);
      own[half] = {};
    }
  }

  const EpilogueBuffers& buffers_;
  const StridedResult& layout_;
  const DenseGrid& grid_;
  Reducers held_[Shape::kSlabs][2];
};

}  // namespace jax_gemm
