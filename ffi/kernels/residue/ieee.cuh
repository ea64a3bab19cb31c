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

// Along the batch, a and b count bytes.
struct Places {
  Offsets origin;
  i64 first_short, short_depth;  // the matrices from this one on have only so many terms
  Axis m, n;
  Axis batch[Config::kLoops];

  Offsets of(const Tile& tile) const {
    const Offsets at = locate<Config::kLoops>(batch, u32(tile.batch.at[0]));
    return {origin.a + at.a, origin.b + at.b, origin.c + at.c};
  }
};

struct LineLoader : StageLoader<Config> {
  const Places& places;

  void start(const Tile& tile) {
    const auto indices = [](i64 bytes) {
      return BatchIndex{int(bytes % (1 << 30)), int(bytes >> 30)};
    };
    const Offsets at = places.of(tile);
    start_at(tile, indices(at.a), indices(at.b), 0,
             tile.batch.at[0] < places.first_short ? depth() : places.short_depth);
  }
};

struct StripEpilogue {
  static constexpr bool kPreparesScratch = false;
  static constexpr int kWarpBytes = 0;
  const Places& places;
  StripWriter<Config> writer;

  void prepare(const Tile&, int, u8*) const {}
  void store(const Tile& tile, int row, const double* sums, u8*) const {
    writer.write(places.of(tile).c, row, tile.column, sums, ~0u);
  }
  void finish() const {}
};

extern "C" __global__ void __launch_bounds__(Geometry<Config>::kThreads, Config::kResidentBlocks)
    jax_gemm_residue_ieee(const __grid_constant__ OperandBuffers lines,
                          const __grid_constant__ OperandLayouts line_layouts,
                          const __grid_constant__ EpilogueBuffers extras,
                          const __grid_constant__ Places places, const Verdicts* verdicts,
                          const __grid_constant__ VerdictLayout judged,
                          const __grid_constant__ DenseGrid grid) {
  const u32 count = judged.refuses_all(*verdicts) ? judged.judged : verdicts->refused;
  run_main_loop<Config>(ListScheduler{verdicts->tiles, count, grid},
                        LineLoader{{lines, line_layouts}, places},
                        StripEpilogue{places, {extras.result<0>(), extras, places.m, places.n}});
}

}  // namespace jax_gemm
