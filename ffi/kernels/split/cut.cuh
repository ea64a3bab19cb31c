// Scales each line of the operands by a power of two, cuts it into 16-bit parts, and notes what the
// guard needs to know of it. The parts keep the operand's orientation.
//
// Config: Part, kParts, kSlow, kGram, kReduces, kChunked, kThreads, kResidentBlocks, kBatchAxes,
// and for A and B what LineTeam asks for and kVectors (each cell is contiguous, aligned, and wholly
// inside or outside the matrix).
#pragma once

#include "common/batch.cuh"
#include "common/opaque.cuh"
#include "split/line_survey.cuh"
#include "split/line_team.cuh"

namespace jax_gemm {

struct CutBuffers {
  const float* source;
  u16* parts;
  Line* lines;
};

// Strides are in floats, from one element to the next, or in entries of the parts.
struct CutLayout {
  i64 blocks;  // a multiple of the cluster size
  i64 matrices, lines, depth;
  i64 line_stride, depth_stride;
  i64 pitch, part_stride, matrix_stride;
  i64 teams, rounds;             // blocks' worth of lines in a matrix, and of depth in a line
  i64 first_short, short_depth;  // with kChunked, the matrices from this one on end early
  Axis batch[Config::kBatchAxes];
};

template <class Shape>
class Cutter : LineTeam<Shape> {
  using Team = LineTeam<Shape>;
  using Team::kCellFloats;
  using Team::kCellLines;
  using Team::kCellStep;
  using Part = Config::Part;
  static constexpr int kChunkEntries = kChunkBytes / sizeof(Part);

 public:
  Cutter(const CutBuffers& buffers, const CutLayout& layout, u32 block)
      : buffers_(buffers), layout_(layout) {
    const u32 team = block / Shape::kShare, teams = layout.teams;
    matrix_ = team / teams;
    line_ = team % teams * Team::kBlockLines + Team::first_line();
    if (matrix_ >= layout.matrices) line_ = padded(layout.lines);  // it only fills a cluster
  }

  void run() {
    const int rounds = layout_.rounds;
    __builtin_assume(rounds > 0);
    Range ranges[kCellLines];
#pragma unroll
    for (Range& range : ranges) range = {0, ~0u};
#pragma unroll 1
    for (int round = 0; round < rounds; ++round) {
      load(round);
      for_each_entry([&](int line, float& value) { ranges[line].include(value); });
    }
    Team::pool(ranges);
    Outline outlines[kCellLines];
#pragma unroll
    for (int line = 0; line < kCellLines; ++line) outlines[line] = Outline(ranges[line]);

    // Backwards: the last round is still in registers, and those before it may be in the cache.
    Tally tallies[kCellLines] = {};
#pragma unroll 1
    for (int round = rounds - 1;; load(--round)) {
      for_each_entry([&](int line, float& value) {
        const float root = outlines[line].root(), scaled = value * root * root;
        tallies[line].include(value, scaled);
        value = scaled;
      });
      // Before the last stores, which a cluster's barrier would wait for.
      if (round == 0) describe_lines(outlines, tallies);
      store(round);
      if (round == 0) return;
    }
  }

 private:
  static int padded(int entries) { return (entries + kChunkEntries - 1) & -kChunkEntries; }

  i64 offset(int line, int depth) const {
    constexpr int kLines = Shape::kComplex ? 2 : 1;
    return line / kLines * layout_.line_stride + line % kLines + depth * layout_.depth_stride;
  }

  i64 parts_offset(int line, int depth) const {
    return Shape::kKMajor ? line * layout_.pitch + depth : depth * layout_.pitch + line;
  }

  int lines_left() const { return static_cast<int>(layout_.lines) - opaque(line_); }
  int depth_left(int first) const {
    const bool is_short = Config::kChunked && matrix_ >= layout_.first_short;
    return lines_left() > 0 ? (is_short ? layout_.short_depth : layout_.depth) - first : 0;
  }

  template <class Visit>
  void for_each_entry(Visit visit) {
#pragma unroll
    for (int at = 0; at < Shape::kCells * kCellFloats; ++at) {
      visit(at % kCellLines, cells_[at / kCellFloats][at % kCellFloats]);
    }
  }

  void describe_lines(const Outline (&outlines)[kCellLines], Tally (&tallies)[kCellLines]) const {
    if constexpr (!Config::kSlow) Team::pool(tallies);
    if (Team::depth_thread() > 0 || Team::rank() > 0) return;
    Line* lines = buffers_.lines + matrix_ * layout_.lines + opaque(line_);
#pragma unroll
    for (int line = 0; line < kCellLines; ++line) {
      if (line < lines_left()) lines[line] = outlines[line].described(tallies[line], layout_.depth);
    }
  }

