// A shared-memory, register-tiled product for any type, size and strides, with no tensor cores.
//
// Config: Out, kResidentBlocks, kOuterSummedAxes, kResultVector (neighbouring columns in one
// store), and what BlockProduct, Pairs and Scaling ask for. Macros: KERNEL_NAME and ARITHMETIC.
#pragma once

#include "common/batch.cuh"
#include "common/scaling.cuh"
#include "common/tile_grid.cuh"
#include "simt/arithmetic.cuh"
#include "simt/block_product.cuh"

namespace jax_gemm {

using In = Config::In;
using Out = Config::Out;
using Product = BlockProduct<Config, ARITHMETIC>;

// Tiles step along k. Any other summed axes are a loop around the whole product.
struct Loops {
  TileGrid grid;
  Axis m, n, k;
  i64 outer_steps;
  Axis batch[Config::kBatchAxes];
  Axis outer_summed[Config::kOuterSummedAxes ? Config::kOuterSummedAxes : 1];
};

inline void store(const Product& product, Out* c, i64 corner, const Loops& loops, int rows_left,
                  int columns_left, const Scaling<Config>& scaling) {
  constexpr int kVector = Config::kResultVector;
  using Stored = Vector<Out, kVector>;
  static_assert(Product::kNeighbours % kVector == 0);
#pragma unroll
  for (int i = 0; i < Config::kThreadRows; ++i) {
    if (Product::row(i) >= rows_left) continue;
    const i64 row = corner + Product::row(i) * loops.m.c;
    const auto offset = [&](int j) {
      return row + Product::column(j) * (kVector > 1 ? 1 : loops.n.c);
    };
    // The result may be the addend, so no load can be moved past a store.
    Stored values[Config::kThreadColumns / kVector] = {};
#pragma unroll
    for (int j = 0; j < Config::kThreadColumns; j += kVector) {
      if (scaling.reads_addend() && Product::column(j) < columns_left) {
        values[j / kVector] = *reinterpret_cast<const Stored*>(scaling.addend() + offset(j));
      }
    }
#pragma unroll
    for (int j = 0; j < Config::kThreadColumns; j += kVector) {
      Stored& value = values[j / kVector];
#pragma unroll
      for (int lane = 0; lane < kVector; ++lane) {
        value.at[lane] = narrow<Out>(scaling(product.sum(i, j + lane), value.at[lane]));
      }
      if (Product::column(j) < columns_left) *reinterpret_cast<Stored*>(c + offset(j)) = value;
    }
  }
}

extern "C" __global__ void __launch_bounds__(Config::kThreads, Config::kResidentBlocks)
    KERNEL_NAME(const In* __restrict__ a, const In* __restrict__ b, Out* c,
                const __grid_constant__ ScalingOperands<Out> scaling,
                const __grid_constant__ Indices indices, const __grid_constant__ Loops loops) {
  const TilePlace place = loops.grid.place();
  const int row = place.row * Config::kTileM, column = place.column * Config::kTileN;
  const int rows_left = loops.m.size - row, columns_left = loops.n.size - column;
  const Pairs<Config> pairs(loops.batch, indices, place.matrix);

  Product product;
  const u32 outer_steps = Config::kOuterSummedAxes ? loops.outer_steps : 1;
  for (int pair = 0; pair < pairs.count(); ++pair) {
    for (u32 step = 0; step < outer_steps; ++step) {
      const Offsets at = locate<Config::kOuterSummedAxes>(loops.outer_summed, step);
      product.add(
          {a + pairs.a(pair) + at.a + row * loops.m.a, loops.m.a, loops.k.a, rows_left},
          {b + pairs.b(pair) + at.b + column * loops.n.b, loops.n.b, loops.k.b, columns_left},
          loops.k.size);
    }
  }
  store(product, c, pairs.c() + row * loops.m.c + column * loops.n.c, loops, rows_left,
        columns_left, Scaling<Config>(scaling));
}

}  // namespace jax_gemm
