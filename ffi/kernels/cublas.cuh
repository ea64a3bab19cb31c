// The small passes around a cuBLAS call. They are one kernel, because its call carries one cubin.
//
// Config: In, Out, kThreads, kGram, kWide (cuBLAS writes int32 to scratch), and what Pairs and
// Scaling ask for.
#pragma once

#include "common/batch.cuh"
#include "common/mirror.cuh"
#include "common/scaling.cuh"

namespace jax_gemm {

using In = Config::In;
using Out = Config::Out;

enum class Pass : i64 { kFillTables, kSaveScaledAddend, kRestoreScaledAddend, kNarrow, kMirror };

// A pass covers `rows` rows of each matrix. Wide matrices are dense but for their pitch.
struct Layout {
  Pass pass;
  i64 items;                // the work to share among the threads
  i64 tables_at, spare_at;  // in bytes, into scratch
  i64 matrices, rows, wide_pitch;
  Offsets first_row;
  Axis m, n;
  Axis batch[Config::kBatchAxes];
};

struct Buffers {
  const In *a, *b;
  Out* c;
  u8* scratch;
};

inline void fill_tables(const Buffers& buffers, const Indices& indices, const Layout& layout,
                        u64 matrix) {
  const Pairs<Config> pairs(layout.batch, indices, matrix);
  const void** table = reinterpret_cast<const void**>(buffers.scratch + layout.tables_at) + matrix;
  const u32* wide = reinterpret_cast<const u32*>(buffers.scratch + layout.spare_at);
  table[0] = buffers.a + layout.first_row.a + pairs.a(0);
  table[layout.matrices] = buffers.b + layout.first_row.b + pairs.b(0);
  if constexpr (Config::kWide) {
    table[2 * layout.matrices] = wide + matrix * layout.rows * layout.wide_pitch;
  } else {
    table[2 * layout.matrices] = buffers.c + layout.first_row.c + pairs.c();
  }
}

// Four neighbouring int32 sums.
template <bool kWide, class Sum = u32>
void narrow_sums(const Buffers& buffers, const Layout& layout, const Scaling<Config>& scaling,
                 u64 item) {
  if constexpr (kWide) {
    const auto* stored = reinterpret_cast<const Vector<Sum, 4>*>(buffers.scratch + layout.spare_at);
    const u64 line = 4 * item / layout.wide_pitch;
    const i64 column = 4 * item - line * layout.wide_pitch;
    const i64 row = layout.first_row.c + line % layout.rows * layout.m.c +
                    locate<Config::kBatchAxes>(layout.batch, line / layout.rows).c;
    Vector<Sum, 4> sums{};
    if (column + 4 <= layout.n.size) {
      sums = stored[item];
    } else {  // nothing has written the rest of the line
#pragma unroll
      for (int lane = 0; lane < 3; ++lane) {
        if (column + lane < layout.n.size) sums.at[lane] = stored[item].at[lane];
      }
    }
#pragma unroll
    for (int lane = 0; lane < 4; ++lane) {
      const i64 offset = row + (column + lane) * layout.n.c;
      if (column + lane < layout.n.size) buffers.c[offset] = scaling.finish(sums.at[lane], offset);
    }
  }
}

// A warp's items are one patch of 32 rows and 8 columns of a Gram product. It takes 4 rows at a
// time, so that both its reads and its mirrored writes come in runs.
inline void mirror(const Buffers& buffers, const Layout& layout, u64 item) {
  const u32 side = layout.m.size, down = ceil_div(side, 32u), across = ceil_div(side, 8u);
  const u64 band = item / 32 / across;
  const u32 top = band % down * 32 + item % 32 / 8, column = item / 32 % across * 8 + item % 8;
  if (column / 32 > top / 32) return;
  Out* matrix = buffers.c + locate<Config::kBatchAxes>(layout.batch, band / down).c;
  Out values[8] = {};
  const auto for_each_row = [&](auto visit) {
#pragma unroll
    for (u32 at = 0, row = top; at < 8; ++at, row += 4) {
      if (column <= row && row < side) visit(row, values[at]);
    }
  };
  for_each_row([&](u32 row, Out& value) { value = matrix[row * layout.m.c + column]; });
  for_each_row([&](u32 row, Out value) {
    matrix[column * layout.m.c + row] = image_of(value, row == column);
  });
}

extern "C" __global__ void __launch_bounds__(Config::kThreads)
    jax_gemm_cublas_pass(const Buffers buffers, const ScalingOperands<Out> operands,
                         const Indices indices, const Layout layout) {
  const Scaling<Config> scaling(operands);
  // cuBLAS does not promise to ignore a NaN in a or b when an alpha on the device is zero. So
  // the right result is then kept aside, and otherwise these two passes do nothing.
  const bool guards =
      layout.pass == Pass::kSaveScaledAddend || layout.pass == Pass::kRestoreScaledAddend;
  if (guards && scaling.reads_product()) return;
  Out* saved = reinterpret_cast<Out*>(buffers.scratch + layout.spare_at);

  const u64 threads = u64{gridDim.x} * Config::kThreads;
  for (u64 item = u64{blockIdx.x} * Config::kThreads + threadIdx.x; item < layout.items;
       item += threads) {
    switch (layout.pass) {
      case Pass::kFillTables:
        fill_tables(buffers, indices, layout, item);
        break;
      case Pass::kSaveScaledAddend:
        saved[item] = scaling.finish({}, item);
        break;
      case Pass::kRestoreScaledAddend:
        buffers.c[item] = Config::kHasAddend ? saved[item] : Out{};
        break;
      case Pass::kNarrow:
        narrow_sums<Config::kWide>(buffers, layout, scaling, item);
        break;
      case Pass::kMirror:
        if constexpr (Config::kGram) mirror(buffers, layout, item);
    }
  }
}

}  // namespace jax_gemm
