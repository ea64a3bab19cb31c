// Multiplies the parts of split operands on the mma main loop.
#pragma once

#include "mma/loader.cuh"
#include "mma/main_loop.cuh"
#include "split/product_parts.cuh"

namespace jax_gemm {

// An operand's one batch axis counts the matrices of its parts.
struct PartsLoader : StageLoader<Config> {
  const SplitLayout& layout;

  void start(const Tile& tile) {
    const Offsets matrices = layout.matrices(tile);
    start_at(tile, {static_cast<int>(matrices.a)}, {static_cast<int>(matrices.b)}, 0, depth());
  }
};

extern "C" __global__ void __launch_bounds__(Geometry<Config>::kThreads, Config::kResidentBlocks)
    jax_gemm_split(const __grid_constant__ OperandBuffers parts,
                   const __grid_constant__ OperandLayouts parts_layouts,
                   const __grid_constant__ SplitBuffers buffers,
                   const __grid_constant__ SplitLayout layout,
                   const __grid_constant__ EpilogueBuffers extras,
                   const __grid_constant__ DenseGrid grid) {
  multiply_split<Config>(PartsLoader{{parts, parts_layouts}, layout}, buffers, layout, extras,
                         grid);
}

}  // namespace jax_gemm
