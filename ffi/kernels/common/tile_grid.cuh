// The order in which the tiles of a result are taken.
#pragma once

#include "common/numeric.cuh"

namespace jax_gemm {

struct Place {
  u32 row, column;
};

// Tiles go down the columns of a band of rows, so those in flight together form a near-square
// patch and share their operands in L2.
inline Place place_in_bands(u32 within, u32 rows, u32 columns, u32 band_rows) {
  const u32 band = within / (band_rows * columns);
  const u32 in_band = within % (band_rows * columns);
  const u32 height = min(band_rows, rows - band * band_rows);
  // Every other band runs backwards, and starts on the columns that are still cached.
  const u32 column = band % 2 ? columns - 1 - in_band / height : in_band / height;
  return {band * band_rows + in_band % height, column};
}

struct TilePlace {
  u32 matrix, row, column;
};

// One block for each tile of each matrix, in a grid of one dimension, which has no limit of 65535.
// The counts are of one matrix.
struct TileGrid {
  i64 rows, columns;

  TilePlace place(u32 tile) const {
    constexpr u32 kBandRows = 16;
    const u32 all_rows = rows, count = all_rows * static_cast<u32>(columns);
    const Place within = place_in_bands(tile % count, all_rows, columns, min(kBandRows, all_rows));
    return {tile / count, within.row, within.column};
  }
};

}  // namespace jax_gemm
