// One block for each tile of each matrix, in a grid of one dimension, which has no limit of 65535.
#pragma once

#include "common/numeric.cuh"

namespace jax_gemm {

struct TilePlace {
  u32 matrix, row, column;
};

// Counts of tiles in one matrix. Tiles go down the columns of a band of rows, so that those in
// flight together share their operands in L2.
struct TileGrid {
  i64 rows, columns;

  TilePlace place(u32 tile) const {
    constexpr u32 kBandRows = 16;
    const u32 all_rows = rows, all_columns = columns;
    const u32 within = tile % (all_rows * all_columns);
    const u32 band_tiles = min(kBandRows, all_rows) * all_columns;
    const u32 first_row = within / band_tiles * kBandRows;
    const u32 height = min(kBandRows, all_rows - first_row);
    const u32 in_band = within % band_tiles;
    return {tile / (all_rows * all_columns), first_row + in_band % height, in_band / height};
  }
};

}  // namespace jax_gemm
