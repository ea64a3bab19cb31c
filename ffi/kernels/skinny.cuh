// Products with few rows, at the speed of memory. A block streams boxes of a and b through shared
// memory, and stores one box of the result. The tile's rows, columns and depth may each span
// several axes, in any order, so no layout needs a transposition.
//
// Several blocks may take turns along a long sum, and each stores a whole copy of its tile for
// partial_sums.cuh to add up.
//
// Config: Out, kThreads, kResidentBlocks, kStages, kSharedBytes, kBatchAxes, kOuterSummedAxes, and
// what the sums, the boxes, Pairs and Epilogue ask for. Macro: SUMS, the class that multiplies.
#pragma once

#include "common/batch.cuh"
#include "common/epilogue.cuh"
#include "skinny/box.cuh"
#include "skinny/register_sums.cuh"
#include "skinny/tensor_sums.cuh"

namespace jax_gemm {

using A = Config::A;
using B = Config::B;
using C = Config::C;
using Sum = SumOf<Config::In>;

// The axis along which one of a tile's roles ends.
struct CutAxis {
  Axis tiles;
  i64 size, extent;

  int left(u32 tile) const { return min(size - tile * extent, extent); }
};

struct Loops {
  CutAxis m, n, k;
  i64 steps, splits;  // along the whole depth, and the blocks that share them
  i64 outer_count, outputs;
  Axis outer[Config::kBatchAxes];
  Axis outer_summed[Config::kOuterSummedAxes ? Config::kOuterSummedAxes : 1];
  i64 a_strides[A::Dimensions::kRank];
  i64 b_strides[B::Dimensions::kRank];
  i64 c_strides[C::Dimensions::kRank];
};

// Asynchronous copies are slower to a box that starts in the middle of a cache line.
struct Stage {
  alignas(128) A::Stored a[A::kPaddedElements];
  alignas(128) B::Stored b[B::kPaddedElements];
};

inline u32 take_digit(u32& number, u32 base) {
  const u32 digit = number % base;
  number /= base;
  return digit;
}

template <int kCopies>
void store_box(const Sum* boxes, C::Stored* c, i64 corner, const Loops& loops, const Limits& left,
               const Epilogue& epilogue) {
  for_each_piece<C, Config::kThreads>(loops.c_strides, left, [&](auto width, BoxPlace at) {
    if (!at.inside) return;
    constexpr int kCount = width.kElements;
    constexpr int kRead = kCount * sizeof(Sum) > kChunkBytes ? kChunkBytes / sizeof(Sum) : kCount;
    using Piece = Vector<C::Stored, kCount>;
    Piece piece{};
    if (Epilogue::kHasAddend) {
      piece = *reinterpret_cast<const Piece*>(epilogue.addend() + corner + at.global);
    }
#pragma unroll
    for (int first = 0; first < kCount; first += kRead) {
      Vector<Sum, kRead> copies[kCopies];
#pragma unroll
      for (int copy = 0; copy < kCopies; ++copy) {
        copies[copy] = *reinterpret_cast<const Vector<Sum, kRead>*>(
            boxes + copy * C::kPaddedElements + at.shared + first);
      }
#pragma unroll
      for (int lane = 0; lane < kRead; ++lane) {
        Sum sum = copies[0].at[lane];
#pragma unroll
        for (int copy = 1; copy < kCopies; ++copy) sum = sum + copies[copy].at[lane];
        C::Stored& value = piece.at[first + lane];
        value = narrow<C::Stored>(epilogue(sum, value, corner + at.global + first + lane));
      }
    }
    store_whole(reinterpret_cast<Piece*>(c + corner + at.global), piece);
  });
}

extern "C" __global__ void __launch_bounds__(Config::kThreads, Config::kResidentBlocks)
    jax_gemm_skinny(const A::Stored* __restrict__ a, const B::Stored* __restrict__ b, C::Stored* c,
                    const __grid_constant__ EpilogueBuffers extras,
                    const __grid_constant__ Indices indices, const __grid_constant__ Loops loops) {
  using Sums = SUMS<Config>;
  constexpr int kStages = Config::kStages;
  static_assert(kStages * sizeof(Stage) <= Config::kSharedBytes &&
                    Sums::kCopies * C::kPaddedElements * sizeof(Sum) <= Config::kSharedBytes,
                "the planner sizes this differently");
  __builtin_assume(threadIdx.x < Config::kThreads);

  u32 block = blockIdx.x;
  const u32 row = take_digit(block, loops.m.tiles.size);
  const u32 column = take_digit(block, loops.n.tiles.size);
  const Pairs<Config> pair(loops.outer, indices, take_digit(block, loops.outer_count));
  const u32 split = block, splits = loops.splits, steps = loops.steps;
  a += pair.a(0) + row * loops.m.tiles.a;
  b += pair.b(0) + column * loops.n.tiles.b;
  Limits left = {loops.m.left(row), loops.n.left(column)};

  Stage* stages = reinterpret_cast<Stage*>(shared_memory);
  const auto fetch = [&](u32 step, Stage& stage) {
    if (step < steps) {
      const u32 tile = Config::kOuterSummedAxes ? take_digit(step, loops.k.tiles.size) : step;
      const Offsets outer = locate<Config::kOuterSummedAxes>(loops.outer_summed, step);
      left[kDepthLeft] = loops.k.left(tile);
      fetch_box<B, Config::kThreads>(stage.b, b + outer.b + tile * loops.k.tiles.b, loops.b_strides,
                                     left);
      fetch_box<A, Config::kThreads>(stage.a, a + outer.a + tile * loops.k.tiles.a, loops.a_strides,
                                     left);
    }
    commit_async_copies();
  };

  Sums sums;
  if constexpr (kStages == 1) {  // for a single step
    fetch(0, stages[0]);
    wait_for_async_groups<0>();
    __syncthreads();
    sums.add(stages[0].a, stages[0].b);
  } else {
    // The first turns only fetch.
    u32 step = split;
#pragma unroll 1
    for (int filling = 0, turn = 1 - kStages; step < steps + (kStages - 1) * splits;
         ++turn, step += splits) {
      wait_for_async_groups<kStages - 2>();
      __syncthreads();
      fetch(step, stages[filling]);
      filling = filling + 1 == kStages ? 0 : filling + 1;
      if (turn >= 0) sums.add(stages[filling].a, stages[filling].b);
    }
  }

  Sum* boxes = reinterpret_cast<Sum*>(shared_memory);
  __syncthreads();
  sums.spill(boxes);
  __syncthreads();
  const i64 corner =
      split * loops.outputs + pair.c() + row * loops.m.tiles.c + column * loops.n.tiles.c;
  store_box<Sums::kCopies>(boxes, c, corner, loops, left, Epilogue(extras));
}

}  // namespace jax_gemm
