// Stores a result whose rows are aligned to 16 bytes, through the copy engine. Each warp stages
// and stores its own rows, so no warp waits for another, and the last stores overlap the next tile.
#pragma once

#include "hopper/tile.cuh"

namespace jax_gemm {

// Config also has Out.
template <class Config>
class TmaEpilogue {
  using Out = typename Config::Out;
  using Sum = typename Geometry<Config>::Sum;
  static constexpr int kBuffers = 2;  // more would cost the pipeline a stage
  static constexpr int kColumns = kLineBytes / sizeof(Out);
  static constexpr int kBufferBytes = kWarpRows * kLineBytes;
  static_assert(kColumns <= Config::kTileN);

 public:
  static constexpr int kWarpBytes = kBuffers * kBufferBytes;

  explicit TmaEpilogue(const TensorMap& map) : map_(map) {}

  void store(const Tile& tile, int row, const typename Geometry<Config>::SlabSums& sums,
             u8* scratch) {
#pragma unroll
    for (int next = 0; next < Config::kTileN; next += kColumns) {
      // A last box that would overhang the tile moves back, and writes some columns again.
      const int column = min(next, Config::kTileN - kColumns);
      u8* buffer = scratch + next_buffer_ * kBufferBytes;
      next_buffer_ = (next_buffer_ + 1) % kBuffers;
      wait_for_box_stores<kBuffers - 1>();
      __syncwarp();
      stage(buffer, sums + column / 2);
      fence_for_copy_engine();
      __syncwarp();
      if (elect_one()) {
        // Indices come back to the same matrices, which the result must not push out of L2.
        store_box<Config::kIndexed>(map_, shared_address(buffer), tile.column + column, row,
                                    tile.batch);
      }
    }
  }

  void finish() { wait_for_box_stores<0>(); }

 private:
  static int swizzled(int row, int byte) { return row * kLineBytes + (byte ^ row % 8 * 16); }

  static void stage(u8* buffer, const Sum* sums) {
    const int lane = lane_index();
    if constexpr (sizeof(Out) == 2) {
#pragma unroll
      for (int column = 0; column < kColumns; column += 16) {
        const float* from = sums + column / 2;
        store_matrices(shared_address(buffer) + swizzled(lane % 16, 2 * column + lane / 16 * 16),
                       narrow_packed<Out>(from[0], from[1]), narrow_packed<Out>(from[2], from[3]),
                       narrow_packed<Out>(from[4], from[5]), narrow_packed<Out>(from[6], from[7]));
      }
    } else {
#pragma unroll
      for (int pair = 0; pair < kColumns / 4; ++pair) {
        const int byte = (pair / 2 * 8 + lane % 4 * 2) * sizeof(Out);
        store_pair(reinterpret_cast<Out*>(buffer + swizzled(pair % 2 * 8 + lane / 4, byte)),
                   sums[2 * pair], sums[2 * pair + 1]);
      }
    }
  }

  const TensorMap& map_;
  u32 next_buffer_ = 0;
};

}  // namespace jax_gemm
