// Multiplies the parts of split operands on the Hopper main loop.
#pragma once

#include "hopper/main_loop.cuh"
#include "hopper/tma_loader.cuh"
#include "split/product_parts.cuh"

namespace jax_gemm {

static_assert(Geometry<Config>::kSlabs == 1, "a warp's scratch holds the lines of one slab");

// A map's batch axes are the part, and then the matrix.
struct PartsLoader : TmaLoader<Config> {
  const SplitLayout& layout;

  void load(const Tile& tile, int k_block, u32 a_boxes, u32 b_boxes, Barrier& full) const {
    const Offsets matrices = layout.matrices(tile);
#pragma unroll
    for (int part = 0; part < Config::kParts; ++part) {
      const u32 offset = part * Geometry<Config>::kPartBytes;
      load_from(tile, k_block * kBoxSide, a_boxes + offset, b_boxes + offset, full,
                {part, static_cast<int>(matrices.a)}, {part, static_cast<int>(matrices.b)});
    }
  }
};

extern "C" __global__ void __launch_bounds__(kBlockThreads, 1)
    jax_gemm_split(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
                   const __grid_constant__ SplitBuffers buffers,
                   const __grid_constant__ SplitLayout layout,
                   const __grid_constant__ EpilogueBuffers extras,
                   const __grid_constant__ DenseGrid grid) {
  multiply_split<Config>(PartsLoader{{a, b}, layout}, buffers, layout, extras, grid);
}

}  // namespace jax_gemm
