// Multiplies the first `count` matrices of two runs into a third, with the chosen multiplier.
//
// Config: In, Out, kM, kN, kK, kThreads, kTensorCores, Tiles.
#pragma once

#include "tiny/double_tiles.cuh"
#include "tiny/half_tiles.cuh"
#include "tiny/register_tiles.cuh"

namespace jax_gemm {

template <class Config, class A, class B, class C>
__forceinline__ void multiply_matrices(const A& a, const B& b, const C& c, int count) {
  if constexpr (!Config::kTensorCores) {
    RegisterTiles<Config>::multiply(a, b, c, count);
  } else if constexpr (sizeof(typename Config::In) == 2) {
    HalfTiles<Config>::multiply(a, b, c, count);
  } else {
    DoubleTiles<Config>::multiply(a, b, c, count);
  }
}

}  // namespace jax_gemm
