// The SIMT product, for the strips that no split can serve. Its grid is small, so that it returns
// soon when there are none.
//
// Config: kLinesOfA and kLinesOfB (2 if complex), kChunked, and what multiply_tile asks for.
#pragma once

#include "simt/tile_product.cuh"
#include "split/lines.cuh"

namespace jax_gemm {

struct IeeeWork {
  i64 tiles;
  StripCounts strips;
  i64 first_short, short_depth;  // the matrices from this one on have only so many terms
};

extern "C" __global__ void __launch_bounds__(Config::kThreads, Config::kResidentBlocks)
    jax_gemm_split_ieee(const Config::A::Stored* __restrict__ a,
                        const Config::B::Stored* __restrict__ b, Out* c,
                        const __grid_constant__ EpilogueBuffers extras,
                        const __grid_constant__ Indices indices,
                        const __grid_constant__ Loops loops, Verdicts* verdicts,
                        const __grid_constant__ IeeeWork work) {
  if (!is_wanted(*verdicts, Route::kIeee)) return;
  const StripMap<Config::kGram> strips{*verdicts, work.strips};
  constexpr int kRows = Config::kTileM * Config::kLinesOfA;
  constexpr int kColumns = Config::kTileN * Config::kLinesOfB;
#pragma unroll 1
  for (u32 tile = blockIdx.x; tile < work.tiles; tile += gridDim.x) {
    const TilePlace place = loops.grid.place(tile);
    if (!strips.any_takes<kRows, kColumns>(Route::kIeee, place.matrix, place.row * kRows,
                                           place.column * kColumns)) {
      continue;
    }
    Loops own = loops;
    if (Config::kChunked && place.matrix >= work.first_short) own.k.size = work.short_depth;
    multiply_tile(
        a, b, c, extras, indices, Config::kChunked ? own : loops, place, [&](int row, int column) {
          const bool strip_does = strips.takes(Route::kIeee, place.matrix, row * Config::kLinesOfA,
                                               column * Config::kLinesOfB);
          if (!Config::kBatchInvariant || !strip_does) return strip_does;
          const u32 bits = strips.choices(place.matrix, row, column, lane_of(row, column)).ieee;
          return (bits >> sum_of(row, column) & 1) != 0;
        });
  }
}

}  // namespace jax_gemm
