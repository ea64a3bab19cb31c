// Loads a ragged operand's rows through an index, and the other operand as usual.
#pragma once

#include "hopper/chosen_loaders.cuh"
#include "loops/row_gatherer.cuh"

namespace jax_gemm {

struct RowLayout {
  i64 pitch;   // in bytes
  i64 length;  // in elements
};

// Every thread of the producer calls `choose` and `gather` for each block of k.
template <class Config, class Other>
class GatherLoader : public Other {
  using Shape = Geometry<Config>;
  // Rows that are summed lie across the boxes, which then share one choice of them.
  using Lines =
      Panel<Config, Config::kSumsGroups ? kBoxSide : Config::kTileM, !Config::kSumsGroups>;

 public:
  GatherLoader(const Other& other, const u8* rows, const RowLayout& layout, const Indices& indices)
      : Other(other),
        rows_(rows),
        layout_(layout),
        indices_(Config::kGathersA ? indices.a : indices.b) {}

  void choose(const Tile& tile, int k_block) {
    if constexpr (Config::kSumsGroups) {
      const Window window(tile, k_block);
      gatherer_.choose(indices_, window.start + window.shift, window.first, window.end);
    } else if (k_block == 0) {
      gatherer_.choose(indices_, tile.row, 0, tile.end);
    }
  }

  void gather(const Tile& tile, int k_block, u32 stage) const {
    if constexpr (Config::kSumsGroups) {
#pragma unroll
      for (int box = 0; box < Shape::kGatheredBoxes; ++box) {
        copy(stage + Config::kGathersB * Shape::kBStart + box * kBoxBytes,
             (Config::kGathersA ? tile.row : tile.column) + box * kBoxSide);
      }
    } else {
      copy(stage, k_block * Shape::kBlockDepth);
    }
  }

 private:
  void copy(u32 boxes, int start) const {
    gatherer_.template copy<1>(boxes, rows_, layout_.pitch, start, layout_.length, 0);
  }

  const u8* rows_;
  const RowLayout& layout_;
  const int* indices_;
  RowGatherer<Lines, kWarpgroupThreads> gatherer_;
};

}  // namespace jax_gemm
