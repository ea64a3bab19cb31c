// Adds up the partial results of a long sum, always in the same order.
//
// Config: In, Out, kThreads, kLanes (the threads that share an output), and what Epilogue asks for.
#pragma once

#include "common/epilogue.cuh"

namespace jax_gemm {

using Sum = SumOf<Config::In>;

struct Partials {
  i64 outputs, splits;
};

extern "C" __global__ void __launch_bounds__(Config::kThreads)
    jax_gemm_partial_sums(const Sum* __restrict__ sums, Config::Out* c,
                          const __grid_constant__ EpilogueBuffers extras, const Partials partials) {
  constexpr int kOutputs = Config::kThreads / Config::kLanes;
  __shared__ Sum pooled[Config::kThreads];
  const i64 output = i64{blockIdx.x} * kOutputs + threadIdx.x % kOutputs;
  const int splits = output < partials.outputs ? partials.splits : 0;
  Sum sum{};
#pragma unroll 8
  for (int split = threadIdx.x / kOutputs; split < splits; split += Config::kLanes) {
    sum = sum + sums[split * partials.outputs + output];
  }
#pragma unroll
  for (int half = Config::kThreads / 2; half >= kOutputs; half /= 2) {
    if (threadIdx.x / half == 1) pooled[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x < half) sum = sum + pooled[threadIdx.x + half];
  }
  if (threadIdx.x < kOutputs && splits) c[output] = Epilogue(extras).finish(sum, output);
}

}  // namespace jax_gemm
