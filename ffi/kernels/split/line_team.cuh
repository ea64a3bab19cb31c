// The threads that share some lines of an operand: which entries each holds, and how they pool what
// they find. A team lies in one block, or in the kShare blocks of a cluster.
#pragma once

#include "hopper/ptx.cuh"

namespace jax_gemm {

// Shape: kKMajor, kComplex, kLineThreads, kDepthThreads, kCells, kShare.
template <class Shape>
struct LineTeam {
  // A cell is neighbouring floats. Float f is in its line f % kCellLines, at depth f / kCellLines.
  static constexpr int kCellLines = !Shape::kKMajor ? 4 : Shape::kComplex ? 2 : 1;
  static constexpr int kCellDepth = Shape::kKMajor ? 4 : 1;
  static constexpr int kCellFloats = kCellLines * kCellDepth;
  static constexpr int kBlockLines = Shape::kLineThreads * kCellLines;
  static constexpr int kCellStep = Shape::kDepthThreads * kCellDepth;

  static int first_line() {
    const u32 thread = threadIdx.x;
    return (Shape::kKMajor ? thread / Shape::kDepthThreads : thread % Shape::kLineThreads) *
           kCellLines;
  }

  static int depth_thread() { return threadIdx.x / kDepthStride % Shape::kDepthThreads; }
  static int rank() { return blockIdx.x % Shape::kShare; }

  static int first_depth(int round) {
    const int chunk = round * Shape::kShare + rank();
    return chunk * Shape::kCells * kCellStep + depth_thread() * kCellDepth;
  }

  // Gives every thread the whole team's findings, joined in a fixed order. A Finding is two words.
  template <class Finding>
  static void pool(Finding (&findings)[kCellLines]) {
#pragma unroll
    for (Finding& finding : findings) {
#pragma unroll
      for (int mask = kDepthStride; mask < kDepthStride * kLanes; mask *= 2) {
        const u64 other = __shfl_xor_sync(~0u, __builtin_bit_cast(u64, finding), mask);
        finding.join(__builtin_bit_cast(Finding, other));
      }
    }
    if constexpr (kWarps > 1 || Shape::kShare > 1) {
      __shared__ Finding by_warp[kWarps][kBlockLines], by_block[Shape::kShare][kBlockLines];
      __shared__ Finding totals[kBlockLines];
      const int line = threadIdx.x;
#pragma unroll
      for (int own = 0; own < kCellLines; ++own) {
        if (depth_thread() % kLanes == 0) {
          by_warp[depth_thread() / kLanes][first_line() + own] = findings[own];
        }
      }
      __syncthreads();
      if constexpr (Shape::kShare > 1) {
        cluster_barrier<false>();  // the other blocks have started, and are done with by_block
        if (line < kBlockLines) tell_every_block(by_block[rank()][line], joined(by_warp, line));
        __syncwarp();
        cluster_barrier<true>();
        if (line < kBlockLines) totals[line] = joined(by_block, line);
      } else {
        if (line < kBlockLines) totals[line] = joined(by_warp, line);
      }
      __syncthreads();
#pragma unroll
      for (int own = 0; own < kCellLines; ++own) findings[own] = totals[first_line() + own];
    }
  }

 private:
  static constexpr int kDepthStride = Shape::kKMajor ? 1 : Shape::kLineThreads;
  // A team's lanes in each of its warps in a block.
  static constexpr int kLanes =
      Shape::kDepthThreads * kDepthStride < 32 ? Shape::kDepthThreads : 32 / kDepthStride;
  static constexpr int kWarps = Shape::kDepthThreads / kLanes;

  template <class Finding, int kCount>
  static Finding joined(const Finding (&table)[kCount][kBlockLines], int line) {
    Finding total = table[0][line];
#pragma unroll 2  // the caller's entries leave few registers
    for (int row = 1; row < kCount; ++row) total.join(table[row][line]);
    return total;
  }

  template <class Finding>
  static void tell_every_block(Finding& place, Finding finding) {
#pragma unroll 1
    for (u32 block = 0; block < Shape::kShare; ++block) {
      asm volatile(
          "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
          "  st.shared::cluster.b64 [twin], %2; }" ::"r"(shared_address(&place)),
          "r"(block), "l"(__builtin_bit_cast(u64, finding))
          : "memory");
    }
  }
};

}  // namespace jax_gemm
