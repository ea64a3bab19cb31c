// The ring of shared-memory stages between the producer and the consumers.
#pragma once

#include "hopper/geometry.cuh"

namespace jax_gemm {

// Each role keeps its own copy, whose place in the ring runs on from tile to tile.
template <class Config>
class Pipeline {
  using Shape = Geometry<Config>;

 public:
  struct Barriers {
    Barrier full[Config::kStages], empty[Config::kStages];
    Barrier turn[kConsumers];
  };

  Pipeline(u8* stages, Barriers& barriers) : stages_(shared_address(stages)), barriers_(barriers) {}

  void init_barriers() {
    for (int stage = 0; stage < Config::kStages; ++stage) {
      barriers_.full[stage].init(1 + kGathers<Config> * kWarpgroupThreads);
      // A multicast overwrites the stage in every block, so all their warps must have let it go.
      barriers_.empty[stage].init(4 * Shape::kConsumersATile * Shape::kClusterSize);
    }
    for (Barrier& turn : barriers_.turn) turn.init(4);
  }

  int stage() const { return stage_; }
  u32 start() const { return stages_ + stage_ * kStageBytes<Config>; }
  u32 a_boxes(int part) const { return start() + part * Shape::kPartBytes; }
  u32 b_boxes(int part) const { return a_boxes(part) + Shape::kBStart; }

  void advance() {
    if (++stage_ == Config::kStages) {
      stage_ = 0;
      phase_ ^= 1;
    }
  }

  // Producer: waits for the stage to be free, and returns the barrier that its loads complete.
  Barrier& acquire(bool keeps_a) {
    barriers_.empty[stage_].wait(phase_ ^ 1);
    barriers_.full[stage_].arrive_expecting(Shape::kLoadedBytes -
                                            keeps_a * Config::kParts * Shape::kBStart);
    return barriers_.full[stage_];
  }

  // Producer, every thread, if they gather. The one that `loads` has the copy engine do the rest.
  Barrier& acquire_together(bool loads) {
    barriers_.empty[stage_].wait(phase_ ^ 1);
    constexpr int kBytes = Shape::kLoadedBytes - Shape::kGatheredBytes;
    if (loads) barriers_.full[stage_].arrive_expecting(kBytes);
    return barriers_.full[stage_];
  }

  // Producer: a block must not exit while another in its cluster can still signal its barriers.
  void drain() {
    for (int stage = 0; stage < Config::kStages; ++stage, advance()) {
      barriers_.empty[stage_].wait(phase_ ^ 1);
    }
  }

  void wait_until_full() {
    barriers_.full[stage_].wait(phase_);
    if constexpr (kGathers<Config>) fence_for_copy_engine();  // wgmma reads as that does
  }

  // Consumer, a whole warp.
  void release(int stage) {
    if constexpr (Shape::kClusterSize == 1) {
      if (lane_index() == 0) barriers_.empty[stage].arrive();
    } else {
      if (lane_index() < Shape::kClusterSize) barriers_.empty[stage].arrive_in(lane_index());
    }
  }

  // Taking turns keeps one consumer multiplying while the other stores. Ping-pong also needs it: a
  // phase is one bit, so neither may look at its stages until the other has seen all its own fill.
  void wait_for_turn(u32 turn) {
    if (turn > 0) barriers_.turn[turn % 2].wait((turn - 1) / 2 % 2);
  }

  void pass_turn(u32 turn) {
    if (lane_index() == 0) barriers_.turn[(turn + 1) % 2].arrive();
  }

  void skip(u32 stages) {
    const u32 ahead = stage_ + stages;
    stage_ = ahead % Config::kStages;
    phase_ ^= ahead / Config::kStages % 2;
  }

 private:
  u32 stages_;
  Barriers& barriers_;
  int stage_ = 0;
  u32 phase_ = 0;
};

}  // namespace jax_gemm
