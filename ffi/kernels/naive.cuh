// One thread an output, for any element type and strides.
//
// Config: In, Out, Index (which counts the outputs), kThreads, kKeptAxes, kSummedAxes, kConjugateA,
// kConjugateB, and what Pairs and Epilogue ask for.
#pragma once

#include "common/batch.cuh"
#include "common/epilogue.cuh"

namespace jax_gemm {

// Outermost first. The kept axes are in the result's order, so that stores coalesce.
struct Loops {
  i64 outputs;
  i64 outputs_a_step;  // of the first kept axis, which is the one that indices apply to
  Axis kept[Config::kKeptAxes];
  Axis summed[Config::kSummedAxes];
};

using In = Config::In;
using Out = Config::Out;

template <int kDepth>
void accumulate(const Loops& loops, const In* a, const In* b, SumOf<In>& sum) {
  if constexpr (kDepth == Config::kSummedAxes) {
    sum = multiply_add(conjugate_if<Config::kConjugateA>(widen(*a)),
                       conjugate_if<Config::kConjugateB>(widen(*b)), sum);
  } else {
    const Axis axis = loops.summed[kDepth];
    for (i64 step = 0; step < axis.size; ++step) {
      accumulate<kDepth + 1>(loops, a + step * axis.a, b + step * axis.b, sum);
    }
  }
}

extern "C" __global__ void __launch_bounds__(Config::kThreads, 1)
    jax_gemm_naive(const In* __restrict__ a, const In* __restrict__ b, Out* c,
                   const __grid_constant__ EpilogueBuffers extras, const Indices indices,
                   const Loops loops) {
  const u64 thread = u64{blockIdx.x} * Config::kThreads + threadIdx.x;
  if (thread >= loops.outputs) return;
  const Config::Index index = thread, outputs_a_step = loops.outputs_a_step;
  const Pairs<Config> pairs(loops.kept, indices, index / outputs_a_step);
  const Offsets at = locate<Config::kKeptAxes - 1>(loops.kept + 1, index % outputs_a_step);
  SumOf<In> sum{};
  for (int pair = 0; pair < pairs.count(); ++pair) {
    accumulate<0>(loops, a + pairs.a(pair) + at.a, b + pairs.b(pair) + at.b, sum);
  }
  c[pairs.c() + at.c] = Epilogue(extras).finish(sum, pairs.c() + at.c);
}

}  // namespace jax_gemm
