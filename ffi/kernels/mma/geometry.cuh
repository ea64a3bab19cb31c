// The geometry of the mma main loop. loops/geometry.cuh says what its shared parts take from it.
#pragma once

#include "loops/tile.cuh"
#include "mma/instruction.cuh"

namespace jax_gemm {

constexpr int kWarpColumns = 64;
constexpr int kStepBytes = 32;  // of k, in one instruction

// One operand's share of a stage: kOuter rows of a or columns of b, by Config::kDepthBytes of k. It
// keeps the operand's orientation, and the chunks of each line are permuted so that no two lanes of
// a read meet in a bank.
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

// The scales, or the zero points, of a panel of narrow b.
template <class Config, class Codes>
struct PanelOfFactors {
  using Narrow = typename Config::BNarrow;
  static constexpr bool kGroupsK = Narrow::kGroupsK;
  static constexpr int kSize = sizeof(typename Narrow::Factor);
  static constexpr int kAcross = kGroupsK ? Codes::kDepth : Codes::kOuter;
  // The panel has a line for this many terms or columns: the largest power of two in both.
  static constexpr int kShared = (Narrow::kGroup | kAcross) & -(Narrow::kGroup | kAcross);
  static constexpr int kPitch = (kGroupsK ? Codes::kOuter : Codes::kDepth) * kSize;
  static constexpr int kBytes = kAcross / kShared * kPitch;

  static u32 offset(int column, int k) {
    return (kGroupsK ? k : column) / kShared * kPitch + (kGroupsK ? column : k) * kSize;
  }
};

template <class Config>
struct Geometry {
  using Sum = SumOfMma<typename Config::In>;
  using SumBits = typename Config::SumBits;
  static constexpr int kBlockDepth = Config::kDepthBytes / sizeof(typename Config::In);
  static constexpr int kSteps = Config::kDepthBytes / kStepBytes;
  static constexpr int kSlabs = Config::kWarpM / kWarpRows;
  static constexpr int kColumnWarps = Config::kTileN / kWarpColumns;
  static constexpr int kWarps = Config::kTileM / Config::kWarpM * kColumnWarps;
  static constexpr int kThreads = 32 * kWarps;

  // A gated tile has half its columns from each b.
  static constexpr int kProducts = Config::kGated ? 2 : 1;
  static constexpr int kTileWidth = Config::kTileN / kProducts, kWidth = kWarpColumns / kProducts;

  // A stage is a panel of a for each part, then one of b for each part or product, then any
  // factors.
  using Narrow = typename Config::BNarrow;
  static constexpr bool kIsNarrow = Narrow::kBits > 0;
  using APanel = Panel<Config, Config::kTileM, Config::kAKMajor>;
  using BPanel = Panel<Config, kTileWidth, Config::kBKMajor,
                       kIsNarrow ? Narrow::kBits : 8 * sizeof(typename Config::In)>;
  using FactorPanel = PanelOfFactors<Config, BPanel>;
  static constexpr int kAPanels = Config::kParts, kBPanels = Config::kParts * kProducts;
  static constexpr int kBStart = kAPanels * APanel::kBytes;
  static constexpr int kFactorStart = kBStart + kBPanels * BPanel::kBytes;
  static constexpr int kFactorBytes = kProducts * Narrow::kFactors * FactorPanel::kBytes;
  // A panel's permutation works on whole addresses, so each stage starts on a line of the banks.
  static constexpr int kStageBytes = kFactorStart + ceil_div(kFactorBytes, kLineBytes) * kLineBytes;

  static u32 factor_start(int product, int kind) {
    return kFactorStart + (kind * kProducts + product) * FactorPanel::kBytes;
  }

  static constexpr int kStoringThreads = kThreads, kFirstStoringThread = 0;
  static constexpr int kClusterSize = 1;
  static u32 cluster_rank() { return 0; }

  using SlabSums = Sum[kWarpColumns / 2];
};

}  // namespace jax_gemm
