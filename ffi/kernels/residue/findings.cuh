// Finds the power of two that scales each line of an operand, and what the guard needs to know.
//
// Config: kLoops, kThreads, kSharesScale (between the parts of a line), and for A and B kParts,
// kKMajor and kBlockLines. Table: kMostSquares, of a scaled line.
#pragma once

#include "common/epilogue.cuh"
#include "common/warp.cuh"
#include "residue/lines.cuh"

namespace jax_gemm {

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

  void include(const Findings& other) {
    squares += other.squares;
    logs += other.logs;
    top = max(top, other.top);
    nonzeros += other.nonzeros;
    last_bit = min(last_bit, other.last_bit);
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

// What each thread found in each part, with a gap after each line's.
using Pools = Findings[2][Config::kThreads + Config::kThreads / 32];

// A block's lines of one matrix.
template <class Side>
struct Survey {
  using Entry = Vector<double, Side::kParts>;
  static constexpr int kLines = Side::kBlockLines, kLineThreads = Config::kThreads / kLines;
  static_assert(kLineThreads % 32 == 0);

  const SideBuffers& buffers;
  const Source& source;
  Pools& pools;
  u32 block;
  u32 matrix = block / ceil_div<u32>(source.lines, kLines);
  int first_line = block % ceil_div<u32>(source.lines, kLines) * kLines;

  // Calls keep(line, k, entry) for at least the first `length` of each line. Zeros pad them.
  template <class Keep>
  void read(int length, const Keep& keep) const {
    constexpr int kInFlight = 8 / Side::kParts;
    const int own = Side::kKMajor ? threadIdx.x / kLineThreads : threadIdx.x % kLines;
    const int first = Side::kKMajor ? threadIdx.x % kLineThreads : threadIdx.x / kLines;
    const int depth = source.depth_of(matrix);
    const Entry* entry = static_cast<const Entry*>(buffers.source) + source.start(matrix) +
                         (first_line + own) * source.line_stride + first * source.depth_stride;
    Findings found[Side::kParts];
#pragma unroll
    for (Findings& each : found) each = Findings::none();
#pragma unroll 1
    for (int k = first_line + own < source.lines ? first : length; k < length;
         k += kInFlight * kLineThreads) {
      Entry held[kInFlight];
#pragma unroll
      for (int at = 0; at < kInFlight; ++at, entry += kLineThreads * source.depth_stride) {
        held[at] = at * kLineThreads < depth - k ? load_constant(entry) : Entry{};
      }
#pragma unroll
      for (int at = 0; at < kInFlight; ++at) {
        keep(own, k + at * kLineThreads, held[at]);
#pragma unroll
        for (int part = 0; part < Side::kParts; ++part) found[part].include(held[at].at[part]);
      }
    }
#pragma unroll
    for (int part = 0; part < Side::kParts; ++part) pooled(part, own, first) = found[part];
    __syncthreads();
  }

  // After `read`, with a warp for each line.
  void record() const {
    const int own = threadIdx.x / 32;
    if (own >= kLines || first_line + own >= source.lines) return;
    Findings found[Side::kParts];
    double squares = 0;
    bool is_wild = false;
#pragma unroll
    for (int part = 0; part < Side::kParts; ++part) {
      found[part] = pooled(part, own, lane_index());
#pragma unroll
      for (int first = 32; first < kLineThreads; first += 32) {
        found[part].include(pooled(part, own, first + lane_index()));
      }
      found[part].pool();
      squares += found[part].squares;
      is_wild |= found[part].is_wild();
    }
    if (lane_index() > 0) return;
#pragma unroll
    for (int part = 0; part < Side::kParts; ++part) {
      const int shift =
          is_wild ? 0 : shift_for(Config::kSharesScale ? squares : found[part].squares);
      buffers.shifts[place_of(own) + part] = shift;
      buffers.parts[place_of(own) + part] = found[part].scaled(shift, source.depth_of(matrix));
    }
  }

  // Of a line's first part, in the buffers.
  i64 place_of(int line) const {
    return (matrix * source.lines + first_line + line) * Side::kParts;
  }

  Findings& pooled(int part, int line, int thread) const {
    return pools[part][line * (kLineThreads + 1) + thread];
  }
};

}  // namespace jax_gemm
