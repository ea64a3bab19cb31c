// Loads a tile's terms as TermLoader does, and with each block the scales and zero points of b.
#pragma once

#include "mma/term_loader.cuh"

namespace jax_gemm {

struct FactorBuffers {
  const u8* of_product[2][2];  // scales, then zero points
};

// Each buffer has a line for each group, which is padded with zeros to whole chunks.
template <class Config>
class FactorLoader {
  using Shape = Geometry<Config>;
  using Panel = typename Shape::FactorPanel;
  using Narrow = typename Config::BNarrow;
  static constexpr int kSize = sizeof(typename Narrow::Factor);
  static constexpr int kChunks = Panel::kBytes / kChunkBytes, kInLine = Panel::kPitch / kChunkBytes;

 public:
  FactorLoader(const TermLoader<Config>& terms, const FactorBuffers& buffers,
               const OperandLayout& layout, int depth)
      : terms_(terms), buffers_(buffers), layout_(layout), depth_(depth) {}

  void start(const Tile& tile) {
    terms_.start(tile);
    matrix_ = layout_.offset<Config::kBatchAxes>(tile.batch);
    column_ = Shape::kSpread * tile.column;
    k_ = min(i64{depth_}, i64{tile.first_k_block} * Shape::kBlockDepth);
    end_ = min(i64{depth_}, k_ + i64{tile.k_blocks} * Shape::kBlockDepth);
  }

  template <int kSlices>
  void copy(u32 stage, int slice) {
    terms_.template copy<kSlices>(stage, slice);
    if (slice > 0) return;
#pragma unroll
    for (int first = 0; first < kChunks; first += Shape::kThreads) {
      if (const u32 chunk = first + threadIdx.x; chunk < kChunks) copy_chunk(stage, chunk);
    }
  }

  void advance() {
    terms_.advance();
    k_ += Shape::kBlockDepth;
  }

 private:
  void copy_chunk(u32 stage, u32 chunk) const {
    const u32 across = chunk / kInLine * Panel::kShared;
    const u32 along = chunk % kInLine * (kChunkBytes / kSize);
    const u32 k = k_ + (Panel::kGroupsK ? across : along);
    const u32 column = column_ + (Panel::kGroupsK ? along : across);
    i64 source = matrix_ + i64{Panel::kGroupsK ? column : k} * kSize;
    if constexpr (Narrow::kGroup) {
      source += (Panel::kGroupsK ? k : column) / Narrow::kGroup * layout_.pitch;
    }
#pragma unroll
    for (int at = 0; at < Shape::kProducts * Narrow::kFactors; ++at) {
      const int product = at % Shape::kProducts, kind = at / Shape::kProducts;
      copy_piece_async<kChunkBytes>(
          stage + Shape::factor_start(product, kind) + chunk * kChunkBytes,
          buffers_.of_product[product][kind] + source + product * second_half(),
          k < end_ && column < static_cast<u32>(layout_.outer));
    }
  }

  // From the factors of a b's first half to those of its second.
  i64 second_half() const {
    if constexpr (!Config::kHalvesB) return 0;
    if constexpr (Panel::kGroupsK) return layout_.outer * kSize;
    if constexpr (Narrow::kGroup) return u32(layout_.outer) / Narrow::kGroup * layout_.pitch;
    return 0;
  }

  TermLoader<Config> terms_;
  const FactorBuffers& buffers_;
  const OperandLayout& layout_;
  int depth_;
  i64 matrix_;
  u32 column_, k_, end_;
};

}  // namespace jax_gemm
