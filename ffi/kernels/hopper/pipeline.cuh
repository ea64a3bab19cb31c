// The ring of shared-memory stages between the producer and the consumers.
#pragma once

#include "hopper/geometry.cuh"

namespace jax_gemm {

// Each role keeps its own copy, whose place in the ring runs on from tile to tile.
template <class Config>
class Pipeline {
  using Shape = Geometry<Config>;
  static constexpr bool kWidens = Shape::Narrow::kWidens;

 public:
  struct Barriers {
    // If b is widened, a second set of `full` says that the narrow boxes have arrived.
    Barrier full[Config::kStages * (1 + kWidens)], empty[Config::kStages];
    Barrier turn[kConsumers];
  };

  Pipeline(u8* stages, Barriers& barriers) : stages_(shared_address(stages)), barriers_(barriers) {}

  void init_barriers() {
    for (int stage = 0; stage < Config::kStages; ++stage) {
      barriers_.full[stage].init(1 + kWidens * kWideningWarps);
      if constexpr (kWidens) barriers_.full[Config::kStages + stage].init(1);
      // A multicast overwrites the stage in every block, so all their warps must have let it go.
      barriers_.empty[stage].init(4 * Shape::kConsumersATile * Shape::kClusterSize);
    }
    for (Barrier& turn : barriers_.turn) turn.init(4);
  }

  int stage() const { return stage_; }
  u32 a_boxes(int part = 0) const {
    return stages_ + stage_ * Shape::kStageBytes + part * Shape::kPartBytes;
  }
  u32 b_boxes(int part = 0) const { return a_boxes(part) + Shape::kABoxes * kBoxBytes; }
  u32 narrow_boxes() const { return a_boxes() + Shape::kNarrowStart; }
  Barrier& loaded() { return barriers_.full[kWidens * Config::kStages + stage_]; }

  void advance() {
    if (++stage_ == Config::kStages) {
      stage_ = 0;
      phase_ ^= 1;
    }
  }

  // Producer: waits for the stage to be free, and returns the barrier that its loads complete.
  Barrier& acquire() {
    barriers_.empty[stage_].wait(phase_ ^ 1);
    if constexpr (kWidens) {
      barriers_.full[stage_].arrive_expecting(Shape::kABoxes * kBoxBytes);
      loaded().arrive_expecting(Shape::Narrow::kBytes);
    } else {
      barriers_.full[stage_].arrive_expecting(Shape::kNarrowStart + Shape::Narrow::kBytes);
    }
    return barriers_.full[stage_];
  }

  // Producer: a block must not exit while another in its cluster can still signal its barriers.
  void drain() {
    for (int stage = 0; stage < Config::kStages; ++stage, advance()) {
      barriers_.empty[stage_].wait(phase_ ^ 1);
    }
  }

  // A whole widening warp.
  void wait_until_loaded() { loaded().wait(phase_); }
  void publish_widened() {
    fence_for_copy_engine();  // wgmma reads as that does
    __syncwarp();
    if (lane_index() == 0) barriers_.full[stage_].arrive();
  }

  void wait_until_full() { barriers_.full[stage_].wait(phase_); }

  // Consumer, a whole warp.
  void release(int stage) {
    if constexpr (Shape::kClusterSize == 1) {
      if (lane_index() == 0) barriers_.empty[stage].arrive();
    } else {
      if (lane_index() < Shape::kClusterSize) barriers_.empty[stage].arrive_in(lane_index());
    }
  }

  // Ping-pong. A phase is one bit, so a consumer must not look at its stages until the other has
  // seen all of its own fill. Taking turns also keeps one multiplying while the other stores.
  void wait_for_turn(u32 tile_number) {
    if (tile_number > 0) barriers_.turn[tile_number % 2].wait((tile_number - 1) / 2 % 2);
  }

  void pass_turn(u32 tile_number) {
    if (lane_index() == 0) barriers_.turn[(tile_number + 1) % 2].arrive();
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
