// A SIMT product whose rows are reduced. A block walks along a run of tiles with its reducers in
// registers, and then fills that run's slot.
//
// Config: kRaggedEdge, and what multiply_tile asks for. K is one axis, and one warp holds a row.
#pragma once

#include "common/reducers.cuh"
#include "simt/tile_product.cuh"

namespace jax_gemm {

struct Runs {
  i64 count;   // over the whole batch
  i64 in_row;  // of tiles
  i64 length;  // in tiles
  i64 rows;    // of all the matrices
};

// Takes this thread's elements of one row of a tile. `start` is the row's offset in the product.
__forceinline__ void take_row(RowReducers<Config>& reducers, const Product& product, int own_row,
                              const EpilogueBuffers& buffers, i64 start, int first, int columns) {
  Terms elements[Config::kThreadColumns];
  for_each_number<Config::kThreadColumns>([&]<int kAt>(Number<kAt>) JAX_GEMM_INLINED {
    const int column = min(first + Product::column(kAt), columns - 1);
    const auto sum = product.sum(own_row, kAt);
    elements[kAt] = Terms::of(sum, sum, [&]<int kOperand>(Number<kOperand>) {
      return load_constant(buffers.operand_at<kOperand>(start) +
                           Operand<kOperand>::kColumnStride * column);
    });
  });
  RowReducers<Config> of_tile;  // so that a long sum rounds less
  of_tile.take<Config::kRaggedEdge>(
      elements, [](int at) { return Product::column(at); }, columns - first);
  reducers.join(of_tile, first);
}

// The whole block asks `is_wanted(matrix, row)` of each tile's first row.
inline void reduce_rows(const Config::A::Stored* a, const Config::B::Stored* b,
                        const EpilogueBuffers& buffers, const Loops& loops, const Runs& runs,
                        auto is_wanted) {
  constexpr int kLanes = Config::kTileN / Config::kThreadColumns;
  static_assert(kLanes == 8 && Config::kOuterSummedAxes == 0);
  const int rows = loops.m.size, columns = loops.n.size;
  const u32 in_row = runs.in_row, tile_rows = loops.grid.rows;
#pragma unroll 1
  for (u32 run = blockIdx.x; run < runs.count; run += gridDim.x) {
    const u32 slot = run % in_row, matrix = run / in_row / tile_rows;
    const int row = run / in_row % tile_rows * Config::kTileM;
    if (!is_wanted(matrix, row)) continue;
    const Offsets at = locate<Config::kBatchAxes>(loops.batch, matrix);
    const int end = min((slot + 1) * runs.length, loops.grid.columns);
    RowReducers<Config> reducers[Config::kThreadRows];
#pragma unroll 1
    for (int tile = slot * runs.length; tile < end; ++tile) {
      const int column = tile * Config::kTileN;
      Product product;
      product.add({a + at.a + row * loops.m.a, loops.m.a, loops.k.a, rows - row},
                  {b + at.b + column * loops.n.b, loops.n.b, loops.k.b, columns - column},
                  loops.k.size);
      for_each_number<Config::kThreadRows>([&]<int kRow>(Number<kRow>) JAX_GEMM_INLINED {
        const i64 start = at.c + min(row + Product::row(kRow), rows - 1) * loops.m.c;
        take_row(reducers[kRow], product, kRow, buffers, start, column, columns);
      });
    }
    for_each_number<Config::kThreadRows>([&]<int kRow>(Number<kRow>) JAX_GEMM_INLINED {
      const int own = row + Product::row(kRow);
      reducers[kRow].template store<kLanes>(buffers, slot, i64{matrix} * rows + own, runs.rows,
                                            in_row, own < rows);
    });
  }
}

}  // namespace jax_gemm
