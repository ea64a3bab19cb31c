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
  struct OneLine {
    using In = typename Config::In;
    static constexpr int kDepthBytes = kLineBytes;
  };
  // Rows that are summed lie across the boxes. Otherwise a stage is one or two lines deep.
  using Lines =
      Panel<OneLine, Config::kSumsGroups ? kBoxSide : Config::kTileM, !Config::kSumsGroups>;
  static constexpr int kPanels = Shape::kGatheredBytes / Lines::kBytes;

 public:
  GatherLoader(const Other& other, const u8* rows, const RowLayout& layout, const Indices& indices)
      : Other(other),
        rows_(rows),
        layout_(layout),
        indices_(Config::kGathersA ? indices.a : indices.b) {}

  void choose(const Tile& tile, u32 k_block) {
    if constexpr (Config::kSumsGroups) {
      if (k_block % gatherer_.kBlocks) return;
      const Window window(tile, k_block);  // which is shifted only if it is the group's one block
      gatherer_.choose(indices_, window.start + window.shift, window.first, tile.end);
    } else if (k_block == 0) {
      gatherer_.choose(indices_, tile.row, 0, tile.end);
    }
  }

  void gather(const Tile& tile, int k_block, u32 stage) const {
    const int outer = Config::kGathersA ? tile.row : tile.column;
    gatherer_.template copy<1, kPanels>(
        stage + Config::kGathersB * Shape::kBStart, rows_, layout_.pitch,
        Config::kSumsGroups ? outer : k_block * Shape::kBlockDepth, layout_.length, k_block, 0);
  }

 private:
  const u8* rows_;
  const RowLayout& layout_;
  const int* indices_;
  RowGatherer<Lines, kWarpgroupThreads> gatherer_;
};

}  // namespace jax_gemm
