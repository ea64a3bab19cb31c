// Multiplies planes of bytes on the Hopper main loop.
#pragma once

#include "hopper/main_loop.cuh"
#include "hopper/tma_loader.cuh"
#include "hopper/tma_store.cuh"
#include "residue/product_parts.cuh"

namespace jax_gemm {

struct PlaneLoader : TmaLoader<Config> {
  const Target& target;
  const DenseGrid& grid;
  mutable PlanePair planes;
  mutable int term_start;

  // It is called for a tile's blocks in turn.
  void load(const Tile& tile, int k_block, u32 a_boxes, u32 b_boxes, Barrier& full) const {
    if (k_block == 0) {
      planes = PlanePair::first(target, tile);
      term_start = 0;
    } else if (!Config::kIsGuarded && k_block - term_start == int(grid.k_blocks)) {
      planes.advance();
      term_start = k_block;
    }
    load_from(tile, (k_block - term_start) * Geometry<Config>::kBlockDepth, a_boxes, b_boxes, full,
              {planes.a}, {planes.b});
  }
};

extern "C" __global__ void __launch_bounds__(kBlockThreads, 1)
    jax_gemm_residue(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
                     const __grid_constant__ TensorMap sums,
                     const __grid_constant__ EpilogueBuffers buffers, const Verdicts* verdicts,
                     const __grid_constant__ PlanesLayout layout,
                     const __grid_constant__ DenseGrid grid) {
  multiply_planes(PlaneLoader{{a, b}, layout.target, grid}, TmaStore<Config>{{&sums}}, buffers,
                  verdicts, layout, grid);
}

}  // namespace jax_gemm
