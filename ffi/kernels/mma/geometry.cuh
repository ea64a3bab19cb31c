// The geometry of the mma main loop. loops/geometry.cuh says what its shared parts take from it.
#pragma once

#include "loops/panels.cuh"
#include "mma/instruction.cuh"

namespace jax_gemm {

constexpr int kWarpColumns = 64;
constexpr int kStepBytes = 32;  // of k, in one instruction

template <class Config>
struct Geometry : StagePanels<Config> {
  using Panels = StagePanels<Config>;
  using Sum = SumOfMma<typename Config::In>;
  using SumBits = typename Config::SumBits;
  static constexpr int kSteps = Config::kDepthBytes / kStepBytes;
  static constexpr int kSlabs = Config::kWarpM / kWarpRows;
  static constexpr int kColumnWarps = Config::kTileN / kWarpColumns;
  static constexpr int kWarps = Config::kTileM / Config::kWarpM * kColumnWarps;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kWidth = Panels::kTileWidth / kColumnWarps;

  using APanel = Panel<Config, Config::kTileM, Config::kAKMajor>;
  static constexpr int kAPanels = Config::kParts, kBPanels = Config::kParts * Panels::kProducts;
  // A panel's permutation works on whole addresses, so each stage starts on a line of the banks.
  static constexpr int kStageBytes = ceil_div(Panels::kLoadedBytes, kLineBytes) * kLineBytes;

  static constexpr int kStoringThreads = kThreads, kFirstStoringThread = 0;
  static constexpr int kClusterSize = 1;
  static u32 cluster_rank() { return 0; }

  using SlabSums = Sum[kWarpColumns / 2];
};

}  // namespace jax_gemm
