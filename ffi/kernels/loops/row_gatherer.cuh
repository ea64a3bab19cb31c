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
  // Line i is to hold row indices[top + i], or zeros unless that entry is from `first` up to `end`.
  void choose(const int* indices, int top, int first, int end) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int entry = top + own_line() + round * kLinesARound;
      rows_[round] = entry >= first && entry < end ? __ldg(indices + entry) : -1;
    }
  }

  // Starts one of kSlices shares of the copies, from element `start` of rows of `length` elements.
  template <int kSlices>
  void copy(u32 panel, const u8* matrix, int pitch, int start, int length, int slice) const {
    constexpr int kEach = ceil_div(kRounds, kSlices);
    const int element = start + own_byte() / Panel::kSize;
    const u8* source = matrix + i64{element} * Panel::kSize;
    const u32 target = opaque(panel + Panel::offset(own_line(), own_byte()));
#pragma unroll
    for (int round = slice * kEach; round < (slice + 1) * kEach; ++round) {
      if (round >= kRounds) break;
      copy_piece_async<kChunkBytes>(Panel::moved(target, round * kLinesARound, 0),
                                    source + i64{rows_[round]} * pitch,
                                    element < length && rows_[round] >= 0);
    }
  }

 private:
  static int own_line() { return threadIdx.x / kChunks; }
  static int own_byte() { return threadIdx.x % kChunks * kChunkBytes; }

  int rows_[kRounds];
};

}  // namespace jax_gemm
