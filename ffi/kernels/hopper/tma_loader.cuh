// Fills a stage from two tensor maps. Blocks of a cluster that need the same boxes each load a
// share of them for all.
#pragma once

#include "hopper/geometry.cuh"

namespace jax_gemm {

template <int kBatchMask>
void clear_shared_axes(BatchIndex& batch) {
#pragma unroll
  for (int axis = 0; axis < kMaxBatchAxes; ++axis) {
    if (!(kBatchMask >> axis & 1)) batch.at[axis] = 0;
  }
}

// Config also has kABatchMask and kBBatchMask: bit i is clear if the operand is shared along batch
// axis i. A map cannot have a stride of 0, so there the axis has size 1.
template <class Config>
struct TmaLoader {
  const TensorMap& a;
  const TensorMap& b;
  const TensorMap* gate = nullptr;  // the second product's b, with kGated
  int gate_column = 0;              // where that starts in its map

  void prefetch() const {
    if constexpr (!Config::kGathersA) jax_gemm::prefetch(a);
    if constexpr (!Config::kGathersB) jax_gemm::prefetch(b);
  }

  void load(const Tile& tile, int k_block, u32 a_boxes, u32 b_boxes, Barrier& full) const {
    load_from(tile, k_block * Geometry<Config>::kBlockDepth, a_boxes, b_boxes, full, tile.batch,
              tile.batch);
  }

  void load_from(const Tile& tile, int k, u32 a_boxes, u32 b_boxes, Barrier& full,
                 BatchIndex a_batch, BatchIndex b_batch) const {
    using Shape = Geometry<Config>;
    if (!Config::kGathersA && !(Config::kReduces && tile.keeps_a)) {
      load_operand<Shape::kABoxes, Config::kAKMajor, Config::kClusterN, Config::kABatchMask>(
          a, a_boxes, full, tile.row, k, a_batch);
    }
    constexpr int kBoxes = Shape::kBBoxes / (Config::kGated ? 2 : 1);
#pragma unroll
    for (int first = 0; first < Shape::kBBoxes && !Config::kGathersB; first += kBoxes) {
      load_operand<kBoxes, Config::kBKMajor, Config::kClusterM, Config::kBBatchMask>(
          first ? *gate : b, b_boxes + first * kBoxBytes, full, column_of(tile, first * kBoxSide),
          k, b_batch);
    }
  }

  // In its b, the column that lies `along` columns into the tile.
  int column_of(const Tile& tile, int along) const {
    constexpr int kWidth = Geometry<Config>::kTileWidth;
    if constexpr (Config::kInterleavesGate) return 2 * tile.column + along;
    return tile.column + (Config::kGated && along >= kWidth ? gate_column + along - kWidth : along);
  }

 private:
  template <int kBoxes, bool kKMajor, int kSharers, int kBatchMask>
  static void load_operand(const TensorMap& map, u32 boxes, Barrier& full, int start, int k,
                           BatchIndex batch) {
    clear_shared_axes<kBatchMask>(batch);
#pragma unroll
    for (int round = 0; round < kBoxes; round += kSharers) {
      const int box = round + Geometry<Config>::cluster_rank() % kSharers;
      if (round + kSharers > kBoxes && box >= kBoxes) break;
      const int outer = start + box * kBoxSide;
      load_box<kSharers>(map, boxes + box * kBoxBytes, full, kKMajor ? k : outer,
                         kKMajor ? outer : k, batch);
    }
  }
};

}  // namespace jax_gemm
