// What both main loops, and the schedulers and epilogues that they share, agree on.
//
//   Scheduler  bool next(Tile&)  this block's next tile, with k_blocks of at least 1. The blocks of
//                                a cluster must get as many tiles as each other, with equal
//                                k_blocks
//              kByWarp           whether `next` needs a whole warp
//   Epilogue   kWarpBytes        the shared memory that each warp needs as scratch
//              prepare(tile, row, scratch)  called by a whole warp, for 16 rows that it will store
//              kPreparesScratch  whether `store` needs what `prepare` left in the scratch
//              store(tile, row, sums, scratch)  the same, once they are multiplied
//              finish()          before the warp exits
#pragma once

#include "common/warp.cuh"

namespace jax_gemm {

constexpr int kLineBytes = 128;  // of the caches, and across the banks of shared memory
constexpr int kWarpRows = 16;    // an epilogue gets this many rows of a warp's sums at a time

// Whether an index chooses the rows of one of a ragged product's operands.
template <class Config>
constexpr bool kGathers = Config::kGathersA || Config::kGathersB;

constexpr int kMaxBatchAxes = 3;
struct BatchIndex {
  int at[kMaxBatchAxes];
};

// A result, for the epilogues that address it themselves.
struct StridedResult {
  i64 rows, columns;
  i64 row_stride;
  i64 batch_strides[kMaxBatchAxes];

  template <int kBatchAxes>
  i64 offset(const BatchIndex& batch, int row, int column) const {
    i64 elements = row * row_stride + column;
#pragma unroll
    for (int axis = 0; axis < kBatchAxes; ++axis) elements += batch.at[axis] * batch_strides[axis];
    return elements;
  }
};

// One block's piece of work: where its tile of the result starts, and its part of the sum. An
// epilogue gets it with `column` at the first of its warp's columns.
struct Tile {
  int row, column;
  BatchIndex batch;
  int first_k_block, k_blocks;
  int first, end;  // the rows of its group, or the pairs that it sums, if the device chooses them
  bool keeps_a = false;  // the stages that it will fill already hold its part of a
};

}  // namespace jax_gemm
