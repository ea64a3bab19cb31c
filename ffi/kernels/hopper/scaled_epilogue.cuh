// Applies gemm's alpha and beta to the sums, then hands them to a plain epilogue. A warp reads the
// addend only where it then stores, so the result may be the addend's own buffer.
#pragma once

#include "common/scaling.cuh"
#include "hopper/tile.cuh"

namespace jax_gemm {

// Config also has kAlignedPairs (rows start at, and have, an even number of elements), and what
// Scaling asks for.
template <class Config, class Inner>
class ScaledEpilogue {
  using Out = typename Config::Out;
  using Pair = Vector<Out, 2>;
  using SlabSums = typename Geometry<Config>::SlabSums;
  static constexpr int kPairs = Config::kTileN / 4;
  // Loads go out in groups, as large as the registers beside the sums allow.
  static constexpr int kGroup = Config::kAlignedPairs && sizeof(Out) == 2 ? 32 : 16;

 public:
  static constexpr int kWarpBytes = Inner::kWarpBytes;

  ScaledEpilogue(const Inner& inner, const ScalingOperands<Out>& operands,
                 const StridedResult& layout)
      : inner_(inner), scaling_(operands), layout_(layout) {}

  // Brings the addend into L2 while the tile is being multiplied.
  void prepare(const Tile& tile, int row, u8*) const {
    if constexpr (Config::kHasAddend) {
      constexpr int kLineColumns = kLineBytes / sizeof(Out);
      row += lane_index() / 2;
      if (!scaling_.reads_addend() || row >= layout_.rows) return;
      const Out* start = addend_at(tile, row, tile.column);
      const int columns = min(Config::kTileN, static_cast<int>(layout_.columns) - tile.column);
#pragma unroll 1
      for (int column = lane_index() % 2 * kLineColumns; column < columns;
           column += 2 * kLineColumns) {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(start + column));
      }
    }
  }

  void store(const Tile& tile, int row, SlabSums& sums, u8* scratch) {
    if constexpr (Config::kScaled) {
#pragma unroll
      for (auto& sum : sums) sum = scaling_.scaled(sum);
    }
    if constexpr (Config::kHasAddend) {
      if (scaling_.reads_addend()) add(tile, row + lane_index() / 4, sums);
    }
    inner_.store(tile, row, sums, scratch);
  }

  void finish() { inner_.finish(); }

 private:
  const Out* addend_at(const Tile& tile, int row, int column) const {
    return scaling_.addend() + layout_.offset<Config::kBatchAxes>(tile.batch, row, column);
  }

  void add(const Tile& tile, int row, SlabSums& sums) const {
    const int column = tile.column + lane_index() % 4 * 2;
    const Out* upper = addend_at(tile, row, column);
    const Out* rows[2] = {upper, upper + 8 * layout_.row_stride};
    const int width = layout_.columns - column;
    const int columns_left[2] = {row < layout_.rows ? width : 0,
                                 row + 8 < layout_.rows ? width : 0};
#pragma unroll
    for (int first = 0; first < kPairs; first += kGroup) {
      Pair addends[kGroup];
#pragma unroll
      for (int pair = first; pair < first + kGroup && pair < kPairs; ++pair) {
        addends[pair - first] = load(rows[pair % 2], pair / 2 * 8, columns_left[pair % 2]);
      }
#pragma unroll
      for (int at = 2 * first; at < 2 * (first + kGroup) && at < 2 * kPairs; ++at) {
        sums[at] = scaling_.added(sums[at], addends[at / 2 - first].at[at % 2]);
      }
    }
  }

  static Pair load(const Out* row, int column, int columns_left) {
    Pair pair{};
    if constexpr (Config::kAlignedPairs && sizeof(Out) == 2) {
      // As one word, or the compiler gives each half a register while the load is in flight.
      const u32 bits = column < columns_left ? *reinterpret_cast<const u32*>(row + column) : 0;
      pair = {{{static_cast<u16>(bits)}, {static_cast<u16>(bits >> 16)}}};
    } else if constexpr (Config::kAlignedPairs) {
      if (column < columns_left) pair = *reinterpret_cast<const Pair*>(row + column);
    } else {
      if (column < columns_left) pair.at[0] = row[column];
      if (column + 1 < columns_left) pair.at[1] = row[column + 1];
    }
    return pair;
  }

  Inner inner_;
  Scaling<Config> scaling_;
  const StridedResult& layout_;
};

}  // namespace jax_gemm
