// One thread an output, for any element type and strides.
//
// Config: In, Out, kThreads, kKeptAxes, kSummedAxes.
#pragma once

#include "common/numeric.cuh"

namespace jax_gemm {

struct Axis {
  i64 size, a, b, c;  // strides are in elements
};

// Outermost first. The kept axes are in the result's order, so that stores coalesce.
struct Loops {
  i64 outputs;
  Axis kept[Config::kKeptAxes];
  Axis summed[Config::kSummedAxes];
};

using In = Config::In;
using Out = Config::Out;

template <int kDepth>
void accumulate(const Loops& loops, const In* a, const In* b, SumOf<In>& sum) {
  if constexpr (kDepth == Config::kSummedAxes) {
    sum = multiply_add(widen(*a), widen(*b), sum);
  } else {
    const Axis axis = loops.summed[kDepth];
    for (i64 step = 0; step < axis.size; ++step) {
      accumulate<kDepth + 1>(loops, a + step * axis.a, b + step * axis.b, sum);
    }
  }
}

extern "C" __global__ void __launch_bounds__(Config::kThreads)
    jax_gemm_naive(const In* __restrict__ a, const In* __restrict__ b, Out* __restrict__ c,
                   const Loops loops) {
  u64 index = u64{blockIdx.x} * Config::kThreads + threadIdx.x;
  if (index >= loops.outputs) return;
#pragma unroll
  for (int depth = Config::kKeptAxes - 1; depth >= 0; --depth) {
    const Axis axis = loops.kept[depth];
    const i64 step = depth == 0 ? index : index % axis.size;
    index /= axis.size;
    a += step * axis.a;
    b += step * axis.b;
    c += step * axis.c;
  }
  SumOf<In> sum{};
  accumulate<0>(loops, a, b, sum);
  *c = narrow<Out>(sum);
}

}  // namespace jax_gemm
