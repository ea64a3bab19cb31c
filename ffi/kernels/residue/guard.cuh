// Decides from the lines alone, before any product, whether rounding them keeps the promised bound
// in every element of a tile. docs/residues.md has the argument. A warp judges each tile.
//
// Config: kLoops, kGram, kThreads, kTileRows, kTileColumns, and kParts for A and B.
#pragma once

#include "common/warp.cuh"
#include "residue/lines.cuh"

namespace jax_gemm {

// Of the real products that add up to one part of an element.
struct Account {
  float error = 0;  // at most
  float size = 0;   // at most their abs(a) @ abs(b)
  bool is_owed_exactly = false;

  void add(const Part& a, const Part& b) {
    const float lost = fminf(a.root, b.root) * (a.loss * b.norm + b.loss * a.norm);
    // Neither has a zero at this many places, where the mean is at least the geometric mean.
    const float places = a.nonzeros - b.zeros;
    const float mean = a.top + b.top - __fdividef(a.deficit + b.deficit, places);
    error += lost;
    size += places > 0 ? places * exp2f(mean) : 0;
    const bool chooses = (a.nonzeros <= 1 & b.loss > 0) | (b.nonzeros <= 1 & a.loss > 0);
    const float unit = a.unit + b.unit;
    const bool may_be_small_integer = (unit > -1e4f) & !(places > 0 & mean > unit + 54);
    is_owed_exactly |= (lost > 0) & (chooses | may_be_small_integer);
  }

  // A NaN fails.
  bool passes(float allowed) const { return (error <= allowed * size) & !is_owed_exactly; }
};

template <int kParts>
struct Line {
  Part parts[kParts];
};
using Row = Line<Config::A::kParts>;
using Column = Line<Config::B::kParts>;

inline bool passes(const Row& row, const Column& column, float allowed) {
  constexpr int kOfA = Config::A::kParts, kOfB = Config::B::kParts;
  Account accounts[2];
#pragma unroll
  for (int at = 0; at < kOfA * kOfB; ++at) {
    accounts[at / kOfB ^ at % kOfB].add(row.parts[at / kOfB], column.parts[at % kOfB]);
  }
  return accounts[0].passes(allowed) & accounts[1].passes(allowed);
}

// What passes beside this passes beside both.
inline Part worse_of(const Part& x, const Part& y) {
  return {fminf(x.top, y.top),
          fmaxf(x.deficit, y.deficit),
          fminf(x.nonzeros, y.nonzeros),
          fmaxf(x.zeros, y.zeros),
          fmaxf(x.root, y.root),
          fmaxf(x.norm, y.norm),
          __uint_as_float(max(__float_as_uint(x.loss), __float_as_uint(y.loss))),  // keeps a NaN
          fmaxf(x.unit, y.unit)};
}

// Of a whole warp's.
template <int kCount>
Column worst_of(const Column (&columns)[kCount]) {
  Column worst = columns[0];
#pragma unroll
  for (int part = 0; part < Config::B::kParts; ++part) {
    Part& own = worst.parts[part];
#pragma unroll
    for (const Column& column : columns) own = worse_of(own, column.parts[part]);
#pragma unroll
    for (int mask = 1; mask < 32; mask *= 2) {
      auto fields = __builtin_bit_cast(Vector<float, sizeof(Part) / sizeof(float)>, own);
#pragma unroll
      for (float& field : fields.at) field = __shfl_xor_sync(~0u, field, mask);
      own = worse_of(own, __builtin_bit_cast(Part, fields));
    }
  }
  return worst;
}

// Only the rows that fail beside the worst of all columns are held against each.
inline bool all_pass(const Row* rows, int row_count, const Column* columns, int column_count,
                     float allowed) {
  Column held[Config::kTileColumns / 32];
#pragma unroll
  for (int at = 0; at < Config::kTileColumns / 32; ++at) {
    held[at] = columns[min(32 * at + lane_index(), column_count - 1)];
  }
  const Column worst = worst_of(held);
#pragma unroll 1
  for (int first = 0; first < row_count; first += 32) {
    const int own = first + lane_index();
    u32 doubted = __ballot_sync(~0u, own < row_count && !passes(rows[own], worst, allowed));
    for (; doubted; doubted &= doubted - 1) {
      const Row row = rows[first + __ffs(doubted) - 1];
      bool is_kept = true;
#pragma unroll
      for (const Column& column : held) is_kept &= passes(row, column, allowed);
      if (!__all_sync(~0u, is_kept)) return false;
    }
  }
  return true;
}

extern "C" __global__ void __launch_bounds__(Config::kThreads, 1)
    jax_gemm_residue_guard(const Row* __restrict__ a, const Column* __restrict__ b,
                           const __grid_constant__ Target target, i64 depth, i64 tiles,
                           Verdicts* verdicts, const __grid_constant__ VerdictLayout layout) {
  constexpr int kRows = Config::kTileRows, kColumns = Config::kTileColumns;
  const u32 tile = blockIdx.x * (Config::kThreads / 32) + warp_index();
  const u32 rows = layout.rows, columns = layout.columns;
  const int row = tile / columns % rows * kRows, column = tile % columns * kColumns;
  if (tile >= tiles || (Config::kGram && column >= row + kRows)) return;
  const Offsets matrices = target.matrices(tile / columns / rows);
  // Rebuilding rounds twice, and the reckoning here is in float32.
  const float allowed = 0.99f * (max(int(depth), 64) - 3) * 0x1p-53f;
  const bool fails =
      !all_pass(a + matrices.a * target.m.size + row, min(kRows, int(target.m.size) - row),
                b + matrices.b * target.n.size + column, target.n.size - column, allowed);
  if (lane_index() > 0) return;
  // The order of the list varies from run to run, but no result depends on it.
  const u32 count = atomicAdd(fails ? &verdicts->refused : &verdicts->accepted, 1);
  (&verdicts->tiles[0])[fails ? count : layout.judged - 1 - count] = tile;
  layout.flags(*verdicts)[tile] = fails;
}

}  // namespace jax_gemm
