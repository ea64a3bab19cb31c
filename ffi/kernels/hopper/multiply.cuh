// What a consumer does with the stages of one tile.
#pragma once

#include "hopper/pipeline.cuh"

namespace jax_gemm {

template <class Config, class Sums>
void issue_step(const Pipeline<Config>& pipeline, Sums& sums, int slab, int step, bool accumulate,
                int a_part = 0, int b_part = 0) {
  const u32 a_box = pipeline.a_boxes(a_part) + slab * kBoxBytes;
  Config::Wgmma::issue(sums, describe_operand<Config::kAKMajor>(a_box, step),
                       describe_operand<Config::kBKMajor>(pipeline.b_boxes(b_part), step),
                       accumulate);
}

// The tensor cores keep the sums from the first stage to the last. With several parts, that is one
// of multiply_parts's chains.
template <class Config, class Sum, int kSlabs, int kCount>
void multiply_tile(Pipeline<Config>& pipeline, int k_blocks, u32 turn, int first_slab,
                   Sum (&sums)[kSlabs][kCount]) {
  if constexpr (Config::kPingPong || Config::kLead) pipeline.wait_for_turn(turn);
  int in_flight = 0;
  __builtin_assume(k_blocks > 0);
#pragma unroll 1
  for (int k_block = 0; k_block < k_blocks; ++k_block, pipeline.advance()) {
    pipeline.wait_until_full();
    pin(sums);
    wgmma_fence();
#pragma unroll
    for (int order = Config::kParts - 1; order >= 0; --order) {
#pragma unroll
      for (int index = 0; index < (order + 1) * Config::kSteps; ++index) {
        const int a_part = index / Config::kSteps, step = index % Config::kSteps;
        const bool started = k_block > 0 || index > 0 || order < Config::kParts - 1;
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          issue_step(pipeline, sums[slab], first_slab + slab, step, started, a_part,
                     order - a_part);
        }
      }
    }
    wgmma_commit();
    // This block's products stay queued while the stage before goes back to the producer.
    wgmma_wait<1>();
    pin(sums);
    if (k_block > 0) pipeline.release(in_flight);
    in_flight = pipeline.stage();
    if (Config::kLead && k_block == Config::kLead - 1) pipeline.pass_turn(turn);
  }
  if constexpr (Config::kPingPong) pipeline.pass_turn(turn);
  wgmma_wait<0>();
  pin(sums);
  pipeline.release(in_flight);
}

// Sums the products of unlike parts into chains[0], so that exchanging a and b changes no bit:
// those with a's part the smaller go into one chain, and their mirror images into the other.
template <class Config, int kCount>
void multiply_unlike_parts(Pipeline<Config>& pipeline, int slab, float (&chains)[2][kCount]) {
  static_assert(Config::kParts <= 3, "only then is one part of every such product the first");
#pragma unroll
  for (int index = 0; index < (Config::kParts - 1) * kStepsABox; ++index) {
    const int part = Config::kParts - 1 - index / kStepsABox, step = index % kStepsABox;
    issue_step(pipeline, chains[0], slab, step, index > 0, part, 0);
    issue_step(pipeline, chains[1], slab, step, index > 0, 0, part);
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin(chains);
#pragma unroll
  for (int at = 0; at < kCount; ++at) chains[0][at] += chains[1][at];
  pin(chains);
  wgmma_fence();
}

// For operands that are sums of kParts ever smaller parts. Products of the order of the last part
// or larger are taken, smallest first. The tensor cores truncate as they add, an error that does
// not average out, so they only sum kChains short chains of each stage, and ordinary adds do the
// rest. With kCompensated, what those adds round off starts the next stage's first chain.
template <class Config, int kCount>
void multiply_parts(Pipeline<Config>& pipeline, int k_blocks, u32 turn, int slab,
                    float (&sums)[kCount]) {
  constexpr int kChainSteps = kStepsABox / Config::kChains;
  float chains[Config::kChains][kCount] = {};
#pragma unroll
  for (float& sum : sums) sum = 0;
  if constexpr (Config::kLead) pipeline.wait_for_turn(turn);
#pragma unroll 1
  for (int k_block = 0; k_block < k_blocks; ++k_block, pipeline.advance()) {
    pipeline.wait_until_full();
    pin(chains);
    wgmma_fence();
    if constexpr (Config::kBatchInvariant) multiply_unlike_parts(pipeline, slab, chains);
#pragma unroll
    for (int chain = 0; chain < Config::kChains; ++chain) {
      // Each chain has all the terms of its steps, so it is exact wherever their true sum is.
      bool started = (Config::kCompensated || Config::kBatchInvariant) && chain == 0;
#pragma unroll
      for (int order = Config::kParts - 1; order >= 0; --order) {
#pragma unroll
        for (int index = 0; index < (order + 1) * kChainSteps; ++index) {
          const int a_part = index / kChainSteps, step = chain * kChainSteps + index % kChainSteps;
          if (Config::kBatchInvariant && 2 * a_part != order) continue;
          issue_step(pipeline, chains[chain], slab, step, started, a_part, order - a_part);
          started = true;
        }
      }
    }
    wgmma_commit();
    if (Config::kLead && k_block == Config::kLead - 1) pipeline.pass_turn(turn);
    wgmma_wait<0>();
    pin(chains);
    pipeline.release(pipeline.stage());
#pragma unroll
    for (int at = 0; at < kCount; ++at) {
      float stage_sum = chains[0][at];
      if constexpr (Config::kChains > 1) stage_sum += chains[1][at];
      if constexpr (Config::kChains > 2) stage_sum += chains[2][at] + chains[3][at];
      const float before = sums[at];
      sums[at] += stage_sum;
      if constexpr (Config::kCompensated) chains[0][at] = stage_sum - (sums[at] - before);
    }
  }
}

}  // namespace jax_gemm
