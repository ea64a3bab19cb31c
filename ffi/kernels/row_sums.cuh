// Adds up runs of scaled rows, with one thread for a chunk of the result: a scatter-add of rows as
// a gather, in a fixed order and with no atomics.
//
// Config: In, Out, kThreads, and what Pairs asks for.
#pragma once

#include "common/batch.cuh"
#include "common/shared_memory.cuh"

namespace jax_gemm {

using In = Config::In;
using Out = Config::Out;
constexpr int kWidth = kChunkBytes / sizeof(In);

struct Rows {
  i64 chunks, chunks_a_row;
  Axis strides;  // from one scale, row or result to the next
};

extern "C" __global__ void __launch_bounds__(Config::kThreads)
    jax_gemm_row_sums(const In* __restrict__ scales, const In* __restrict__ rows, Out* c,
                      const __grid_constant__ Indices indices,
                      const __grid_constant__ Rows layout) {
  const u32 chunk = blockIdx.x * Config::kThreads + threadIdx.x, a_row = layout.chunks_a_row;
  if (chunk >= layout.chunks) return;
  const Pairs<Config> pairs(&layout.strides, indices, chunk / a_row);
  const i64 column = i64{chunk % a_row} * kWidth;
  SumOf<In> sums[kWidth] = {};
#pragma unroll 4
  for (int pair = 0; pair < pairs.count(); ++pair) {
    const auto scale = widen(scales[pairs.a(pair)]);
    const uint4 bits = __ldg(reinterpret_cast<const uint4*>(rows + pairs.b(pair) + column));
    const auto terms = __builtin_bit_cast(Vector<In, kWidth>, bits);
#pragma unroll
    for (int at = 0; at < kWidth; ++at)
      sums[at] = multiply_add(scale, widen(terms.at[at]), sums[at]);
  }
  Vector<Out, kWidth> result;
#pragma unroll
  for (int at = 0; at < kWidth; ++at) result.at[at] = narrow<Out>(sums[at]);
  store_whole(reinterpret_cast<Vector<Out, kWidth>*>(c + pairs.c() + column), result);
}

}  // namespace jax_gemm
