// Loaders for the terms that a RunScheduler chooses: by indices, or as the rows of a group.
#pragma once

#include "common/batch.cuh"
#include "hopper/tma_loader.cuh"
#include "loops/dense_scheduler.cuh"

namespace jax_gemm {

template <class Config>
struct PairLoader : TmaLoader<Config> {
  const Indices& indices;
  const DenseGrid& grid;

  void load(const Tile& tile, int k_block, u32 a_boxes, u32 b_boxes, Barrier& full) const {
    int pair = tile.first, a = 0, b = 0;
    if constexpr (Config::kSumsPairs) {
      const int pair_blocks = grid.k_blocks;
      pair += k_block / pair_blocks;
      k_block = pair < tile.end ? k_block % pair_blocks : pair_blocks;  // past the edge is zero
    }
    if (pair < tile.end) {
      a = __ldg(indices.a + pair);
      b = __ldg(indices.b + pair);
    }
    // An operand's mask keeps the one axis that is its own.
    this->load_from(tile, k_block * Geometry<Config>::kBlockDepth, a_boxes, b_boxes, full,
                    {a, a, a}, {b, b, b});
  }
};

// A group's last block must not see the next group's rows, even times zero: they may hold NaN. So
// the maps are of a window of 64 rows, whose first row is the batch coordinate, and a box that
// overhangs the window gets zeros from the copy engine. It overhangs whichever end lets the window
// stay inside the operand, which one always does if there are 128 rows.
struct Window {
  int first, end;  // the block's rows
  int start;       // the window's first row
  int shift;       // from there to the box's first line

  Window(const Tile& tile, int k_block)
      : first(tile.first + k_block * kBoxSide), end(min(first + kBoxSide, tile.end)) {
    const int missing = kBoxSide - (end - first);
    const bool ends_window = end >= kBoxSide;
    start = ends_window ? end - kBoxSide : first;
    shift = ends_window ? missing : -missing;
  }
};

template <class Config>
struct WindowLoader : TmaLoader<Config> {
  void load(const Tile& tile, int k_block, u32 a_boxes, u32 b_boxes, Barrier& full) const {
    const Window window(tile, k_block);
    this->load_from(tile, window.shift, a_boxes, b_boxes, full, {window.start}, {window.start});
  }
};

}  // namespace jax_gemm
