// How operands lie in a stage from which warps read their own fragments: any stage of the mma loop,
// and one of Hopper's if it widens b.
#pragma once

#include "loops/tile.cuh"

namespace jax_gemm {

// One operand's share of a stage: kOuter rows of a or columns of b, by Config::kDepthBytes of k. It
// keeps the operand's orientation, and the chunks of each line are permuted so that no two lanes of
// a read meet in a bank. For lines of up to 128 bytes, that is the copy engine's swizzle too.
template <class Config, int kOuter_, bool kKMajor_, int kBits = 8 * sizeof(typename Config::In)>
struct Panel {
  static constexpr int kOuter = kOuter_, kSize = sizeof(typename Config::In);
  static constexpr bool kKMajor = kKMajor_;
  static constexpr int kDepth = Config::kDepthBytes / kSize;
  static constexpr int kLines = kKMajor ? kOuter : kDepth;
  static constexpr int kPitch = (kKMajor ? kDepth : kOuter) * kBits / 8;
  static constexpr int kBytes = kLines * kPitch;
  // ldmatrix hands out 4 bytes a lane, and transposes only 16-bit elements.
  static constexpr bool kByMatrices = kBits < 8 * kSize || (kKMajor ? kSize <= 4 : kSize == 2);
  static_assert(kPitch % 32 == 0 && (kKMajor || kSize > 1));

  // As they are stored, which for a narrow b is in fewer bits than they are multiplied in.
  template <class Count>
  static Count bytes_of(Count elements) {
    return kBits < 8 ? (elements + 1) >> 1 : elements * (kBits / 8);
  }
  static int elements_in(int bytes) { return kBits < 8 ? 2 * bytes : bytes / ceil_div(kBits, 8); }

  // ldmatrix reads one chunk of each of eight lines at once, and plain loads two of each of four.
  static u32 permutation(u32 line) {
    constexpr u32 kSpan = kPitch < kLineBytes ? kPitch : kLineBytes;
    return line / (kLineBytes / kSpan) * (kByMatrices ? 16 : 32) % kSpan;
  }

  static u32 offset(u32 line, u32 byte) { return line * kPitch + (byte ^ permutation(line)); }

  // From a thread's `offset`, by lines and bytes that share no bit with its own. Written so that at
  // most one operation does not fold into an instruction's address.
  static u32 moved(u32 offset, int lines, int bytes) {
    return (offset ^ (bytes % kLineBytes ^ permutation(lines))) + lines * kPitch +
           bytes / kLineBytes * kLineBytes;
  }
};

// The scales, or the zero points, of kOuter columns of a narrow b.
template <class Config, int kOuter>
struct PanelOfFactors {
  using Narrow = typename Config::BNarrow;
  static constexpr bool kGroupsK = Narrow::kGroupsK;
  static constexpr int kSize = sizeof(typename Narrow::Factor);
  static constexpr int kDepth = Config::kDepthBytes / sizeof(typename Config::In);
  static constexpr int kAcross = kGroupsK ? kDepth : kOuter;
  // The panel has a line for this many terms or columns: the largest power of two in both.
  static constexpr int kShared = (Narrow::kGroup | kAcross) & -(Narrow::kGroup | kAcross);
  static constexpr int kPitch = (kGroupsK ? kOuter : kDepth) * kSize;
  static constexpr int kBytes = kAcross / kShared * kPitch;

  static u32 offset(int column, int k) {
    return (kGroupsK ? k : column) / kShared * kPitch + (kGroupsK ? column : k) * kSize;
  }
};

// A stage has a for each part, then b for each part or product, then any factors. Each b is cut
// into panels of at most kMostColumns.
template <class Config, int kMostColumns = Config::kTileN>
struct StagePanels {
  // A gated tile has half its columns from each b, unless they are interleaved in one. That has
  // kSpread columns for each of the result, and the epilogue parts their sums.
  static constexpr int kSpread = Config::kInterleavesGate ? 2 : 1;
  static constexpr int kProducts = Config::kGated ? 2 / kSpread : 1;
  static constexpr int kBColumns = Config::kTileN / kProducts, kTileWidth = kBColumns / kSpread;
  static constexpr int kBlockDepth = Config::kDepthBytes / sizeof(typename Config::In);

  using Narrow = typename Config::BNarrow;
  static constexpr bool kIsNarrow = Narrow::kBits > 0;
  using BPanel =
      Panel<Config, (kBColumns < kMostColumns ? kBColumns : kMostColumns), Config::kBKMajor,
            kIsNarrow ? Narrow::kBits : 8 * sizeof(typename Config::In)>;
  using FactorPanel = PanelOfFactors<Config, kBColumns>;
  static constexpr int kBBytes = kBColumns / BPanel::kOuter * BPanel::kBytes;
  static constexpr int kBStart = Config::kParts * Config::kTileM * Config::kDepthBytes;
  static constexpr int kFactorStart = kBStart + Config::kParts * kProducts * kBBytes;
  static constexpr int kLoadedBytes =
      kFactorStart + kProducts * Narrow::kFactors * FactorPanel::kBytes;

  static u32 factor_start(int product, int kind) {
    return kFactorStart + (kind * kProducts + product) * FactorPanel::kBytes;
  }
};

}  // namespace jax_gemm
