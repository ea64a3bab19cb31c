// A shared-memory, register-tiled product for any type, size and strides, with no tensor cores.
//
// Config: kResidentBlocks, and what multiply_tile asks for. Macro: KERNEL_NAME.
#pragma once

#include "simt/groups.cuh"

namespace jax_gemm {

extern "C" __global__ void __launch_bounds__(Config::kThreads, Config::kResidentBlocks)
    KERNEL_NAME(const In* __restrict__ a, const In* __restrict__ b, Out* c,
                const __grid_constant__ EpilogueBuffers extras,
                const __grid_constant__ Indices indices, const __grid_constant__ Loops loops) {
  const TilePlace place = loops.grid.place(blockIdx.x);
  if constexpr (Config::kGroupsRows || Config::kSumsGroups) {
    multiply_group_tile(a, b, c, extras, indices, loops, place);
  } else {
    multiply_tile(a, b, c, extras, indices, loops, place, [](int, int) { return true; });
  }
}

}  // namespace jax_gemm
