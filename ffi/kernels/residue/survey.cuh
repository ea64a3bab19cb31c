// Surveys the lines of both operands. If a block's lines are short enough to wait in shared memory
// for their scales, it can cut them into planes too, so that the operands are read only once.
//
// Config: kGram, kHeldRows (of 128 float64, or 0 to leave the cut to cut.cuh), kSharedBytes, and
// what Survey and ResidueEncoder ask for.
#pragma once

#include "common/shared_memory.cuh"
#include "residue/encoders.cuh"
#include "residue/findings.cuh"
#include "residue/staged_rows.cuh"

namespace jax_gemm {

template <class Side>
void survey_and_cut(const Survey<Side>& survey, const SideLayout& layout) {
  using Entry = SumOf<typename Side::Stored>;
  using Held = StagedRows<Entry, Config::kHeldRows / Side::kParts>;
  static_assert(sizeof(Pools) + sizeof(Held) <= Config::kSharedBytes);
  constexpr int kLines = Side::kBlockLines;
  Held& held = *reinterpret_cast<Held*>(shared_memory + sizeof(Pools));
  const int depth = layout.padded_depth;
  survey.read(depth, [&](int line, u32 k, const auto& entry) {
    if (k >= depth) return;
    held.at(k / kStagedColumns * kLines + line, k % kStagedColumns) =
        __builtin_bit_cast(Entry, entry);
  });
  survey.record();
  __syncthreads();  // the shifts are stored

  const int own = threadIdx.x / 32 % kLines, line = survey.first_line + own;
  if (line >= layout.source.lines) return;
  int shifts[Side::kParts];
#pragma unroll
  for (int part = 0; part < Side::kParts; ++part) {
    shifts[part] = survey.buffers.shifts[survey.place_of(own) + part];
  }
  u8* target =
      survey.buffers.planes + survey.matrix * layout.strides.matrix + line * layout.strides.line;
#pragma unroll 1
  for (int row = threadIdx.x / 32; row / kLines * kStagedColumns < depth;
       row += Config::kThreads / 32) {
    const int first_k = row / kLines * kStagedColumns;
    ResidueEncoder<Side>::store([&](int k) { return held.at(row, k); }, shifts, depth - first_k,
                                target + first_k, layout.strides);
  }
}

template <class Side>
void survey(const SideBuffers& buffers, const SideLayout& layout, u32 block) {
  const Survey<Side> lines{buffers, layout.source, *reinterpret_cast<Pools*>(shared_memory), block};
  if constexpr (Config::kHeldRows > 0) {
    survey_and_cut(lines, layout);
  } else {
    lines.read(layout.source.depth_of(lines.matrix), [](int, int, const auto&) {});
    lines.record();
  }
}

extern "C" __global__ void __launch_bounds__(Config::kThreads, 2)
    jax_gemm_residue_survey(const __grid_constant__ SideBuffers a,
                            const __grid_constant__ SideLayout a_layout,
                            const __grid_constant__ SideBuffers b,
                            const __grid_constant__ SideLayout b_layout, Verdicts* verdicts) {
  static_assert(sizeof(Pools) <= Config::kSharedBytes);
  if (blockIdx.x == 0 && threadIdx.x == 0) verdicts->refused = verdicts->accepted = 0;
  if (Config::kGram || blockIdx.x < a_layout.tiles) {
    survey<Config::A>(a, a_layout, blockIdx.x);
  } else {
    survey<Config::B>(b, b_layout, blockIdx.x - a_layout.tiles);
  }
}

}  // namespace jax_gemm
