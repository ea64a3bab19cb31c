// The one Hopper main loop: persistent, with a producer warpgroup that loads and two consumer
// warpgroups that multiply. The consumers share each tile or, with kPingPong, take alternate tiles,
// which hides the epilogue but halves the largest tile. If they share it, one may run kLead blocks
// of k ahead, which hides the epilogue of a short sum. A kernel supplies a scheduler and an
// epilogue, as loops/tile.cuh describes, and:
//
//   Loader     prefetch()
//              load(tile, k_block, a_boxes, b_boxes, full)  fills one stage, completing `full`
//              choose(tile, k_block), gather(tile, k_block, stage)  if threads copy one operand
//
// Config: In, kTileM, kTileN, kDepthBytes, kSteps (fewer than a box has, if the sum is so short),
// kPingPong, kLead, kStages, kClusterM, kClusterN, kAKMajor, kBKMajor, kParts, kGated,
// kSharedBytes, ANarrow, BNarrow, and Wgmma, the instruction for this tile width, type and layout.
// With several parts, also kChains, kCompensated and kBatchInvariant.
#pragma once

#include "hopper/multiply.cuh"
#include "hopper/multiply_codes.cuh"
#include "hopper/multiply_widened.cuh"

namespace jax_gemm {

template <class Config, class Scheduler, class Loader>
void produce(Pipeline<Config> pipeline, Scheduler scheduler, const Loader& loader) {
  const bool loads = elect_one();
  if (!Scheduler::kByWarp && !loads) return;
  for (Tile tile; scheduler.next(tile);) {
    for (int k_block = 0; loads && k_block < tile.k_blocks; ++k_block, pipeline.advance()) {
      Barrier& full = pipeline.acquire(Config::kReduces && tile.keeps_a);
      const u32 stage = pipeline.start();
      loader.load(tile, tile.first_k_block + k_block, stage, stage + Geometry<Config>::kBStart,
                  full);
    }
    if constexpr (Scheduler::kByWarp) __syncwarp();
  }
  if (Geometry<Config>::kClusterSize > 1 && loads) pipeline.drain();
}

// The whole warpgroup runs this.
template <class Config, class Scheduler, class Loader>
void produce_gathering(Pipeline<Config> pipeline, Scheduler scheduler, Loader loader, int warp) {
  const bool loads = elect_one() && warp == 0;
  for (Tile tile; scheduler.next(tile);) {
#pragma unroll 1
    for (int k_block = 0; k_block < tile.k_blocks; ++k_block, pipeline.advance()) {
      loader.choose(tile, k_block);  // its indices arrive during the wait for the stage
      Barrier& full = pipeline.acquire_together(loads);
      const u32 stage = pipeline.start();
      if (loads) loader.load(tile, k_block, stage, stage + Geometry<Config>::kBStart, full);
      __syncwarp();
      loader.gather(tile, k_block, stage);
      full.arrive_after_async_copies();
    }
  }
  wait_for_async_copies();
  if (Geometry<Config>::kClusterSize > 1 && loads) pipeline.drain();
}

template <class Config, class Scheduler, class Epilogue>
void consume(Pipeline<Config> pipeline, Scheduler scheduler, Epilogue epilogue, int warp,
             u8* scratch) {
  using Shape = Geometry<Config>;
  const int consumer = warp / 4;
  const int first_slab = Config::kPingPong ? 0 : consumer * Shape::kSlabs;
  typename Shape::SlabSums sums[Shape::kSlabs] = {};
  Tile tile;
  for (u32 number = 0; scheduler.next(tile); ++number) {
    if (Config::kPingPong && number % kConsumers != consumer) {
      pipeline.skip(tile.k_blocks);
      continue;
    }
    const auto row = [&](int slab) {
      return tile.row + (first_slab + slab) * kSlabRows + warp % 4 * kWarpRows;
    };
#pragma unroll
    for (int slab = 0; slab < Shape::kSlabs; ++slab) epilogue.prepare(tile, row(slab), scratch);
    const u32 turn = Config::kPingPong ? number : kConsumers * number + consumer;
    if constexpr (kMultipliesCodes<Config>) {
      multiply_codes(pipeline, tile, turn, first_slab, sums);
    } else if constexpr (Config::kParts == 1 || Config::kSteps < kStepsABox) {
      multiply_tile(pipeline, tile.k_blocks, turn, first_slab, sums);
    } else {
      static_assert(Config::kParts == 1 || (Shape::kSlabs == 1 && !Config::kPingPong));
      multiply_parts(pipeline, tile.k_blocks, turn, first_slab, sums[0]);
    }
#pragma unroll
    for (int slab = 0; slab < Shape::kSlabs; ++slab) {
      epilogue.store(tile, row(slab), sums[slab], scratch);
    }
  }
  epilogue.finish();
}

template <class Config, class Scheduler, class Loader, class Epilogue>
void run_main_loop(const Scheduler& scheduler, const Loader& loader, const Epilogue& epilogue) {
  using Shape = Geometry<Config>;
  struct Storage {
    u8 stages[Config::kStages * kStageBytes<Config>];
    u8 scratch[4 * kConsumers][Epilogue::kWarpBytes];
    typename Pipeline<Config>::Barriers barriers;
  };
  static_assert(sizeof(Storage) == Config::kSharedBytes, "the planner sizes this differently");
  Storage& storage = *reinterpret_cast<Storage*>(shared_memory);

  Pipeline<Config> pipeline(storage.stages, storage.barriers);
  const int warp = warp_index();
  if (warp == 0 && elect_one()) {
    loader.prefetch();
    pipeline.init_barriers();
  }
  publish_barriers<Shape::kClusterSize>();

  // Three warpgroups start with 168 registers a thread, and the producer needs few of its own.
  constexpr int kProducerRegisters = Config::kGathersA && Config::kGroupsRows ? 56 : 40;
  if (warp < 4) {
    shrink_registers<kProducerRegisters>();
    if constexpr (kGathers<Config>) {
      produce_gathering(pipeline, scheduler, loader, warp);
    } else {
      if (warp == 0) produce(pipeline, scheduler, loader);
    }
  } else {
    grow_registers<(3 * 168 - kProducerRegisters) / kConsumers>();
    if constexpr (kWidensB<Config>) {
      consume_widening(pipeline, scheduler, epilogue, warp - 4, storage.scratch[warp - 4]);
    } else {
      consume(pipeline, scheduler, epilogue, warp - 4, storage.scratch[warp - 4]);
    }
  }
}

}  // namespace jax_gemm
