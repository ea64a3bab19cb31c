// The tiles that the guard refused, in plain float64 on the mma main loop. Each part of a complex
// line is a real line there.
//
// Config: kLoops, and what the main loop and StripWriter ask for.
#pragma once

#include "loops/dense_scheduler.cuh"
#include "loops/strip_writer.cuh"
#include "mma/loader.cuh"
#include "mma/main_loop.cuh"
#include "residue/lines.cuh"

namespace jax_gemm {

// Deals out the guard's list, so that the blocks have equal shares wherever those tiles lie.
struct ListScheduler {
  const u32* tiles;
  u32 count;
  const DenseGrid& grid;
  u32 index = blockIdx.x;

  bool next(Tile& tile) {
    if (index >= count) return false;
    const u32 number = __ldg(tiles + index), rows = grid.rows, columns = grid.columns;
    move_to<Config>({number / columns % rows, number % columns}, tile);
    tile.batch = {int(number / columns / rows)};
    tile.first_k_block = 0;
    tile.k_blocks = grid.k_blocks;
    index += gridDim.x;
    return true;
  }
};

struct LineLoader : StageLoader<Config> {
  const Target& target;

  void start(const Tile& tile) {
    const Offsets matrices = target.matrices(tile.batch.at[0]);
    start_at(tile, {int(matrices.a)}, {int(matrices.b)}, 0, depth());
  }
};

struct StripEpilogue {
  static constexpr bool kPreparesScratch = false;
  static constexpr int kWarpBytes = 0;
  const Target& target;
  StripWriter<Config> writer;

  void prepare(const Tile&, int, u8*) const {}
  void store(const Tile& tile, int row, const double* sums, u8*) const {
    writer.write(target.matrices(tile.batch.at[0]).c, row, tile.column, sums, ~0u);
  }
  void finish() const {}
};

extern "C" __global__ void __launch_bounds__(Geometry<Config>::kThreads, Config::kResidentBlocks)
    jax_gemm_residue_ieee(const __grid_constant__ OperandBuffers lines,
                          const __grid_constant__ OperandLayouts line_layouts,
                          const __grid_constant__ EpilogueBuffers extras,
                          const __grid_constant__ Target target, const Verdicts* verdicts,
                          const __grid_constant__ VerdictLayout judged,
                          const __grid_constant__ DenseGrid grid) {
  const u32 count = judged.refuses_all(*verdicts) ? judged.judged : verdicts->refused;
  run_main_loop<Config>(ListScheduler{verdicts->tiles, count, grid},
                        LineLoader{{lines, line_layouts}, target},
                        StripEpilogue{target, {extras.result<0>(), extras, target.m, target.n}});
}

}  // namespace jax_gemm
