// Products of 16-bit floats, TF32, 8-bit integers or bools on the Hopper main loop: dense and
// batched, indexed, or ragged.
//
// Config: what the parts below ask for, and kBatchAxes. Macros: GATED, GATHERS, FACTOR_MAPS, and
// RESULT_MAPS, which is 0 if the results are not aligned or are permuted, or if b is widened.
#pragma once

#include "hopper/gather_loader.cuh"
#include "hopper/main_loop.cuh"
#include "hopper/narrow_loaders.cuh"
#include "hopper/tma_store.cuh"
#include "hopper/unaligned_store.cuh"
#include "loops/product.cuh"
#include "loops/staged_store.cuh"

namespace jax_gemm {

template <class Config>
auto loader_of(const TmaLoader<Config>& plain, const FactorMaps& factors, const Indices& indices,
               const DenseGrid& grid) {
  if constexpr (kWidensB<Config>) {
    return CodeLoader<Config>{plain, factors};
  } else if constexpr (kMultipliesCodes<Config>) {
    return ScaleLoader<Config>{plain, factors};
  } else if constexpr (Config::kSumsGroups) {
    return WindowLoader<Config>{plain};
  } else if constexpr (Config::kIndexed) {
    return PairLoader<Config>{plain, indices, grid};
  } else {
    return plain;
  }
}

// Only the preprocessor can leave out a parameter.
extern "C" __global__ void __launch_bounds__(kBlockThreads, 1)
    jax_gemm_hopper(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
#if GATED
                    const __grid_constant__ TensorMap gate,
#endif
#if GATHERS
                    const u8* rows, const __grid_constant__ RowLayout row_layout,
#endif
#if FACTOR_MAPS > 0
                    const __grid_constant__ TensorMap f0,
#endif
#if FACTOR_MAPS > 1
                    const __grid_constant__ TensorMap f1,
#endif
#if FACTOR_MAPS > 2
                    const __grid_constant__ TensorMap f2,
#endif
#if FACTOR_MAPS > 3
                    const __grid_constant__ TensorMap f3,
#endif
#if RESULT_MAPS > 0
                    const __grid_constant__ TensorMap c0,
#endif
#if RESULT_MAPS > 1
                    const __grid_constant__ TensorMap c1,
#endif
#if RESULT_MAPS > 2
                    const __grid_constant__ TensorMap c2,
#endif
                    const __grid_constant__ EpilogueBuffers buffers,
                    const __grid_constant__ StridedResult c_layout,
                    const __grid_constant__ Indices indices,
                    const __grid_constant__ DenseGrid grid) {
  TmaLoader<Config> plain{a, b};
#if GATED
  plain.gate = &gate;
  if constexpr (Config::kHalvesB) plain.gate_column = c_layout.columns;
#endif
  const FactorMaps factors = {
#if FACTOR_MAPS > 0
      &f0,
#endif
#if FACTOR_MAPS > 1
      &f1,
#endif
#if FACTOR_MAPS > 2
      &f2,
#endif
#if FACTOR_MAPS > 3
      &f3,
#endif
  };
#if RESULT_MAPS == 0
  Either<kWidensB<Config> || Config::kPermutesRows, StagedStore<Config>, UnalignedStore<Config>>
      store(buffers.results, c_layout);
#elif RESULT_MAPS == 1
  TmaStore<Config> store{{&c0}};
#elif RESULT_MAPS == 2
  TmaStore<Config> store{{&c0, &c1}};
#else
  TmaStore<Config> store{{&c0, &c1, &c2}};
#endif
  auto boxes = loader_of(plain, factors, indices, grid);
#if GATHERS
  const GatherLoader<Config, decltype(boxes)> loader(boxes, rows, row_layout, indices);
#else
  const auto& loader = boxes;
#endif
  multiply<Config>(loader, store, buffers, c_layout, indices, grid);
}

}  // namespace jax_gemm
