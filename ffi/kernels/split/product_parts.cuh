// The scheduler and the epilogue with which either main loop multiplies the parts of split
// operands. The fast route judges every strip and stores those that it can vouch for. The slow
// route computes the tiles with strips left to it.
//
// Config: kSlow, kLoops, and what the main loop, DenseScheduler and StripWriter ask for. The
// scheduler's one batch axis counts the matrices of the result.
#pragma once

#include "common/shared_memory.cuh"
#include "loops/dense_scheduler.cuh"
#include "loops/reducing.cuh"
#include "loops/strip_writer.cuh"
#include "split/guard.cuh"

namespace jax_gemm {

struct SplitBuffers {
  const Line *a_lines, *b_lines;
  Verdicts* verdicts;
  Config::Out* c;
};

struct SplitLayout {
  i64 a_lines, b_lines, depth;  // in one matrix
  StripCounts strips;
  Axis m, n;
  Axis batch[Config::kLoops];  // a and b count the matrices of the parts

  Offsets matrices(const Tile& tile) const {
    return locate<Config::kLoops>(batch, static_cast<u32>(tile.batch.at[0]));
  }
};

using Strips = StripMap<Config::kGram>;

struct SplitScheduler {
  static constexpr bool kByWarp = false;
  DenseScheduler<Config> every_tile;
  Strips strips;

  bool next(Tile& tile) {
    while (every_tile.next(tile)) {
      if (!Config::kSlow || is_left_to_cluster(tile)) return true;
    }
    return false;
  }

  // The blocks of a cluster load for each other, so they skip together.
  bool is_left_to_cluster(const Tile& tile) const {
    constexpr int kRows = Config::kTileM * Config::kClusterM;
    constexpr int kColumns = Config::kTileN * Config::kClusterN;
    return strips.any_takes<kRows, kColumns>(Route::kSlow, tile.batch.at[0],
                                             tile.row / kRows * kRows,
                                             tile.column / kColumns * kColumns);
  }
};

// Each warp keeps the lines of its rows, and then of its columns, in its scratch.
struct LineKeeper {
  static constexpr int kWidth = Geometry<Config>::kWidth;
  static_assert(kWidth % kStripColumns == 0);
  static constexpr bool kPreparesScratch = true;
  static constexpr int kWarpBytes = (kStripRows + kWidth) * sizeof(Line);

  const SplitBuffers& buffers;
  const SplitLayout& layout;

  void prepare(const Tile& tile, int row, u8* scratch) const {
    const Offsets matrices = layout.matrices(tile);
    Line* held = reinterpret_cast<Line*>(scratch);
    __syncwarp();
    fetch<kStripRows>(held, buffers.a_lines, matrices.a, layout.a_lines, row);
    fetch<kWidth>(held + kStripRows, buffers.b_lines, matrices.b, layout.b_lines, tile.column);
  }

  void finish() const {}

 protected:
  static const Line* fetched(u8* scratch) {
    wait_for_async_copies();
    __syncwarp();
    return reinterpret_cast<const Line*>(scratch);
  }

  // In two steps, which stay in range wherever the result does.
  static void unscale(const Line* rows, const Line* columns, float* sums) {
    const int lane = lane_index();
#pragma unroll
    for (int at = 0; at < kStripColumns / 2; ++at) {
      const float of_row = rows[row_of(lane, at)].root,
                  of_column = columns[column_of(lane, at)].root;
      const float root = of_row * of_column;
      sums[at] = Config::kReduces ? sums[at] * of_row * of_column : sums[at] * root * root;
    }
  }

 private:
  template <int kCount>
  static void fetch(Line* held, const Line* lines, i64 matrix, int count, int first) {
#pragma unroll
    for (int round = 0; round < kCount; round += 32) {
      const int at = round + lane_index();
      if (at >= kCount) continue;
      const Line* line = lines + matrix * count + min(first + at, count - 1);
      // Through L1 if the sums may be so short that these copies would rival the operands'.
      Config::kReduces ? copy_async(held + at, line) : copy_chunk_async(held + at, line);
    }
  }
};

struct SplitEpilogue : LineKeeper {
  Strips strips;
  StripWriter<Config> writer;

  void store(const Tile& tile, int row, Geometry<Config>::SlabSums& sums, u8* scratch) const {
    store_strips<0>(tile, row, sums, fetched(scratch));
  }

