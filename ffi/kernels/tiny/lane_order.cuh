// How the lanes and warps of a block divide a matrix for the tensor cores.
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

// One warp's part of a matrix, which Tiles::kRowWarps by Tiles::kColumnWarps share. Its rows come
// kRowMultiple slots at a time.
template <class Tiles, class Rows, class Columns, int kRowMultiple>
struct WarpShare {
  static constexpr u32 kPerMatrix = Tiles::kRowWarps * Tiles::kColumnWarps;
  static constexpr int kRowSlots =
      ceil_div(Rows::kSlots, kRowMultiple* Tiles::kRowWarps) * kRowMultiple;
  static constexpr int kColumnSlots = ceil_div(Columns::kSlots, Tiles::kColumnWarps);

  int matrix, row_slot, column_slot;

  explicit WarpShare(u32 item)
      : matrix(item / kPerMatrix),
        row_slot(item % kPerMatrix / Tiles::kColumnWarps * kRowSlots),
        column_slot(item % Tiles::kColumnWarps * kColumnSlots) {}
};

}  // namespace jax_gemm
