// Products of 16-bit floats, TF32, 8-bit integers or bools on the Hopper main loop: dense and
// batched, indexed, or ragged.
//
// Config: what the parts below ask for, and kBatchAxes. Macro: ALIGNED_RESULT.
#pragma once

#include "hopper/chosen_sums.cuh"
#include "hopper/grouped_rows.cuh"
#include "hopper/main_loop.cuh"
#include "hopper/mirror_epilogue.cuh"
#include "hopper/scaled_epilogue.cuh"

namespace jax_gemm {

template <class Config, class Store>
void multiply(const TmaLoader<Config>& loader, Store store, typename Config::Out* c,
              const StridedResult& c_layout, const ScalingOperands<typename Config::Out>& scaling,
              const Indices& indices, const DenseGrid& grid) {
  if constexpr (Config::kGroupsRows) {
    run_main_loop<Config>(
        GroupScheduler<Config>(grid, indices.starts), loader,
        GroupEpilogue<Config, Store>(store, c, c_layout, indices.starts, grid.batch_sizes[0]));
  } else {
    using Scaled = ScaledEpilogue<Config, Store>;
    const MirrorEpilogue<Config, Scaled> epilogue(Scaled(store, scaling, c_layout), c, c_layout);
    const DenseScheduler<Config> every_tile(grid);
    const RunScheduler<Config> runs{every_tile, indices.starts};
    if constexpr (Config::kSumsGroups) {
      run_main_loop<Config>(runs, WindowLoader<Config>{loader}, epilogue);
    } else if constexpr (Config::kIndexed) {
      run_main_loop<Config>(runs, PairLoader<Config>{loader, indices, grid}, epilogue);
    } else {
      run_main_loop<Config>(every_tile, loader, epilogue);
    }
  }
}

// Only the preprocessor can leave out a parameter.
extern "C" __global__ void __launch_bounds__(kBlockThreads, 1)
    jax_gemm_hopper(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
#if ALIGNED_RESULT
                    const __grid_constant__ TensorMap c_map,
#endif
                    Config::Out* c, const __grid_constant__ StridedResult c_layout,
                    const __grid_constant__ ScalingOperands<Config::Out> scaling,
                    const __grid_constant__ Indices indices,
                    const __grid_constant__ DenseGrid grid) {
#if ALIGNED_RESULT
  TmaEpilogue<Config> store(c_map);
#else
  UnalignedEpilogue<Config> store(c, c_layout);
#endif
  multiply(TmaLoader<Config>{a, b}, store, c, c_layout, scaling, indices, grid);
}

}  // namespace jax_gemm
