// The main loop for sm_80 and up: persistent, with every warp both loading and multiplying. Copies
// run some stages ahead of the reads, and the reads one step ahead of the tensor cores. A kernel
// supplies a scheduler and an epilogue, as loops/tile.cuh describes, and:
//
//   Loader     start(tile)                  goes to the tile's first block of k
//              copy<kSlices>(stage, slice)  starts that share of the block's copies
//              advance()                    goes to the next. Past the last, it reads nothing
//
// Config: In, SumBits, kTileM, kTileN, kWarpM, kDepthBytes, kStages, kAKMajor, kBKMajor, kGated,
// kEightRows, kSharedBytes, BNarrow (see loops/widening.cuh), and what WarpSums asks for. The macro
// MMA_LOOP must be defined.
#pragma once

#include "common/epilogue.cuh"
#include "common/shared_memory.cuh"
#include "mma/multiply.cuh"

namespace jax_gemm {

// Starts to fill every stage but the last, which is the epilogue's scratch meanwhile.
template <class Config, class Loader>
void start_tile(Loader& loader, const Tile& tile) {
  loader.start(tile);
#pragma unroll 1
  for (int stage = 0; stage < Config::kStages - 1; ++stage, loader.advance()) {
    loader.template copy<1>(shared_address(shared_memory) + stage * Geometry<Config>::kStageBytes,
                            0);
    commit_async_copies();
  }
}

template <class Config, class Loader>
void multiply_tile(Loader& loader, StageReader<Config>& reader, int k_blocks,
                   WarpSums<Config>& sums) {
  using Shape = Geometry<Config>;
  constexpr u32 kLastStage = (Config::kStages - 1) * Shape::kStageBytes;
  // Copies are spread among the steps, unless the very next block waits for them.
  constexpr int kSlices = Config::kStages > 2 ? Shape::kSteps : 1;
  // A block's last step is multiplied after the next barrier, while the first reads are under way.
  // The first block has zeros in its place.
  Fragments<Config> fragments[2] = {};
  const u32 stages = shared_address(shared_memory);
  u32 reading = 0, filling = kLastStage;
  __builtin_assume(k_blocks > 0);
#pragma unroll 1
  for (; k_blocks > 0; --k_blocks, loader.advance()) {
    wait_for_async_groups<Config::kStages - 2>();
    __syncthreads();  // this block has arrived, and all warps have read the one before
#pragma unroll
    for (int step = 0; step < Shape::kSteps; ++step) {
      reader.read(fragments[step % 2], stages + reading, step);
      if (step < kSlices) loader.template copy<kSlices>(stages + filling, step);
      sums.add(fragments[1 - step % 2]);
    }
    commit_async_copies();
    filling = reading;
    reading = reading == kLastStage ? 0 : reading + Shape::kStageBytes;
  }
  sums.add(fragments[1]);
  wait_for_async_copies();  // the zeros past the last block
  __syncthreads();
}

template <class Config, class Scheduler, class Loader, class Epilogue>
void run_main_loop(Scheduler scheduler, Loader loader, Epilogue epilogue) {
  using Shape = Geometry<Config>;
  constexpr int kScratchStart = (Config::kStages - 1) * Shape::kStageBytes;
  constexpr int kScratchBytes = Shape::kWarps * Epilogue::kWarpBytes;
  static_assert(Config::kSharedBytes - kScratchStart ==
                    (kScratchBytes > Shape::kStageBytes ? kScratchBytes : Shape::kStageBytes),
                "the planner sizes this differently");
  const int warp = warp_index();
  const int first_row = warp / Shape::kColumnWarps * Config::kWarpM;
  const int first_column = warp % Shape::kColumnWarps * Shape::kWidth;
  StageReader<Config> reader(first_row, first_column);
  u8* scratch = shared_memory + kScratchStart + warp * Epilogue::kWarpBytes;

  Tile upcoming;
  bool has_more = scheduler.next(upcoming);
  if (has_more) start_tile<Config>(loader, upcoming);
  while (has_more) {
    Tile tile = upcoming;
    tile.column += first_column;
    const auto row = [&](int slab) { return tile.row + first_row + slab * kWarpRows; };
    if constexpr (!Epilogue::kPreparesScratch) {
#pragma unroll 1
      for (int slab = 0; slab < Shape::kSlabs; ++slab) epilogue.prepare(tile, row(slab), nullptr);
    }
    WarpSums<Config> sums;
    multiply_tile(loader, reader, tile.k_blocks, sums);

    has_more = scheduler.next(upcoming);
    if (has_more) start_tile<Config>(loader, upcoming);
    // A loop this long is not always unrolled, and the sums would then go to local memory.
    for_each_number<Shape::kSlabs>([&]<int kSlab>(Number<kSlab>) JAX_GEMM_INLINED {
      if constexpr (Epilogue::kPreparesScratch) epilogue.prepare(tile, row(kSlab), scratch);
      reader.put_in_order(sums.slabs[kSlab]);
      epilogue.store(tile, row(kSlab), sums.slabs[kSlab], scratch);
    });
  }
  epilogue.finish();
}

}  // namespace jax_gemm
