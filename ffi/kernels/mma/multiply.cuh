// A warp's sums, and what it does with the fragments of one step.
#pragma once

#include "mma/fragments.cuh"

namespace jax_gemm {

// Config: kParts and kShortChains, and with the latter kCompensated and kBatchInvariant.
template <class Config>
class WarpSums {
  using Shape = Geometry<Config>;
  using SlabSums = typename Shape::SlabSums;
  static constexpr int kCount = kWarpColumns / 2;

 public:
  SlabSums slabs[Shape::kSlabs] = {};

  void add(Fragments<Config>& step) {
    if constexpr (kSame<typename Config::In, float>) {
      round_to_tf32(step.a[0]);
      round_to_tf32(step.b[0]);
    }
#pragma unroll
    for (int slab = 0; slab < Shape::kSlabs; ++slab) {
      if constexpr (Config::kShortChains) {
        add_chain(step, slab);
      } else {
        issue(slabs[slab], step, slab, 0, 0);
      }
    }
  }

 private:
  // Every other slab runs backwards, and so starts on the registers of b that were just read.
  static void issue(SlabSums& sums, const Fragments<Config>& step, int slab, int a_part,
                    int b_part) {
#pragma unroll
    for (int turn = 0; turn < kWarpColumns / 8; ++turn) {
      const int at = slab % 2 ? kWarpColumns / 8 - 1 - turn : turn;
      const u32* b = step.b[b_part][at / 2] + at % 2 * 2;
      issue_mma<Config>(sums + 4 * at, step.a[a_part][slab], b[0], b[1]);
    }
  }

  // For operands that are sums of kParts ever smaller parts. Products of the order of the last part
  // or larger are taken, smallest first. The tensor cores truncate as they add, an error that does
  // not average out, so they sum only one step, and ordinary adds do the rest. With kCompensated,
  // what those adds round off starts the next step's chain.
  void add_chain(const Fragments<Config>& step, int slab) {
    SlabSums chain;
#pragma unroll
    for (int at = 0; at < kCount; ++at) chain[at] = Config::kCompensated ? lost_[slab][at] : 0;
    if constexpr (Config::kBatchInvariant && Config::kParts > 1) {
      add_unlike_parts(chain, step, slab);
    }
#pragma unroll
    for (int order = Config::kParts - 1; order >= 0; --order) {
#pragma unroll
      for (int a_part = 0; a_part <= order; ++a_part) {
        if (Config::kBatchInvariant && 2 * a_part != order) continue;
        issue(chain, step, slab, a_part, order - a_part);
      }
    }
#pragma unroll
    for (int at = 0; at < kCount; ++at) {
      const float before = slabs[slab][at];
      slabs[slab][at] += chain[at];
      if constexpr (Config::kCompensated) lost_[slab][at] = chain[at] - (slabs[slab][at] - before);
    }
  }

  // So that exchanging a and b changes no bit: the products with a's part the smaller go into one
  // chain, and their mirror images into another.
  static void add_unlike_parts(SlabSums& chain, const Fragments<Config>& step, int slab) {
    static_assert(Config::kParts <= 3, "only then is one part of every such product the first");
    SlabSums images = {};
#pragma unroll
    for (int part = Config::kParts - 1; part > 0; --part) {
      issue(chain, step, slab, part, 0);
      issue(images, step, slab, 0, part);
    }
#pragma unroll
    for (int at = 0; at < kCount; ++at) chain[at] += images[at];
  }

  SlabSums lost_[Shape::kSlabs] = {};
};

}  // namespace jax_gemm
