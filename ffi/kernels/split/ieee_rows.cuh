// The SIMT product, which reduces again the rows in which the guard refused a strip.
#pragma once

#include "simt/row_reduction.cuh"
#include "split/lines.cuh"

namespace jax_gemm {

extern "C" __global__ void __launch_bounds__(Config::kThreads, Config::kResidentBlocks)
    jax_gemm_split_ieee(const In* __restrict__ a, const In* __restrict__ b, Out*,
                        const __grid_constant__ EpilogueBuffers buffers, Indices,
                        const __grid_constant__ Loops loops, const __grid_constant__ Runs runs,
                        Verdicts* verdicts, const __grid_constant__ StripCounts counts) {
  if (!is_wanted(*verdicts, Route::kIeee)) return;
  const StripMap<false> strips{*verdicts, counts};
  reduce_rows(a, b, buffers, loops, runs, [&](u32 matrix, int row) {
    return strips.any_takes<Config::kTileM, kStripColumns>(Route::kIeee, matrix, row, 0);
  });
}

}  // namespace jax_gemm
