// What a consumer does with the stages of one tile, if both operands are 8-bit codes.
#pragma once

#include "hopper/multiply.cuh"

namespace jax_gemm {

template <class Narrow, int kCount>
Vector<float, kCount> read_scales(u32 scales, int first) {
  using Factor = typename Narrow::Factor;
  Vector<float, kCount> wide;
  Vector<Factor, kCount> stored = {};
  if constexpr (Narrow::kFactors) {
    stored = load_shared<Vector<Factor, kCount>>(scales + first * sizeof(Factor));
  }
#pragma unroll
  for (int at = 0; at < kCount; ++at) wide.at[at] = Narrow::kFactors ? widen(stored.at[at]) : 1;
  return wide;
}

// The tensor cores sum one stage, which lies in one group of each operand, and ordinary arithmetic
// adds that times its two scales. Meanwhile the other consumer has the tensor cores. With
// Config::kScalesByBox, the columns of each box of b share their scale.
template <class Config, int kSlabs, int kCount>
void multiply_codes(Pipeline<Config>& pipeline, const Tile& tile, u32 tile_number, int first_slab,
                    float (&sums)[kSlabs][kCount]) {
  using Boxes = ScaleBoxes<Config>;
  using A = typename Config::ANarrow;
  using B = typename Config::BNarrow;
  using Chain = typename Config::Wgmma::Sum;
  const int first_row = Boxes::rows_before(tile) + first_slab * kSlabRows +
                        warp_index() % 4 * kWarpRows + lane_index() / 4;
  Chain chain[1][kCount] = {};
#pragma unroll
  for (int at = 0; at < kSlabs * kCount; ++at) sums[at / kCount][at % kCount] = 0;

  if constexpr (Config::kPingPong) pipeline.wait_for_turn(tile_number);
#pragma unroll 1
  for (int k_block = 0; k_block < tile.k_blocks; ++k_block, pipeline.advance()) {
    pipeline.wait_until_full();
    const u32 a_scales = pipeline.start() + Geometry<Config>::kPartBytes,
              b_scales = a_scales + Boxes::kBStart;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      pin(chain);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < kStepsABox; ++step) {
        issue_step(pipeline, chain[0], first_slab + slab, step, step > 0);
      }
      wgmma_commit();

      constexpr int kShared = Config::kScalesByBox ? Config::kTileN / kBoxSide : 1;
      float scales[kShared][2];
#pragma unroll
      for (int at = 0; at < 2 * kShared; ++at) {
        float& scale = scales[at / 2][at % 2];
        scale = read_scales<A, 1>(a_scales, first_row + slab * kSlabRows + at % 2 * 8).at[0];
        if (Config::kScalesByBox) scale *= read_scales<B, 1>(b_scales, at / 2 * kBoxSide).at[0];
      }
      wgmma_wait<0>();
      pin(chain);

#pragma unroll
      for (int first = 0; first < kCount; first += 4) {
        Vector<float, 2> of_columns = {1, 1};
        if constexpr (!Config::kScalesByBox) {
          of_columns = read_scales<B, 2>(b_scales, 2 * first + lane_index() % 4 * 2);
        }
#pragma unroll
        for (int at = 0; at < 4; ++at) {
          const float stage_sum =
              static_cast<Either<kSame<Chain, float>, float, int>>(chain[0][first + at]);
          const float scale = scales[first * kShared / kCount][at / 2] * of_columns.at[at % 2];
          sums[slab][first + at] = fmaf(stage_sum, scale, sums[slab][first + at]);
        }
      }
    }
    __syncwarp();  // every lane has read its scales
    pipeline.release(pipeline.stage());
  }
  if constexpr (Config::kPingPong) pipeline.pass_turn(tile_number);
}

}  // namespace jax_gemm
