// Fills a stage as TmaLoader does, and its narrow boxes too.
#pragma once

#include "hopper/tma_loader.cuh"

namespace jax_gemm {

struct FactorMaps {
  const TensorMap* at[4];  // those of a, of b, and then of any gate
};

// No block shares these boxes with another.
template <class Config>
struct NarrowLoader : TmaLoader<Config> {
  FactorMaps factors;

  void load_narrow(const Tile& tile, int k_block, u32 boxes, Barrier& loaded) const {
    using Shape = Geometry<Config>;
    using Boxes = NarrowBoxes<Config>;
    constexpr int kOfA = Config::ANarrow::kFactors, kOfB = Config::BNarrow::kFactors;
    const int k = k_block * Shape::kBlockDepth;
    BatchIndex a_batch = tile.batch, batch = tile.batch;
    clear_shared_axes<Config::kABatchMask>(a_batch);
    clear_shared_axes<Config::kBBatchMask>(batch);
#pragma unroll
    for (int box = 0; box < kOfA * Boxes::kABoxes; ++box) {
      Boxes::A::load(*factors.at[0], boxes + box * Boxes::A::kBytes, loaded,
                     tile.row - Boxes::rows_before(tile) + box * kBoxSide, k, a_batch);
    }

    constexpr int kEach = Shape::kBBoxes / (Config::kGated ? 2 : 1);
#pragma unroll
    for (int box = 0; box < Shape::kBBoxes; ++box) {
      const int product = box / kEach, column = tile.column + box % kEach * kBoxSide;
      const u32 target = boxes + Boxes::kBStart + box * Boxes::kBBoxBytes;
      if constexpr (Boxes::kWidens) {  // the map counts bytes
        const u32 along = Config::kBKMajor ? k : column;
        load_box<1>(product ? *this->gate : this->b, target, loaded,
                    along / (8 / Config::BNarrow::kBits), Config::kBKMajor ? column : k, batch);
      }
#pragma unroll
      for (int kind = 0; kind < kOfB; ++kind) {
        Boxes::B::load(*factors.at[kOfA + product * kOfB + kind],
                       target + Boxes::kCodeBytes + kind * Boxes::B::kBytes, loaded, column, k,
                       batch);
      }
    }
  }
};

}  // namespace jax_gemm
