// The geometry of the Hopper main loop. loops/geometry.cuh says what its shared parts take from it.
#pragma once

#include "hopper/ptx.cuh"

namespace jax_gemm {

// Warpgroups that multiply. One more loads.
constexpr int kConsumers = 2;
constexpr int kBlockThreads = (kConsumers + 1) * kWarpgroupThreads;
constexpr int kWideningWarps = 3;  // those of the producer that do not load

// Operands lie in shared memory as boxes of 64 lines, each one 128-byte swizzle. Those of 16-bit
// elements are square, and may lie either way. Others must be K-major.
constexpr int kBoxSide = 64;
constexpr int kBoxBytes = kBoxSide * kLineBytes;
constexpr int kStepsABox = 4;                  // wgmma takes 32 bytes of k
constexpr int kSwizzleBytes = 8 * kLineBytes;  // after which the swizzle repeats

// A slab is the 64 rows of the result that one wgmma computes. Each of its warps holds 16.
constexpr int kSlabRows = 64;

// The scales, or the zero points, of one box: a line for each of its groups.
template <class Narrow>
struct FactorBox {
  static constexpr int kSize = sizeof(typename Narrow::Factor);
  static constexpr int kShared = Narrow::kGroup % kBoxSide ? Narrow::kGroup : kBoxSide;
  static constexpr int kPitch = kBoxSide * kSize;
  static constexpr int kBytes = Narrow::kFactors ? kBoxSide / kShared * kPitch : 0;

  static void load(const TensorMap& map, u32 target, Barrier& loaded, int outer, int k,
                   BatchIndex batch) {
    u32 line = 0;
    if constexpr (Narrow::kGroup) line = u32(Narrow::kGroupsK ? k : outer) / Narrow::kGroup;
    load_box<1>(map, target, loaded, Narrow::kGroupsK ? outer : k, line, batch);
  }
};

// What a stage holds of narrow operands, after its ordinary boxes. If both are narrow, the tensor
// cores multiply their codes, and only the scales lie here. If b alone is, its codes do too.
template <class Config>
struct NarrowBoxes {
  using A = FactorBox<typename Config::ANarrow>;
  using B = FactorBox<typename Config::BNarrow>;
  static constexpr bool kMultipliesCodes = Config::ANarrow::kBits > 0;
  static constexpr bool kWidens = Config::BNarrow::kBits > 0 && !kMultipliesCodes;

  // First come a's scales. A copy starts on a chunk but a ragged group anywhere, hence one more.
  static constexpr int kABoxes = Config::kTileM / kBoxSide + Config::kGroupsRows;
  static constexpr int kBStart = kABoxes * A::kBytes;
  static int rows_before(const Tile& tile) {
    return Config::kGroupsRows ? u32(tile.row) % (kChunkBytes / A::kSize) : 0;
  }

  // Then for each box of b any codes, its scales and any zero points.
  static constexpr int kCodeBytes = kWidens ? kBoxSide * kBoxSide * Config::BNarrow::kBits / 8 : 0;
  static constexpr int kBBoxBytes = kCodeBytes + Config::BNarrow::kFactors * B::kBytes;
  static constexpr int kBytes = kBStart + ceil_div(Config::kTileN, kBoxSide) * kBBoxBytes;
};

template <class Config>
struct Geometry {
  using Narrow = NarrowBoxes<Config>;
  using Sum = Either<Narrow::kMultipliesCodes, float, typename Config::Wgmma::Sum>;
  using SumBits = u32;
  static constexpr int kBlockDepth = kLineBytes / sizeof(typename Config::In);
  // Of the result. A gated tile has the sums of a second product in its right half.
  static constexpr int kTileWidth = Config::kTileN / (Config::kGated ? 2 : 1);
  static constexpr int kWidth = kTileWidth;
  static constexpr int kStoringThreads = kConsumers * kWarpgroupThreads;
  static constexpr int kFirstStoringThread = kWarpgroupThreads;
  static constexpr int kABoxes = Config::kTileM / kBoxSide;
  static constexpr int kBBoxes = ceil_div(Config::kTileN, kBoxSide);
  static constexpr int kPartBytes = (kABoxes + kBBoxes) * kBoxBytes;
  static constexpr int kNarrowStart = Config::kParts * kPartBytes;
  static constexpr int kStageBytes =
      kNarrowStart + ceil_div(Narrow::kBytes, kSwizzleBytes) * kSwizzleBytes;
  static constexpr int kConsumersATile = Config::kPingPong ? 1 : kConsumers;
  static constexpr int kSlabs = Config::kTileM / kSlabRows / kConsumersATile;  // a consumer's
  static constexpr int kClusterSize = Config::kClusterM * Config::kClusterN;
  static_assert(Config::kTileN % 16 == 0 && Config::kTileN >= kBoxSide && kSlabs > 0);
  static_assert(Config::kClusterM == 1 || Config::kClusterN == 1,
                "a multicast goes to the whole cluster, so it can share only one operand");

  static_assert(kBlockDepth == kBoxSide || (Config::kAKMajor && Config::kBKMajor));

  // In a grid of one dimension, consecutive blocks form a cluster.
  static u32 cluster_rank() { return blockIdx.x % kClusterSize; }

  using SlabSums = Sum[Config::kTileN / 2];
};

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
