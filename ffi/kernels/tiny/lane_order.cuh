#pragma once

#include "common/numeric.cuh"

namespace jax_gemm {

// mma spreads rows, columns and k over kLanes lanes, kAdjacent at a time. Any other order gives
// the same product if all three matrices follow it. kBlocked gives each lane one contiguous
// stretch instead, which meets different banks.
template <int kSize, int kLanes, int kAdjacent, bool kBlocked>
struct LaneOrder {
  static constexpr int kSlots =
      kBlocked ? ceil_div(kSize, kLanes) : ceil_div(kSize, kLanes* kAdjacent) * kAdjacent;

  static constexpr int index(int lane, int slot) {
    return kBlocked ? lane * kSlots + slot
                    : (slot / kAdjacent * kLanes + lane) * kAdjacent + slot % kAdjacent;
  }
  // Only slots on the edge are left to be tested at run time.
  static bool exists(int lane, int slot) {
    return slot < kSlots && index(0, slot) < kSize &&
           (index(kLanes - 1, slot) < kSize || index(lane, slot) < kSize);
  }
  static int clamped(int lane, int slot) { return min(index(lane, slot), kSize - 1); }
};

}  // namespace jax_gemm
