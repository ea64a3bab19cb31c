// Finds the power of two that scales each line of the operands, and what the guard needs to know.
//
// Config: kLoops, kGram, kSharesScale (between the parts of a line), and for A and B Stored,
// kParts and kKMajor. Table: kMostSquares, of a scaled line.
#pragma once

#include "common/epilogue.cuh"
#include "common/warp.cuh"
#include "residue/lines.cuh"

namespace jax_gemm {

constexpr int kBlockLines = 16, kLineThreads = 32;

// A logarithm is the leading bits of a magnitude: sixteenths, rounded down, over the bias.
constexpr int kLogSteps = 16, kBias = 1023;
constexpr int kMostExponent = 440;  // so that no square, scale or result leaves the range

struct Findings {
  double squares;
  u32 logs, top;
  int nonzeros;
  int last_bit;  // the exponent of the least bit that is set in any entry

  static Findings none() { return {0, 0, 0, 0, kBias}; }

  void include(double value) {
    const u64 bits = __double_as_longlong(value) & ~(u64{1} << 63);
    if (bits == 0) return;
    const u32 log = bits >> 48, exponent = log / kLogSteps;
    squares = fma(value, value, squares);
    logs += log;
    top = max(top, exponent ? log : ~0u);  // a subnormal's bits overstate its logarithm
    ++nonzeros;
    last_bit = min(last_bit, int(exponent) + __ffsll(bits | u64{1} << 52) - (kBias + 53));
  }

  // Over a warp, in a fixed order.
  void pool() {
#pragma unroll
    for (int mask = 1; mask < 32; mask *= 2) squares += __shfl_xor_sync(~0u, squares, mask);
    logs = __reduce_add_sync(~0u, logs);
    top = __reduce_max_sync(~0u, top);
    nonzeros = __reduce_add_sync(~0u, nonzeros);
    last_bit = __reduce_min_sync(~0u, last_bit);
  }

  bool is_wild() const { return nonzeros && abs(int(top / kLogSteps) - kBias) > kMostExponent; }

  Part scaled(int shift, int depth) const {
    const float root = __fsqrt_ru(nonzeros);
    return {
        .top = float(top) / kLogSteps - kBias + shift,
        .deficit = float(nonzeros * top - logs) / kLogSteps,
        .nonzeros = float(nonzeros),
        .zeros = float(depth - nonzeros),
        .root = root,
        .norm = __fsqrt_ru(squares * power_of_two(2 * shift)) + root / 2,
        .loss = is_wild() ? __int_as_float(0x7fc00000) : 0.5f * (last_bit + shift < 0),
        .unit = last_bit >= 0 ? shift : __int_as_float(0xff800000),
    };
  }
};

inline int shift_for(double squares) {
  return squares ? (__double2hiint(kMostSquares / squares) / (1 << 20) - kBias) >> 1 : 0;
}

struct SurveyBuffers {
  const void* source;
  Part* parts;
  int* shifts;
};

using Pool = Findings[kBlockLines][kLineThreads + 1];

template <class Side>
void survey(const SurveyBuffers& buffers, const Source& source, u32 block, Pool* pools) {
  using Entry = Vector<double, Side::kParts>;
  constexpr int kInFlight = 8 / Side::kParts;
  const u32 blocks = ceil_div<u32>(source.lines, kBlockLines), matrix = block / blocks;
  const int first_line = block % blocks * kBlockLines, depth = source.depth_of(matrix);
  const int own = Side::kKMajor ? threadIdx.x / kLineThreads : threadIdx.x % kBlockLines;
  const int first = Side::kKMajor ? threadIdx.x % kLineThreads : threadIdx.x / kBlockLines;
  const Entry* entry = static_cast<const Entry*>(buffers.source) + source.start(matrix) +
                       (first_line + own) * source.line_stride + first * source.depth_stride;
  Findings found[Side::kParts];
#pragma unroll
  for (Findings& each : found) each = Findings::none();
#pragma unroll 1
  for (int left = first_line + own < source.lines ? depth - first : 0; left > 0;
       left -= kInFlight * kLineThreads) {
    Entry held[kInFlight];
#pragma unroll
    for (int at = 0; at < kInFlight; ++at, entry += kLineThreads * source.depth_stride) {
      held[at] = at * kLineThreads < left ? load_constant(entry) : Entry{};
    }
#pragma unroll
    for (int at = 0; at < kInFlight * Side::kParts; ++at) {
      found[at % Side::kParts].include(held[at / Side::kParts].at[at % Side::kParts]);
    }
  }
#pragma unroll
  for (int part = 0; part < Side::kParts; ++part) pools[part][own][first] = found[part];
  __syncthreads();

  // Now a warp for each line.
  const int line = first_line + threadIdx.x / 32;
  double squares = 0;
  bool is_wild = false;
#pragma unroll
  for (int part = 0; part < Side::kParts; ++part) {
    found[part] = pools[part][threadIdx.x / 32][lane_index()];
    found[part].pool();
    squares += found[part].squares;
    is_wild |= found[part].is_wild();
  }
  if (lane_index() > 0 || line >= source.lines) return;
#pragma unroll
  for (int part = 0; part < Side::kParts; ++part) {
    const int shift = is_wild ? 0 : shift_for(Config::kSharesScale ? squares : found[part].squares);
    const i64 place = (matrix * source.lines + line) * Side::kParts + part;
    buffers.shifts[place] = shift;
    buffers.parts[place] = found[part].scaled(shift, depth);
  }
}

extern "C" __global__ void __launch_bounds__(kBlockLines* kLineThreads, 2)
    jax_gemm_residue_survey(const __grid_constant__ SurveyBuffers a,
                            const __grid_constant__ Source a_source,
                            const __grid_constant__ SurveyBuffers b,
                            const __grid_constant__ Source b_source, i64 a_blocks,
                            Verdicts* verdicts) {
  __shared__ Pool pools[2];
  if (blockIdx.x == 0 && threadIdx.x == 0) verdicts->refused = verdicts->accepted = 0;
  if (Config::kGram || blockIdx.x < a_blocks) {
    survey<Config::A>(a, a_source, blockIdx.x, pools);
  } else {
    survey<Config::B>(b, b_source, blockIdx.x - a_blocks, pools);
  }
}

}  // namespace jax_gemm
