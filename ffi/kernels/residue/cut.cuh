// Writes the operands into scratch as a main loop wants them: contiguous along k, in any case, and
// padded with zeros to whole chunks.
//
// Config: kLoops, kGram, kThreads, kIsGuarded, kIsPlain (for the refused tiles), what the encoder
// asks for, and for A and B Stored, kParts, kKMajor, kConjugated and kTileLines.
#pragma once

#include "common/epilogue.cuh"
#include "residue/encoders.cuh"
#include "residue/staged_rows.cuh"

namespace jax_gemm {

template <class Side>
using Staged = StagedRows<SumOf<typename Side::Stored>, Side::kTileLines>;

template <class Side>
void cut(const SideBuffers& buffers, const SideLayout& layout, u32 tile, Staged<Side>& staged) {
  using Stored = typename Side::Stored;
  using Encoder = Either<Config::kIsPlain, PlainEncoder<Side>,
                         Either<Config::kIsGuarded, ResidueEncoder<Side>, ByteEncoder<Side>>>;
  constexpr int kLines = Side::kTileLines, kAlong = Side::kKMajor ? kStagedColumns : kLines;
  constexpr int kStep = Config::kThreads / kAlong;
  constexpr int kCount = kLines * kStagedColumns / Config::kThreads;
  const Source& source = layout.source;
  const u32 stretches = ceil_div<u32>(layout.padded_depth, kStagedColumns);
  const u32 bands = ceil_div<u32>(source.lines, kLines), matrix = tile / stretches / bands;
  // Neighbouring blocks read neighbouring bytes.
  const int first_k = (Side::kKMajor ? tile : tile / bands) % stretches * kStagedColumns;
  const int first_line = (Side::kKMajor ? tile / stretches : tile) % bands * kLines;
  const int lines_left = source.lines - first_line, depth_left = source.depth_of(matrix) - first_k;

  const int along = threadIdx.x % kAlong, across = threadIdx.x / kAlong;
  const auto line_of = [&](int at) { return Side::kKMajor ? across + at * kStep : along; };
  const auto k_of = [&](int at) { return Side::kKMajor ? along : across + at * kStep; };
  const Stored* entry = static_cast<const Stored*>(buffers.source) + source.start(matrix) +
                        (first_line + line_of(0)) * source.line_stride +
                        (first_k + k_of(0)) * source.depth_stride;
  const i64 step = kStep * (Side::kKMajor ? source.line_stride : source.depth_stride);
  Stored held[kCount];
#pragma unroll
  for (int at = 0; at < kCount; ++at, entry += step) {
    held[at] = line_of(at) < lines_left && k_of(at) < depth_left ? load_constant(entry) : Stored{};
  }
  __syncthreads();  // the tile before has been read
#pragma unroll
  for (int at = 0; at < kCount; ++at) staged.at(line_of(at), k_of(at)) = widen(held[at]);
  __syncthreads();

  u8* corner = buffers.planes + matrix * layout.strides.matrix +
               first_k * (Config::kIsPlain ? sizeof(double) : 1);
#pragma unroll 1
  for (int own = threadIdx.x / 32; own < min(kLines, lines_left); own += Config::kThreads / 32) {
    const int line = first_line + own;
    Encoder::store([&](int k) { return staged.at(own, k); },
                   buffers.shifts + (matrix * source.lines + line) * Side::kParts,
                   int(layout.padded_depth) - first_k, corner + line * layout.strides.line,
                   layout.strides);
  }
}

extern "C" __global__ void __launch_bounds__(Config::kThreads, Config::kResidentBlocks)
    jax_gemm_residue_cut(const __grid_constant__ SideBuffers a,
                         const __grid_constant__ SideLayout a_layout,
                         const __grid_constant__ SideBuffers b,
                         const __grid_constant__ SideLayout b_layout, const Verdicts* verdicts,
                         const __grid_constant__ VerdictLayout judged) {
  if constexpr (Config::kIsGuarded) {
    if (Config::kIsPlain ? verdicts->refused == 0 : judged.refuses_all(*verdicts)) return;
  }
  __shared__ union {
    Staged<Config::A> a;
    Staged<Config::B> b;
  } staged;
  const u32 a_tiles = a_layout.tiles, tiles = a_tiles + (Config::kGram ? 0 : b_layout.tiles);
#pragma unroll 1
  for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    if (Config::kGram || tile < a_tiles) {
      cut<Config::A>(a, a_layout, tile, staged.a);
    } else {
      cut<Config::B>(b, b_layout, tile - a_tiles, staged.b);
    }
  }
}

}  // namespace jax_gemm
