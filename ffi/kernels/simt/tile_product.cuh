// One tile of a SIMT product, from finding its operands to storing it.
//
// Config: Out, kGram, kOuterSummedAxes, kResultVector (neighbouring columns in one store), and what
// BlockProduct, Pairs and Epilogue ask for. Macro: ARITHMETIC.
#pragma once

#include "common/batch.cuh"
#include "common/epilogue.cuh"
#include "common/mirror.cuh"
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

template <class Wanted>
void store(const Product& product, Out* c, i64 matrix, int first_row, int first_column,
           const Loops& loops, const Epilogue& epilogue, Wanted wanted) {
  constexpr int kVector = Config::kResultVector;
  using Stored = Vector<Out, kVector>;
  static_assert(Product::kNeighbours % kVector == 0 && (!Config::kGram || kVector == 1));
  const int rows_left = loops.m.size - first_row, columns_left = loops.n.size - first_column;
  const i64 corner = matrix + first_row * loops.m.c + first_column * loops.n.c;
#pragma unroll
  for (int i = 0; i < Config::kThreadRows; ++i) {
    if (Product::row(i) >= rows_left) continue;
    const int row = first_row + Product::row(i);
    const i64 row_offset = corner + Product::row(i) * loops.m.c;
    const auto offset = [&](int j) {
      return row_offset + Product::column(j) * (kVector > 1 ? 1 : loops.n.c);
    };
    // The result may be the addend, so no load can be moved past a store.
    Stored values[Config::kThreadColumns / kVector] = {};
#pragma unroll
    for (int j = 0; j < Config::kThreadColumns; j += kVector) {
      if (Epilogue::kHasAddend && Product::column(j) < columns_left) {
        values[j / kVector] = *reinterpret_cast<const Stored*>(epilogue.addend() + offset(j));
      }
    }
#pragma unroll
    for (int j = 0; j < Config::kThreadColumns; j += kVector) {
      Stored& value = values[j / kVector];
      const int column = first_column + Product::column(j);
      if (Product::column(j) >= columns_left || !wanted(row, column)) continue;
#pragma unroll
      for (int lane = 0; lane < kVector; ++lane) {
        value.at[lane] =
            narrow<Out>(epilogue(product.sum(i, j + lane), value.at[lane], offset(j) + lane));
      }
      if constexpr (Config::kGram) {
        store_mirrored(c + offset(j), c + matrix + column * loops.m.c + row, row - column,
                       value.at[0]);
      } else {
        *reinterpret_cast<Stored*>(c + offset(j)) = value;
      }
    }
  }
}

// A complex sum has two roundings a term, in each of its parts. Taken a quarter at a time, it
// keeps the bound of a real one.
template <class Sums, class Add>
void add_in_stretches(Sums& product, int depth, Add add) {
  if constexpr (Config::kBanksSums) {
    const int stretch = max(depth / 64, 1) * 16;
#pragma unroll 1
    for (int first = 0; first < depth; first += stretch) {
      add(first, min(stretch, depth - first));
      product.bank();
    }
  } else {
    add(0, depth);
  }
}

// Stores only where `wanted(row, column)`, into a result that starts at the offset `origin`.
template <class Wanted>
void multiply_tile(const Config::A::Stored* a, const Config::B::Stored* b, Out* c,
                   const EpilogueBuffers& extras, const Indices& indices, const Loops& loops,
                   TilePlace place, Wanted wanted, i64 origin = 0) {
  const int row = place.row * Config::kTileM, column = place.column * Config::kTileN;
  if (Config::kGram && column >= row + Config::kTileM) return;
  const int rows_left = loops.m.size - row, columns_left = loops.n.size - column;
  const Pairs<Config> pairs(loops.batch, indices, place.matrix);

  Product product;
  const u32 outer_steps = Config::kOuterSummedAxes ? loops.outer_steps : 1;
  for (int pair = 0; pair < pairs.count(); ++pair) {
    for (u32 step = 0; step < outer_steps; ++step) {
      const Offsets at = locate<Config::kOuterSummedAxes>(loops.outer_summed, step);
      add_in_stretches(product, loops.k.size, [&](int first, int count) {
        product.add({a + pairs.a(pair) + at.a + row * loops.m.a + first * loops.k.a, loops.m.a,
                     loops.k.a, rows_left},
                    {b + pairs.b(pair) + at.b + column * loops.n.b + first * loops.k.b, loops.n.b,
                     loops.k.b, columns_left},
                    count);
      });
    }
  }
  store(product, c, origin + pairs.c(), row, column, loops, Epilogue(extras), wanted);
}

}  // namespace jax_gemm
