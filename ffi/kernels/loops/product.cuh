// Gives a main loop the scheduler and the epilogue for a product: dense and batched, indexed,
// ragged, or reduced. The kernel includes the loop's own header, with its run_main_loop.
#pragma once

#include "common/batch.cuh"
#include "loops/group_epilogue.cuh"
#include "loops/grouped_rows.cuh"
#include "loops/mirror_epilogue.cuh"
#include "loops/reducing.cuh"
#include "loops/run_scheduler.cuh"

namespace jax_gemm {

template <class Config, class Loader, class Store>
void multiply(const Loader& loader, Store store, const EpilogueBuffers& buffers,
              const StridedResult& c_layout, const Indices& indices, const DenseGrid& grid) {
  if constexpr (Config::kReduces) {
    run_main_loop<Config>(WalkScheduler<Config>(grid, c_layout.columns), loader,
                          ReducingEpilogue<Config>(buffers, c_layout, grid));
  } else if constexpr (Config::kGroupsRows) {
    using OwnRows = GroupStore<Config, Store>;
    const OwnRows own_rows(store, buffers, c_layout, indices, grid.batch_sizes[0]);
    run_main_loop<Config>(
        GroupScheduler<Config>(grid, indices.starts), loader,
        GroupEpilogue<Config, OwnRows>({own_rows, buffers, c_layout}, buffers, indices));
  } else {
    const MirrorEpilogue<Config, FormulaEpilogue<Store>> epilogue({store, buffers, c_layout},
                                                                  buffers.result<0>(), c_layout);
    const DenseScheduler<Config> every_tile(grid);
    if constexpr (Config::kSumsGroups || Config::kIndexed) {
      run_main_loop<Config>(RunScheduler<Config>{every_tile, indices.starts}, loader, epilogue);
    } else {
      run_main_loop<Config>(every_tile, loader, epilogue);
    }
  }
}

}  // namespace jax_gemm
