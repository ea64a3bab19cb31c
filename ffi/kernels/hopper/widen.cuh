// What the producer's three other warps do if b alone is narrow. They widen each stage's codes in
// registers, and fill its boxes of b, since wgmma takes b only from shared memory.
#pragma once

#include "hopper/pipeline.cuh"
#include "loops/widening.cuh"

namespace jax_gemm {

// A warp takes a strip of a box's lines at a time, and a lane one chunk of every fourth line.
template <class Config>
class StripWidener {
  using Boxes = NarrowBoxes<Config>;
  using Box = typename Boxes::B;
  using Narrow = typename Config::BNarrow;
  using Factor = typename Narrow::Factor;
  static constexpr int kLines = 16, kRounds = kLines / 4;
  static constexpr int kChunkCodes = Narrow::kBits, kChunkWords = kChunkCodes / 4;
  // If so, a chunk lies in one group. If not, a strip does.
  static constexpr bool kGroupsAlong = Narrow::kGroupsK == Config::kBKMajor;

 public:
  static constexpr int kStripsABox = kBoxSide / kLines;

  static void widen(u32 narrow_box, u32 wide_box, int strip) {
    const int chunk = lane_index() % 8, first_line = strip * kLines + lane_index() / 8;
    const u32 factors = narrow_box + Boxes::kCodeBytes;
    Vector<u32, kChunkWords> codes[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      codes[round] = load_shared<Vector<u32, kChunkWords>>(
          narrow_box + ((first_line + 4 * round) * 8 + chunk) * kChunkCodes);
    }
    Factors<Narrow> of_pairs[4] = {};
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int line = first_line + 4 * round;
      if (kGroupsAlong || round == 0) read_factors(of_pairs, factors, line, chunk);
      u32 words[4];
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        words[pair] = widened<typename Config::In>(pair_of(codes[round], pair), 0, of_pairs[pair]);
      }
      asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(
                       wide_box + line * kLineBytes + (chunk ^ line % 8) * kChunkBytes),
                   "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
    }
  }

 private:
  // Two neighbours, at the start of each half.
  static u32 pair_of(const Vector<u32, kChunkWords>& codes, int pair) {
    if constexpr (Narrow::kBits == 4) {
      return __byte_perm(codes.at[0], codes.at[0] >> 4, 0x0400 + 0x0101 * pair);
    } else {
      return __byte_perm(codes.at[pair / 2], 0, pair % 2 ? 0x0302 : 0x0100);
    }
  }

  static void read_factors(Factors<Narrow> (&of_pairs)[4], u32 factors, int line, int chunk) {
    const int grouped = kGroupsAlong ? 8 * chunk : line, other = kGroupsAlong ? line : 8 * chunk;
    factors += grouped / Box::kShared * Box::kPitch + other * Box::kSize;
#pragma unroll
    for (int kind = 0; kind < Narrow::kFactors; ++kind) {
      constexpr int kCount = kGroupsAlong ? 1 : 8;
      const auto read = load_shared<Vector<Factor, kCount>>(factors + kind * Box::kBytes);
#pragma unroll
      for (int at = 0; at < 8; ++at) {
        Factors<Narrow>& own = of_pairs[at / 2];
        (kind ? own.zero_points : own.scales).at[at % 2] = read.at[at % kCount];
      }
    }
  }
};

// `warp` counts the widening warps.
template <class Config, class Scheduler>
void widen_stages(Pipeline<Config> pipeline, Scheduler scheduler, int warp) {
  using Widener = StripWidener<Config>;
  constexpr int kStrips = Geometry<Config>::kBBoxes * Widener::kStripsABox;
  for (Tile tile; scheduler.next(tile);) {
#pragma unroll 1
    for (int k_block = 0; k_block < tile.k_blocks; ++k_block, pipeline.advance()) {
      pipeline.wait_until_loaded();
#pragma unroll 1
      for (u32 strip = warp; strip < kStrips; strip += kWideningWarps) {
        const u32 box = strip / Widener::kStripsABox;
        Widener::widen(pipeline.narrow_boxes() + box * NarrowBoxes<Config>::kBBoxBytes,
                       pipeline.b_boxes() + box * kBoxBytes, strip % Widener::kStripsABox);
      }
      pipeline.publish_widened();
    }
  }
}

}  // namespace jax_gemm
