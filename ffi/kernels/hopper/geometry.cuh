// The geometry of the Hopper main loop. loops/geometry.cuh says what its shared parts take from it.
#pragma once

#include "hopper/ptx.cuh"
#include "loops/panels.cuh"

namespace jax_gemm {

// Warpgroups that multiply. One more loads.
constexpr int kConsumers = 2;
constexpr int kBlockThreads = (kConsumers + 1) * kWarpgroupThreads;

// Operands lie in shared memory as boxes of 64 lines, each one 128-byte swizzle. Those of 16-bit
// elements are square, and may lie either way. Others must be K-major.
constexpr int kBoxSide = 64;
constexpr int kBoxBytes = kBoxSide * kLineBytes;
constexpr int kStepsABox = 4;                  // wgmma takes 32 bytes of k
constexpr int kSwizzleBytes = 8 * kLineBytes;  // after which the swizzle repeats

// A slab is the 64 rows of the result that one wgmma computes. Each of its warps holds 16.
constexpr int kSlabRows = 64;

// If both operands are narrow, the tensor cores multiply their codes. If b alone is, it is widened.
template <class Config>
constexpr bool kMultipliesCodes = Config::ANarrow::kBits > 0;
template <class Config>
constexpr bool kWidensB = Config::BNarrow::kBits > 0 && !kMultipliesCodes<Config>;

// What a stage of two operands' codes holds after its ordinary boxes: a scale for each row of a,
// then one for each column of b.
template <class Config>
struct ScaleBoxes {
  template <class Narrow>
  static constexpr int kBytesOf = Narrow::kFactors * kBoxSide * sizeof(typename Narrow::Factor);

  // A copy starts on a chunk but a ragged group anywhere, hence one more box.
  static constexpr int kABoxes = Config::kTileM / kBoxSide + Config::kGroupsRows;
  static int rows_before(const Tile& tile) {
    constexpr int kInChunk = kChunkBytes / sizeof(typename Config::ANarrow::Factor);
    return Config::kGroupsRows ? u32(tile.row) % kInChunk : 0;
  }

  static constexpr int kBStart = kABoxes * kBytesOf<typename Config::ANarrow>;
  static constexpr int kBytes =
      kBStart + ceil_div(Config::kTileN, kBoxSide) * kBytesOf<typename Config::BNarrow>;
};

template <class Config>
struct Warpgroups {
  using SumBits = u32;
  static constexpr int kStoringThreads = kConsumers * kWarpgroupThreads;
  static constexpr int kFirstStoringThread = kWarpgroupThreads;
  static constexpr int kConsumersATile = Config::kPingPong ? 1 : kConsumers;
  static constexpr int kClusterSize = Config::kClusterM * Config::kClusterN;
  static_assert(Config::kClusterM == 1 || Config::kClusterN == 1,
                "a multicast goes to the whole cluster, so it can share only one operand");

  // In a grid of one dimension, consecutive blocks form a cluster.
  static u32 cluster_rank() { return blockIdx.x % kClusterSize; }
};

template <class Config>
struct Geometry : Warpgroups<Config> {
  using Sum = Either<kMultipliesCodes<Config>, float, typename Config::Wgmma::Sum>;
  static constexpr int kBlockDepth = kLineBytes / sizeof(typename Config::In);
  // Of the result. A gated tile has the sums of a second product in its right half.
  static constexpr int kTileWidth = Config::kTileN / (Config::kGated ? 2 : 1);
  static constexpr int kWidth = kTileWidth;
  static constexpr int kABoxes = Config::kTileM / kBoxSide;
  static constexpr int kBBoxes = ceil_div(Config::kTileN, kBoxSide);
  static constexpr int kBStart = kABoxes * kBoxBytes, kPartBytes = kBStart + kBBoxes * kBoxBytes;
  static constexpr int kLoadedBytes = Config::kParts * kPartBytes + ScaleBoxes<Config>::kBytes;
  static constexpr int kGatheredBytes =
      (Config::kGathersA * kABoxes + Config::kGathersB * kBBoxes) * kBoxBytes;
  static_assert(!(Config::kGathersA && Config::kClusterN > 1) &&
                    !(Config::kGathersB && Config::kClusterM > 1),
                "only the copy engine can multicast");
  // A consumer's.
  static constexpr int kSlabs = Config::kTileM / kSlabRows / Warpgroups<Config>::kConsumersATile;
  static_assert(Config::kTileN % 16 == 0 && Config::kTileN >= kBoxSide && kSlabs > 0);
  static_assert(kBlockDepth == kBoxSide || (Config::kAKMajor && Config::kBKMajor));

  using SlabSums = Sum[Config::kTileN / 2];
};

// No line of a swizzled box is longer than the swizzle.
template <class Config>
using BoxesOfCodes =
    StagePanels<Config,
                Config::kBKMajor ? Config::kTileN : 8 * kLineBytes / Config::BNarrow::kBits>;

// Only wgmma's first operand can come from registers, so a tile with a widened b is computed
// transposed. A slab is then 64 columns of the result, and each warp has some of its own, with all
// their rows. The boxes of a are as high as the tile, and K-major.
template <class Config>
  requires kWidensB<Config>
struct Geometry<Config> : Warpgroups<Config>, BoxesOfCodes<Config> {
  using Sum = float;
  static constexpr int kSlabs = Config::kTileN / kSlabRows / kConsumers;
  static constexpr int kWidth = BoxesOfCodes<Config>::kTileWidth / (4 * kConsumers);
  static constexpr int kABoxes = Config::kDepthBytes / kLineBytes;
  static constexpr int kABoxBytes = Config::kTileM * kLineBytes;
  static constexpr int kGatheredBytes = Config::kGathersA * kABoxes * kABoxBytes;
  static_assert(Config::kAKMajor && !Config::kPingPong && Warpgroups<Config>::kClusterSize == 1);

  using SlabSums = Sum[kSlabs * kWarpRows / 2];
};

template <class Config>
constexpr int kStageBytes = ceil_div(Geometry<Config>::kLoadedBytes, kSwizzleBytes) * kSwizzleBytes;

// wgmma's view of one step of k in the boxes that start at `address`.
template <bool kKMajor>
u64 describe_operand(u32 address, int step) {
  constexpr u64 kSwizzle128 = u64{1} << 62;
  constexpr u64 kEightLines = u64{1024 / 16} << 32;
  constexpr u64 kNextBox = u64{kKMajor ? 1 : kBoxBytes / 16} << 16;  // unused if K-major
  constexpr u32 kStepBytes = kKMajor ? 32 : 2048;
  // In a cluster the address also holds the block's rank, above the 18 bits that wgmma takes.
  return kSwizzle128 | kEightLines | kNextBox | ((address & 0x3ffff) / 16 + step * kStepBytes / 16);
}

}  // namespace jax_gemm