 private:
  // A loop this long is not always unrolled, and the sums would then go to local memory.
  template <int kFirst>
  __forceinline__ void store_strips(const Tile& tile, int row, float* sums,
                                    const Line* rows) const {
    const Line* columns = rows + kStripRows + kFirst;
    float* strip = sums + kFirst / 2;
    const u32 matrix = tile.batch.at[0];
    if (is_ours(matrix, row, tile.column + kFirst, rows, columns, strip)) {
      const u32 wanted = Config::kBatchInvariant && Config::kSlow
                             ? strips.choices(matrix, row, tile.column + kFirst, lane_index()).slow
                             : ~0u;
      unscale(rows, columns, strip);
      writer.write(layout.matrices(tile).c, row, tile.column + kFirst, strip, wanted);
    }
    if constexpr (kFirst + kStripColumns < kWidth)
      store_strips<kFirst + kStripColumns>(tile, row, sums, rows);
  }

  bool is_ours(u32 matrix, int row, int column, const Line* rows, const Line* columns,
               const float* sums) const {
    if constexpr (Config::kSlow) return strips.takes(Route::kSlow, matrix, row, column);
    if (!strips.has(row, column)) return false;
    u8 routes = static_cast<u8>(
        judge(rows, columns, layout.a_lines - row, layout.b_lines - column, layout.depth, sums));
    if (Config::kBatchInvariant && routes) {
      const Choices choices = judge_each(rows, columns, layout.depth, sums);
      strips.choices(matrix, row, column, lane_index()) = choices;
      routes = __any_sync(~0u, choices.slow) * static_cast<u8>(Route::kSlow) |
               __any_sync(~0u, choices.ieee) * static_cast<u8>(Route::kIeee);
    }
    if (lane_index() == 0) {
      strips.at(matrix, row, column) = static_cast<Route>(routes);
      for (int route = 1; route <= 2; ++route) {
        if (routes & route) strips.verdicts.wanted[route] = 1;
      }
    }
    return Config::kBatchInvariant || !routes;  // the later routes then overwrite their elements
  }
};

// A verdict for each strip would take room in proportion to the product. So one is kept for each
// row of strips, and the SIMT kernel computes again the rows in which any failed.
template <class Config>
struct SplitReducing : LineKeeper {
  static constexpr int kWarpBytes = LineKeeper::kWarpBytes + ReducingEpilogue<Config>::kWarpBytes;
  ReducingEpilogue<Config> reducing;

  void prepare(const Tile& tile, int row, u8* scratch) const {
    LineKeeper::prepare(tile, row, scratch);
    reducing.prepare(tile, row, scratch + LineKeeper::kWarpBytes);
  }

  __forceinline__ void store(const Tile& tile, int row, Geometry<Config>::SlabSums& sums,
                             u8* scratch) {
    const Line *rows = fetched(scratch), *columns = rows + kStripRows;
    if (!are_surely_fast<kWidth>(rows, columns, layout.depth)) judge_strips(tile, row, rows, sums);
    for_each_number<kWidth / kStripColumns>([&]<int kStrip>(Number<kStrip>) JAX_GEMM_INLINED {
      unscale(rows, columns + kStrip * kStripColumns, sums + kStrip * kStripColumns / 2);
    });
    reducing.store(tile, row, sums, scratch + LineKeeper::kWarpBytes);
  }

 private:
  __forceinline__ void judge_strips(const Tile& tile, int row, const Line* rows,
                                    const float* sums) const {
    bool fails = false;
    for_each_number<kWidth / kStripColumns>([&]<int kStrip>(Number<kStrip>) JAX_GEMM_INLINED {
      constexpr int kFirst = kStrip * kStripColumns;
      fails |= judge(rows, rows + kStripRows + kFirst, layout.a_lines - row,
                     layout.b_lines - tile.column - kFirst, layout.depth,
                     sums + kFirst / 2) != Route::kFast;
    });
    if (fails && row < layout.a_lines && lane_index() == 0) {
      buffers.verdicts->wanted[static_cast<int>(Route::kIeee)] = 1;
      Strips{*buffers.verdicts, layout.strips}.at(tile.batch.at[0], row, 0) = Route::kIeee;
    }
  }
};

template <class Config, class Loader>
void multiply_split(const Loader& loader, const SplitBuffers& buffers, const SplitLayout& layout,
                    const EpilogueBuffers& extras, const DenseGrid& grid) {
  if constexpr (Config::kReduces) {
    const i64 rows = layout.m.size, columns = layout.n.size;
    const StridedResult product{rows, columns, columns, {rows * columns}};
    run_main_loop<Config>(WalkScheduler<Config>(grid, columns), loader,
                          SplitReducing<Config>{{buffers, layout}, {extras, product, grid}});
  } else {
    if (Config::kSlow && !is_wanted(*buffers.verdicts, Route::kSlow)) return;
    const Strips strips{*buffers.verdicts, layout.strips};
    const StripWriter<Config> writer(buffers.c, extras, layout.m, layout.n);
    run_main_loop<Config>(SplitScheduler{DenseScheduler<Config>(grid), strips}, loader,
                          SplitEpilogue{{buffers, layout}, strips, writer});
  }
}

}  // namespace jax_gemm
