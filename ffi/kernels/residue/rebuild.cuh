// Turns the planes of sums into the result, but for the tiles that the guard refused. A warp takes
// 128 elements of a row.
//
// Config: In, Out, kLoops, kGram, kIsGuarded, kBlockRows, kTileRows and kTileColumns (of a
// verdict), kParts for A and B, and what the decoder and Epilogue ask for.
#pragma once

#include "common/mirror.cuh"
#include "common/warp.cuh"
#include "residue/decoders.cuh"
#include "residue/lines.cuh"
#include "residue/staged_rows.cuh"

namespace jax_gemm {

using Sum = SumOf<Config::In>;
using Staged = StagedRows<Sum, Config::kBlockRows>;

struct RebuildBuffers {
  const u8* sums;
  const int *a_shifts, *b_shifts;
  const Verdicts* verdicts;
};

struct RebuildLayout {
  Target target;
  i64 pitch, plane_stride;  // in bytes
  VerdictLayout judged;
};

template <class Element>
void decode(const u8* row, i64 plane_stride, int column, Element (&elements)[4]) {
  if constexpr (Config::kIsGuarded) {
    Vector<double, sizeof(Element) / sizeof(double)> parts[4];
    from_residues(row + column, plane_stride, parts);
#pragma unroll
    for (int at = 0; at < 4; ++at) elements[at] = __builtin_bit_cast(Element, parts[at]);
  } else {
    from_bytes(row + column * sizeof(u32), plane_stride, elements);
  }
}

// By the shifts of a row's parts and of a column's.
template <class Element>
Element unscaled(Element element, const int* of_row, const int* of_column) {
  const auto unit = [&](int part) {
    return power_of_two(-__ldg(of_row + part % Config::A::kParts) -
                        __ldg(of_column + part % Config::B::kParts));
  };
  if constexpr (!Config::kIsGuarded) {
    return element;
  } else if constexpr (kIsComplex<Element>) {
    return {element.re * unit(0), element.im * unit(!Config::kSharesScale)};
  } else {
    return element * unit(0);
  }
}

extern "C" __global__ void __launch_bounds__(32 * Config::kBlockRows, kIsComplex<Sum> ? 3 : 4)
    jax_gemm_residue_rebuild(const __grid_constant__ RebuildBuffers buffers,
                             const __grid_constant__ RebuildLayout layout,
                             const __grid_constant__ EpilogueBuffers extras) {
  if (Config::kIsGuarded && layout.judged.refuses_all(*buffers.verdicts)) return;
  const Target& target = layout.target;
  const int rows = target.m.size, columns = target.n.size;
  const u32 across = ceil_div(columns, kStagedColumns), down = ceil_div(rows, Config::kBlockRows);
  const u32 matrix = blockIdx.x / across / down;
  const int first_row = blockIdx.x / across % down * Config::kBlockRows;
  const int first_column = blockIdx.x % across * kStagedColumns;
  if (Config::kGram && first_column >= first_row + Config::kBlockRows) return;
  const Offsets matrices = target.matrices(matrix);

  const auto is_inside = [&](int row, int column) {
    return row < rows && column < columns && (!Config::kGram || column <= row);
  };
  const auto is_ours = [&](int row, int column) {
    if (!is_inside(row, column)) return false;
    if (!Config::kIsGuarded || buffers.verdicts->refused == 0) return true;
    const i64 band = matrix * layout.judged.rows + row / Config::kTileRows;
    const i64 tile = band * layout.judged.columns + column / Config::kTileColumns;
    return !layout.judged.flags(*buffers.verdicts)[tile];
  };
  const auto offset = [&](int row, int column) {
    return matrices.c + row * target.m.c + column * target.n.c;
  };

  // A thread decodes four neighbours, but stores every 32nd element.
  __shared__ Staged staged;
  const int warp = threadIdx.x / 32, lane = lane_index(), row = first_row + warp;
  if (is_inside(row, first_column + 4 * lane)) {
    Sum elements[4];
    decode(buffers.sums + matrix * (Config::kPlanes * layout.plane_stride) + row * layout.pitch,
           layout.plane_stride, first_column + 4 * lane, elements);
#pragma unroll
    for (int at = 0; at < 4; ++at) staged.at(warp, 4 * lane + at) = elements[at];
  }
  __syncwarp();

  const Epilogue epilogue(extras);
  Config::Out* c = extras.result<0>();
  Config::Out results[4];
  bool are_ours[4];
#pragma unroll
  for (int at = 0; at < 4; ++at) {
    const int column = first_column + 32 * at + lane;
    if (!(are_ours[at] = is_ours(row, column))) continue;
    Sum& element = staged.at(warp, 32 * at + lane);
    const Sum sum =
        unscaled(element, buffers.a_shifts + (matrices.a * rows + row) * Config::A::kParts,
                 buffers.b_shifts + (matrices.b * columns + column) * Config::B::kParts);
    if constexpr (Config::kGram) element = sum;
    results[at] = epilogue.finish(sum, offset(row, column));
  }
  // The result may be the addend, so the loads would otherwise each wait for a store.
#pragma unroll
  for (int at = 0; at < 4; ++at) {
    const int column = first_column + 32 * at + lane;
    if (are_ours[at] && !(Config::kGram && column == row)) c[offset(row, column)] = results[at];
  }

  if constexpr (Config::kGram) {
    __syncthreads();
    const int own = threadIdx.x % Config::kBlockRows;
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      const int along = 32 * at + threadIdx.x / Config::kBlockRows, column = first_column + along;
      if (!is_ours(first_row + own, column)) continue;
      const Sum image = image_of(staged.at(own, along), first_row + own == column);
      c[offset(column, first_row + own)] = narrow<Config::Out>(image);
    }
  }
}

}  // namespace jax_gemm
