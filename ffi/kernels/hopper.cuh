// Dense, batched products of 16-bit floats, TF32, 8-bit integers or bools on the Hopper main loop.
//
// Config: what the parts below ask for, and kBatchAxes. Macro: ALIGNED_RESULT.
#pragma once

#include "hopper/dense_scheduler.cuh"
#include "hopper/main_loop.cuh"
#include "hopper/mirror_epilogue.cuh"
#include "hopper/scaled_epilogue.cuh"
#include "hopper/tma_epilogue.cuh"
#include "hopper/tma_loader.cuh"
#include "hopper/unaligned_epilogue.cuh"

namespace jax_gemm {

// Only the preprocessor can leave out a parameter.
extern "C" __global__ void __launch_bounds__(kBlockThreads, 1)
    jax_gemm_hopper(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
#if ALIGNED_RESULT
                    const __grid_constant__ TensorMap c_map,
#endif
                    Config::Out* c, const __grid_constant__ StridedResult c_layout,
                    const __grid_constant__ ScalingOperands<Config::Out> scaling,
                    const __grid_constant__ DenseGrid grid) {
#if ALIGNED_RESULT
  TmaEpilogue<Config> store(c_map);
#else
  UnalignedEpilogue<Config> store(c, c_layout);
#endif
  using Scaled = ScaledEpilogue<Config, decltype(store)>;
  run_main_loop<Config>(
      DenseScheduler<Config>(grid), TmaLoader<Config>{a, b},
      MirrorEpilogue<Config, Scaled>(Scaled(store, scaling, c_layout), c, c_layout));
}

}  // namespace jax_gemm
