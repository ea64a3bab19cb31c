// simt.cuh's product, if its rows are reduced.
#pragma once

#include "simt/row_reduction.cuh"

namespace jax_gemm {

extern "C" __global__ void __launch_bounds__(Config::kThreads, Config::kResidentBlocks)
    jax_gemm_simt(const In* __restrict__ a, const In* __restrict__ b, Out*,
                  const __grid_constant__ EpilogueBuffers buffers, Indices,
                  const __grid_constant__ Loops loops, const __grid_constant__ Runs runs) {
  reduce_rows(a, b, buffers, loops, runs, [](u32, int) { return true; });
}

}  // namespace jax_gemm
