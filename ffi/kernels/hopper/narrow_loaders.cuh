// Loaders for operands that are stored as codes, with their scales and zero points.
#pragma once

#include "hopper/tma_loader.cuh"

namespace jax_gemm {

struct FactorMaps {
  const TensorMap* at[4];  // those of a, of b, and then of any gate
};

// Loads a part of the line of factors that holds the one for this row or column, and this k.
template <class Narrow>
void load_factors(const TensorMap& map, u32 target, Barrier& full, int outer, int k,
                  BatchIndex batch) {
  u32 line = 0;
  if constexpr (Narrow::kGroup) line = u32(Narrow::kGroupsK ? k : outer) / Narrow::kGroup;
  load_box<1>(map, target, full, Narrow::kGroupsK ? outer : k, line, batch);
}

template <int kBatchMask>
BatchIndex own_batch(BatchIndex batch) {
  clear_shared_axes<kBatchMask>(batch);
  return batch;
}

// For two operands of codes, which it loads as any others. No block shares its scales with another.
template <class Config>
struct ScaleLoader : TmaLoader<Config> {
  FactorMaps factors;

  void load(const Tile& tile, int k_block, u32 a_boxes, u32 b_boxes, Barrier& full) const {
    using Shape = Geometry<Config>;
    using Boxes = ScaleBoxes<Config>;
    using A = typename Config::ANarrow;
    using B = typename Config::BNarrow;
    TmaLoader<Config>::load(tile, k_block, a_boxes, b_boxes, full);
    const u32 scales = a_boxes + Shape::kPartBytes;
    const int k = k_block * Shape::kBlockDepth;
#pragma unroll
    for (int box = 0; box < A::kFactors * Boxes::kABoxes; ++box) {
      load_factors<A>(*factors.at[0], scales + box * Boxes::template kBytesOf<A>, full,
                      tile.row - Boxes::rows_before(tile) + box * kBoxSide, k,
                      own_batch<Config::kABatchMask>(tile.batch));
    }
    constexpr int kEach = Shape::kBBoxes / (Config::kGated ? 2 : 1);
#pragma unroll
    for (int box = 0; box < B::kFactors * Shape::kBBoxes; ++box) {
      load_factors<B>(*factors.at[A::kFactors + box / kEach],
                      scales + Boxes::kBStart + box * Boxes::template kBytesOf<B>, full,
                      this->column_of(tile, box * kBoxSide), k,
                      own_batch<Config::kBBatchMask>(tile.batch));
    }
  }
};

// For a b that is widened. Its maps count bytes.
template <class Config>
struct CodeLoader : TmaLoader<Config> {
  FactorMaps factors;

  void load(const Tile& tile, int k_block, u32 stage, u32 b_boxes, Barrier& full) const {
    using Shape = Geometry<Config>;
    using Codes = typename Shape::BPanel;
    const int k = k_block * Shape::kBlockDepth;
    const BatchIndex batch = own_batch<Config::kBBatchMask>(tile.batch);
#pragma unroll
    for (int product = 0; product < Shape::kProducts; ++product) {
      const int start = this->column_of(tile, product * Shape::kBColumns);
#pragma unroll
      for (int first = 0; first < Shape::kBColumns; first += Codes::kOuter) {
        const u32 column = start + first, along = Codes::kKMajor ? k : column;
        load_box<1>(product ? *this->gate : this->b,
                    b_boxes + product * Shape::kBBytes + first / Codes::kOuter * Codes::kBytes,
                    full, Codes::bytes_of(along), Codes::kKMajor ? column : k, batch);
      }
      load_factor_panels(product, stage, full, start, k, batch);
    }
#pragma unroll
    for (int box = 0; box < Shape::kABoxes && !Config::kGathersA; ++box) {
      load_box<1>(this->a, stage + box * Shape::kABoxBytes, full,
                  k + box * Shape::kBlockDepth / Shape::kABoxes, tile.row,
                  own_batch<Config::kABatchMask>(tile.batch));
    }
  }

  void load_factor_panels(int product, u32 stage, Barrier& full, int column, int k,
                          BatchIndex batch) const {
    using Narrow = typename Config::BNarrow;
    using Panel = typename Geometry<Config>::FactorPanel;
#pragma unroll
    for (int kind = 0; kind < Narrow::kFactors; ++kind) {
      const u32 panel = stage + Geometry<Config>::factor_start(product, kind);
#pragma unroll
      for (int across = 0; across < Panel::kAcross; across += Panel::kShared) {
        load_factors<Narrow>(*factors.at[product * Narrow::kFactors + kind],
                             panel + across / Panel::kShared * Panel::kPitch, full,
                             column + !Panel::kGroupsK * across, k + Panel::kGroupsK * across,
                             batch);
      }
    }
  }
};

}  // namespace jax_gemm
