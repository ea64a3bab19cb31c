// Copies to a warp's scratch the operands that are one row or one column, while its tile is being
// multiplied. After a short sum, nothing would hide the wait for them.
//
// Config: kHoldsOperands, kBatchAxes, and what EpilogueBuffers and Geometry ask for.
#pragma once

#include "common/epilogue.cuh"
#include "common/shared_memory.cuh"
#include "loops/geometry.cuh"

namespace jax_gemm {

// No operand is wider than a word here.
template <class Config, int kOperand>
constexpr int kHeldBytes = [] {
  using Own = Operand<kOperand>;
  if (!Config::kHoldsOperands || Own::kScalar) return 0;
  return 4 * (Own::kRow ? Geometry<Config>::kWidth : Own::kColumnStride ? 0 : kWarpRows);
}();

template <class Config, int kOperand>
constexpr int kHeldStart = kHeldStart<Config, kOperand - 1> + kHeldBytes<Config, kOperand - 1>;
template <class Config>
constexpr int kHeldStart<Config, 0> = 0;

// For a whole warp. Rows past the edge repeat the last, and columns past it are zeros.
template <class Config>
void hold_operands(const EpilogueBuffers& buffers, const StridedResult& layout, const Tile& tile,
                   int row, u8* scratch) {
  for_each_number<Config::kOperands>([&]<int kOperand>(Number<kOperand>) {
    using Stored = typename Operand<kOperand>::Stored;
    Stored* held = reinterpret_cast<Stored*>(scratch + kHeldStart<Config, kOperand>);
    if constexpr (kHeldBytes<Config, kOperand> && Operand<kOperand>::kRow) {
      constexpr int kWidth = Geometry<Config>::kWidth, kInChunk = kChunkBytes / sizeof(Stored);
#pragma unroll
      for (int first = 0; first < kWidth; first += 32 * kInChunk) {
        const int at = first + lane_index() * kInChunk, column = tile.column + at;
        const int inside = max(0, min(int(layout.columns) - column, kInChunk));
        const Stored* source = buffers.template operand<kOperand>() + (inside ? column : 0);
        if (at < kWidth) copy_chunk_start_async(held + at, source, inside * sizeof(Stored));
      }
    } else if constexpr (kHeldBytes<Config, kOperand> > 0) {
      const int own = min(row + lane_index(), int(layout.rows) - 1);
      const i64 offset = layout.offset<Config::kBatchAxes>(tile.batch, own, 0);
      if (lane_index() < kWarpRows)
        copy_async(held + lane_index(), buffers.template operand_at<kOperand>(offset));
    }
  });
}

}  // namespace jax_gemm
