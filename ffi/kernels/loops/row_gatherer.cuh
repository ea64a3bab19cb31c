// Fills a panel's lines with rows that an index chooses, which the copy engine cannot do.
#pragma once

#include "common/opaque.cuh"
#include "common/shared_memory.cuh"
#include "loops/panels.cuh"

namespace jax_gemm {

// The share of one of a block's first kThreads threads: the same chunk of every so many lines. Rows
// start and end on chunks.
template <class Panel, int kThreads>
class RowGatherer {
  static constexpr int kChunks = Panel::kPitch / kChunkBytes;  // in a line
  static constexpr int kLinesARound = kThreads / kChunks;
  static constexpr int kRounds = Panel::kLines / kLinesARound;
  static_assert(kThreads % kChunks == 0 && Panel::kLines % kLinesARound == 0);

 public:
  // If the rows are summed, each block of k has its own. A load of indices waits for the copies
  // before it, so the lanes that share a line load those of this many blocks at once.
  static constexpr int kBlocks = Panel::kKMajor ? 1 : kChunks < 32 ? kChunks : 32;

  // Line i is to hold row indices[top + i], or zeros unless that entry is from `first` up to `end`.
  // The lines are counted on through kBlocks blocks.
  void choose(const int* indices, int top, int first, int end) {
    top += own_line() + threadIdx.x % kBlocks * Panel::kLines;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int entry = top + round * kLinesARound;
      rows_[round] = entry >= first && entry < end ? __ldg(indices + entry) : -1;
    }
  }

  // Starts one of kSlices shares of a block's copies, from element `start` of rows of `length`
  // elements. Each of kPanels neighbouring panels goes on where the one before ends.
  template <int kSlices, int kPanels>
  void copy(u32 panels, const u8* matrix, int pitch, int start, int length, int block,
            int slice) const {
    constexpr int kEach = ceil_div(kRounds, kSlices);
    const int element = start + own_byte() / Panel::kSize;
    const u8* source = matrix + i64{element} * Panel::kSize;
    const u32 target = opaque(panels + Panel::offset(own_line(), own_byte()));
#pragma unroll
    for (int round = slice * kEach; round < (slice + 1) * kEach; ++round) {
      if (round >= kRounds) break;
      const int row = kBlocks > 1 ? __shfl_sync(~0u, rows_[round], block, kBlocks) : rows_[round];
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        copy_piece_async<kChunkBytes, Panel::kKMajor>(
            Panel::moved(target, round * kLinesARound, 0) + panel * Panel::kBytes,
            source + i64{row} * pitch + panel * Panel::kPitch,
            element + panel * Panel::kPitch / Panel::kSize < length && row >= 0);
      }
    }
  }

 private:
  static int own_line() { return threadIdx.x / kChunks; }
  static int own_byte() { return threadIdx.x % kChunks * kChunkBytes; }

  int rows_[kRounds];
};

}  // namespace jax_gemm
