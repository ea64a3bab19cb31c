// The SIMT product, which reduces every row again if the guard refused any strip.
#pragma once

#include "simt/row_reduction.cuh"
#include "split/lines.cuh"

namespace jax_gemm {

extern "C" __global__ void __launch_bounds__(Config::kThreads, Config::kResidentBlocks)
    jax_gemm_split_ieee(const In* __restrict__ a, const In* __restrict__ b, Out*,
                        const __grid_constant__ EpilogueBuffers buffers, Indices,
                        const __grid_constant__ Loops loops, const __grid_constant__ Runs runs,
                        const Verdicts* verdicts) {
  if (is_wanted(*verdicts, Route::kIeee)) reduce_rows(a, b, buffers, loops, runs);
}

}  // namespace jax_gemm