  // Past any edge an entry is zero.
  void load(int round) {
    constexpr int kWidth = Shape::kVectors ? 4 : 1;
    const int lines = Shape::kVectors ? kCellLines : lines_left();
    const int first = opaque(Team::first_depth(round)), left = depth_left(first);
    const float* cell = buffers_.source +
                        locate<Config::kBatchAxes>(layout_.batch, opaque(matrix_)).a +
                        offset(opaque(line_), first);
#pragma unroll
    for (int index = 0; index < Shape::kCells;
         ++index, cell = opaque(cell + offset(0, kCellStep))) {
#pragma unroll
      for (int at = 0; at < kCellFloats; at += kWidth) {
        const int line = at % kCellLines, depth = at / kCellLines;
        Vector<float, kWidth> loaded{};
        if (index * kCellStep + depth < left && line < lines) {
          const float* address = cell + (Shape::kVectors ? at : offset(line, depth));
          loaded = *reinterpret_cast<const Vector<float, kWidth>*>(address);
        }
#pragma unroll
        for (int lane = 0; lane < kWidth; ++lane) cells_[index][at + lane] = loaded.at[lane];
      }
    }
  }

  // Four entries at a time. Zeros fill the last chunk of a row, which the mma loop reads whole.
  void store(int round) {
    constexpr int kRuns = kCellFloats / 4;
    const int lines = Shape::kKMajor ? layout_.lines : padded(layout_.lines);
    const int depth = Shape::kKMajor ? padded(layout_.depth) : layout_.depth;
    const int first = opaque(Team::first_depth(round));
    const int left = opaque(line_) < lines ? depth - first : 0;
    u16* cell = buffers_.parts + opaque(matrix_) * layout_.matrix_stride +
                parts_offset(opaque(line_), first);
#pragma unroll
    for (int index = 0; index < Shape::kCells;
         ++index, cell = opaque(cell + parts_offset(0, kCellStep))) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        float* entries = cells_[index] + run;
#pragma unroll
        for (int part = 0; part < Config::kParts; ++part) {
          const u64 low = take_part(entries[0], entries[kRuns]);
          const u64 high = take_part(entries[2 * kRuns], entries[3 * kRuns]);
          u16* target = cell + parts_offset(run, 0) + part * layout_.part_stride;
          if (index * kCellStep < left) *reinterpret_cast<u64*>(target) = low | high << 32;
        }
      }
    }
  }

  // Rounds two entries, and leaves the remainders, which are exact.
  static u32 take_part(float& first, float& second) {
    const u32 bits = narrow_packed<Part>(first, second);
    first -= widen(Part{static_cast<u16>(bits)});
    second -= widen(Part{static_cast<u16>(bits >> 16)});
    return bits;
  }

  const CutBuffers& buffers_;
  const CutLayout& layout_;
  u32 matrix_;
  int line_;
  float cells_[Shape::kCells][kCellFloats];
};

extern "C" __global__ void __launch_bounds__(Config::kThreads, Config::kResidentBlocks)
    jax_gemm_split_cut(const __grid_constant__ CutBuffers a,
                       const __grid_constant__ CutLayout a_layout,
                       const __grid_constant__ CutBuffers b,
                       const __grid_constant__ CutLayout b_layout, Verdicts* verdicts,
                       i64 cleared_strips) {
  if constexpr (Config::kSlow) {
    if (!is_wanted(*verdicts, Route::kSlow)) return;
  } else if (blockIdx.x == 0 && threadIdx.x < 4) {
    verdicts->wanted[threadIdx.x] = 0;
  }
  if constexpr (Config::kReduces) {  // its product notes only the strips that fail
    for (i64 at = blockIdx.x * i64{Config::kThreads} + threadIdx.x; at < cleared_strips;
         at += gridDim.x * i64{Config::kThreads}) {
      (&verdicts->strips[0])[at] = Route::kFast;
    }
  }
  const u32 a_blocks = a_layout.blocks, blocks = a_blocks + b_layout.blocks;
  for (u32 block = blockIdx.x; block < blocks; block += gridDim.x) {
    if (Config::kGram || block < a_blocks) {
      Cutter<Config::A>(a, a_layout, block).run();
    } else {
      Cutter<Config::B>(b, b_layout, block - a_blocks).run();
    }
    if constexpr (!Config::kSlow) break;  // only a pass that is mostly skipped has a small grid
  }
}

}  // namespace jax_gemm
