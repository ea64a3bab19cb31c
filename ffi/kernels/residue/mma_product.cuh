// Multiplies planes of bytes on the mma main loop.
#pragma once

#include "loops/staged_store.cuh"
#include "mma/loader.cuh"
#include "mma/main_loop.cuh"
#include "residue/product_parts.cuh"

namespace jax_gemm {

class PlaneLoader : public StageLoader<Config> {
 public:
  PlaneLoader(const StageLoader& base, const Target& target) : StageLoader(base), target_(target) {}

  void start(const Tile& tile) {
    tile_ = tile;
    planes_ = PlanePair::first(target_, tile);
    terms_left_ = terms_of(tile);
    start_term();
  }

  void advance() {
    StageLoader::advance();
    if constexpr (!Config::kIsGuarded) {
      depth_left_ -= Geometry<Config>::kBlockDepth;
      if (depth_left_ <= 0 && --terms_left_ > 0) {
        planes_.advance();
        start_term();
      }
    }
  }

 private:
  void start_term() {
    depth_left_ = depth();
    start_at(tile_, {planes_.a}, {planes_.b}, 0, depth());
  }

  const Target& target_;
  Tile tile_;
  PlanePair planes_;
  int terms_left_, depth_left_;
};

extern "C" __global__ void __launch_bounds__(Geometry<Config>::kThreads, Config::kResidentBlocks)
    jax_gemm_residue(const __grid_constant__ OperandBuffers planes,
                     const __grid_constant__ OperandLayouts plane_layouts,
                     const __grid_constant__ EpilogueBuffers buffers, const Verdicts* verdicts,
                     const __grid_constant__ PlanesLayout layout,
                     const __grid_constant__ DenseGrid grid) {
  multiply_planes(PlaneLoader({planes, plane_layouts}, layout.target),
                  StagedStore<Config>(buffers.results, layout.sums), buffers, verdicts, layout,
                  grid);
}

}  // namespace jax_gemm
