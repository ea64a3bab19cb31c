// How the threads of a block divide a tile's rows, columns or depth.
#pragma once

#include "common/numeric.cuh"

namespace jax_gemm {

// Role: the tile has kSize indices. kGroups groups of threads, whose numbers are kGroupStride
// apart, each own kCount of them, in runs of kRun neighbours.
template <class Role>
struct Share : Role {
  using Role::kCount;
  using Role::kGroups;
  using Role::kGroupStride;
  using Role::kRun;

  static u32 group() { return threadIdx.x / kGroupStride % kGroups; }
  static u32 run_start(int own) { return (own / kRun * kGroups + group()) * kRun; }
  static bool exists(int own) {
    return (own / kRun + 1) * kGroups * kRun <= Role::kSize || run_start(own) < Role::kSize;
  }

  // Where an own index lies in a box. One that does not exist gets the place of one that does.
  template <class Axes>
  static int offset(int own) {
    return Axes::offset(exists(own) ? run_start(own) : 0) + Axes::offset(u32(own % kRun));
  }
};

}  // namespace jax_gemm
