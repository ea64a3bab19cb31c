// Decides whether the fast route's sums for a strip keep the promised bound. docs/accuracy.md has
// the argument.
#pragma once

#include "loops/geometry.cuh"
#include "split/lines.cuh"

namespace jax_gemm {

// Two lower bounds on the scaled |a| @ |b| are at hand: the sum itself, and the places along k at
// which neither line can be faint. Where needs of +inf and -inf meet, the NaN passes, rightly.
inline bool falls_short(const Line& row, const Line& column, int depth, float sum) {
  const float overlap = depth - row.faint - column.faint;
  return fmaxf(fabsf(sum), overlap * (kSignificant * kSignificant)) < row.needed + column.needed;
}

// A complex sum is below 2 * depth * 2^(exponent + 1) * 2^(exponent + 1).
inline bool may_overflow(int exponents, int depth) {
  return exponents > 124 - (32 - __clz(depth - 1));
}

// Here and below, for a whole warp. Lines past the edge repeat the last one.
inline Line worst_of(const Line* rows) {
  const Line own = rows[lane_index() % kStripRows];
  // No need is NaN, and only -inf is negative, so their bits order them.
  return {0, __int_as_float(__reduce_max_sync(~0u, __float_as_int(own.needed))),
          __reduce_max_sync(~0u, own.faint), __reduce_max_sync(~0u, own.exponent)};
}

// Whether the lines alone show that `judge` would pass several neighbouring strips.
template <int kColumns>
bool are_surely_fast(const Line* rows, const Line* columns, int depth) {
  const Line worst = worst_of(rows);
  bool may_fail = false;
#pragma unroll
  for (int first = 0; first < kColumns; first += 32) {
    const Line own = columns[first + lane_index()];
    may_fail |=
        may_overflow(worst.exponent + own.exponent, depth) | falls_short(worst, own, depth, 0);
  }
  return !__any_sync(~0u, may_fail);
}

// `sums` are a thread's own.
inline Route judge(const Line* rows, const Line* columns, int rows_left, int columns_left,
                   int depth, const float* sums) {
  const int lane = lane_index();
  const Line worst = worst_of(rows);
  const Line left = columns[lane], right = columns[lane + 32];

  if (__any_sync(~0u, may_overflow(worst.exponent + max(left.exponent, right.exponent), depth))) {
    return Route::kIeee;
  }
  if (!__any_sync(~0u, falls_short(worst, left, depth, 0) || falls_short(worst, right, depth, 0))) {
    return Route::kFast;
  }
  bool fails = false;
#pragma unroll
  for (int at = 0; at < kStripColumns / 2; ++at) {
    const int row = row_of(lane, at), column = column_of(lane, at);
    fails |= (row < rows_left) & (column < columns_left) &
             falls_short(rows[row], columns[column], depth, sums[at]);
  }
  return __any_sync(~0u, fails) ? Route::kSlow : Route::kFast;
}

// The same for each sum alone, so that no line has a say in the route of another's sums.
inline Choices judge_each(const Line* rows, const Line* columns, int depth, const float* sums) {
  const int lane = lane_index();
  Choices choices{};
#pragma unroll
  for (int at = 0; at < kStripColumns / 2; ++at) {
    const Line row = rows[row_of(lane, at)];
    const Line column = columns[column_of(lane, at)];
    choices.ieee |= u32{may_overflow(row.exponent + column.exponent, depth)} << at;
    choices.slow |= u32{falls_short(row, column, depth, sums[at])} << at;
  }
  choices.slow &= ~choices.ieee;
  return choices;
}

}  // namespace jax_gemm
