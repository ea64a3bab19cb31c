// Multiplies a run of 16-bit floats on the tensor cores. Ordinary arithmetic cannot keep up with
// memory at two bytes an element.
#pragma once

#include "common/half_mma.cuh"
#include "tiny/lane_order.cuh"

namespace jax_gemm {

// Config::Tiles: kBlockedRows, kBlockedColumns, kBlockedDepth, and kRowWarps and kColumnWarps, the
// warps that share a matrix.
template <class Config>
class HalfTiles {
 public:
  template <class A, class B, class C>
  static void multiply(const A& a, const B& b, const C& c, int count) {
    constexpr int kSteps = ceil_div(Depth::kSlots, 4);
    const int group = threadIdx.x % 32 / 4;
    const int member = threadIdx.x % 4;
#pragma unroll 1
    for (int item = threadIdx.x / 32; item < count * int{Share::kPerMatrix};
         item += Config::kThreads / 32) {
      const auto [matrix, row_slot, column_slot] = Share(item);
      u32 right[kColumnSlots][kSteps][2];
#pragma unroll
      for (int j = 0; j < kColumnSlots; ++j) {
#pragma unroll
        for (int pair = 0; pair < 2 * kSteps; ++pair) {
          right[j][pair / 2][pair % 2] =
              load_pair<Columns>(b, matrix, group, column_slot + j, member, 2 * pair);
        }
      }
#pragma unroll
      for (int own = 0; own < kRowSlots; own += 2) {
        const int i = row_slot + own;
        float sums[kColumnSlots][4] = {};
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          u32 left[4];
#pragma unroll
          for (int part = 0; part < 4; ++part) {
            left[part] =
                load_pair<Rows>(a, matrix, group, i + part % 2, member, 4 * step + part / 2 * 2);
          }
#pragma unroll
          for (int j = 0; j < kColumnSlots; ++j) half_mma<In>(sums[j], left, right[j][step]);
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          if (!Rows::exists(group, i + half)) continue;
          const int row = Rows::index(group, i + half);
#pragma unroll
          for (int j = 0; j < kColumnSlots; ++j) {
            store(c, matrix, row, 2 * member, column_slot + j, sums[j][2 * half],
                  sums[j][2 * half + 1]);
          }
        }
      }
    }
  }

 private:
  using Tiles = typename Config::Tiles;
  using In = typename Config::In;
  using Out = typename Config::Out;
  using Rows = LaneOrder<Config::kM, 8, 1, Tiles::kBlockedRows>;
  using Columns = LaneOrder<Config::kN, 8, 1, Tiles::kBlockedColumns>;
  using Depth = LaneOrder<Config::kK, 4, 2, Tiles::kBlockedDepth>;

  using Share = WarpShare<Tiles, Rows, Columns, 2>;
  static constexpr int kRowSlots = Share::kRowSlots, kColumnSlots = Share::kColumnSlots;

  // Two steps of k, packed. Past the edge both operands must be zero: a stray NaN would spread.
  template <class Side, class Operand>
  static u32 load_pair(const Operand& operand, int matrix, int group, int outer_slot, int member,
                       int slot) {
    const auto exists = [&](int at) {
      return Side::exists(group, outer_slot) && Depth::exists(member, at);
    };
    const auto address = [&](int at) {
      return operand.element(matrix, Side::index(group, outer_slot), Depth::index(member, at));
    };
    if constexpr (Operand::kKMajor && Config::kK % 2 == 0 && Depth::kSlots % 2 == 0) {
      return exists(slot) ? *reinterpret_cast<const u32*>(address(slot)) : 0;
    } else {
      const u32 low = exists(slot) ? address(slot)->bits : 0;
      const u32 high = exists(slot + 1) ? address(slot + 1)->bits : 0;
      return __byte_perm(low, high, 0x5410);
    }
  }

  // The sums of two neighbouring mma columns.
  template <class C>
  static void store(const C& c, int matrix, int row, int lane, int slot, float first,
                    float second) {
    Out* line = c.at(matrix, row, 0);
    const auto finished = [&](float sum, int column) {
      return c.finished(sum, line[column], matrix, row, column);
    };
    const int left = Columns::index(lane, slot), right = Columns::index(lane + 1, slot);
    // Runs are aligned to a chunk, which is too little for a pair of complex128.
    if constexpr (!Tiles::kBlockedColumns && Config::kN % 2 == 0 && sizeof(Out) <= 8) {
      if (Columns::exists(lane, slot)) {
        store_pair(line + left, finished(first, left), finished(second, left + 1));
      }
    } else {
      if (Columns::exists(lane, slot)) line[left] = narrow<Out>(finished(first, left));
      if (Columns::exists(lane + 1, slot)) line[right] = narrow<Out>(finished(second, right));
    }
  }
};

}  // namespace jax_gemm
