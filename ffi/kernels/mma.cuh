// Products of 16-bit floats, TF32, float64, 8-bit integers or bools on the mma main loop: dense and
// batched, indexed, or ragged.
//
// Config: what the parts below ask for, kBatchAxes and kResidentBlocks. The macro NARROW says
// whether b is stored as codes.
#pragma once

#include "loops/product.cuh"
#include "loops/staged_store.cuh"
#include "mma/factor_loader.cuh"
#include "mma/main_loop.cuh"
#include "mma/term_loader.cuh"

namespace jax_gemm {

extern "C" __global__ void __launch_bounds__(Geometry<Config>::kThreads, Config::kResidentBlocks)
    jax_gemm_mma(const __grid_constant__ OperandBuffers operands,
                 const __grid_constant__ OperandLayouts layouts,
#if NARROW
                 const __grid_constant__ FactorBuffers factors,
                 const __grid_constant__ OperandLayout factor_layout,
#endif
                 const __grid_constant__ EpilogueBuffers buffers,
                 const __grid_constant__ StridedResult c_layout,
                 const __grid_constant__ Indices indices, const __grid_constant__ DenseGrid grid) {
  const TermLoader<Config> terms({operands, layouts}, indices);
#if NARROW
  const FactorLoader<Config> loader(terms, factors, factor_layout, layouts.depth);
#else
  const auto& loader = terms;
#endif
  multiply<Config>(loader, StagedStore<Config>(buffers.results, c_layout), buffers, c_layout,
                   indices, grid);
}

}  // namespace jax_gemm
