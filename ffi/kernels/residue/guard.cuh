// Decides from the lines alone, before any product, whether rounding them keeps the promised bound
// in every element of a tile. docs/accuracy.md has the argument.
//
// Config: kLoops, kGram, kThreads, kTileRows, kTileColumns, and kParts for A and B.
#pragma once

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
    const bool chooses = (a.nonzeros == 1 & b.loss > 0) | (b.nonzeros == 1 & a.loss > 0);
    const float unit = a.unit + b.unit;
    const bool may_be_small_integer = (unit > -1e4f) & !(places > 0 & mean > unit + 54);
    is_owed_exactly |= (lost > 0) & (chooses | may_be_small_integer);
  }

  // A NaN fails.
  bool passes(float allowed) const { return (error <= allowed * size) & !is_owed_exactly; }
};

constexpr int kOfA = Config::A::kParts, kOfB = Config::B::kParts;

inline bool passes(const Part* row, const Part* column, float allowed) {
  Account accounts[2];
#pragma unroll
  for (int at = 0; at < kOfA * kOfB; ++at) {
    accounts[at / kOfB ^ at % kOfB].add(row[at / kOfB], column[at % kOfB]);
  }
  return accounts[0].passes(allowed) & accounts[1].passes(allowed);
}

extern "C" __global__ void __launch_bounds__(Config::kThreads, 3)
    jax_gemm_residue_guard(const Part* __restrict__ a, const Part* __restrict__ b,
                           const __grid_constant__ Target target, i64 depth, Verdicts* verdicts,
                           const __grid_constant__ VerdictLayout layout) {
  constexpr int kRows = Config::kTileRows, kColumns = Config::kTileColumns;
  static_assert(Config::kThreads % kColumns == 0);
  const u32 tile = blockIdx.x, rows = layout.rows, columns = layout.columns;
  const int first_row = tile / columns % rows * kRows, first_column = tile % columns * kColumns;
  if (Config::kGram && first_column >= first_row + kRows) return;
  const Offsets matrices = target.matrices(tile / columns / rows);
  const int row_count = min(kRows, int(target.m.size) - first_row);

  __shared__ Part of_rows[kRows * kOfA];
  for (int at = threadIdx.x; at < row_count * kOfA; at += Config::kThreads) {
    of_rows[at] = a[(matrices.a * target.m.size + first_row) * kOfA + at];
  }
  const int column = min(first_column + int(threadIdx.x % kColumns), int(target.n.size) - 1);
  Part of_column[kOfB];
#pragma unroll
  for (int part = 0; part < kOfB; ++part) {
    of_column[part] = b[(matrices.b * target.n.size + column) * kOfB + part];
  }
  __syncthreads();

  // Rebuilding rounds twice, and the reckoning here is in float32.
  const float allowed = 0.99f * (max(int(depth), 64) - 3) * 0x1p-53f;
  bool fails = false;
#pragma unroll(4 / (kOfA * kOfB))
  for (int row = threadIdx.x / kColumns; row < row_count; row += Config::kThreads / kColumns) {
    fails |= !passes(of_rows + row * kOfA, of_column, allowed);
  }
  fails = __syncthreads_or(fails);
  if (threadIdx.x > 0) return;
  // The order of the list varies from run to run, but no result depends on it.
  const u32 count = atomicAdd(fails ? &verdicts->refused : &verdicts->accepted, 1);
  (&verdicts->tiles[0])[fails ? count : layout.judged - 1 - count] = tile;
  layout.flags(*verdicts)[tile] = fails;
}

}  // namespace jax_gemm
