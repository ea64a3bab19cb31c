// CUTLASS's strided-batched and pointer-array kernels. NVRTC runs no host code, so each block
// builds their parameters for itself, with its own tile as the whole problem. That also frees the
// batch from CUTLASS's one stride, and from the 65535 blocks of a grid's z axis.
//
// Config: In, Out, kTensorCores, kTileM, kTileN, kTileK, kWarpM, kWarpN, kStages, kThreads,
// kSharedBytes, kAKMajor, kBKMajor, kOperandVector, kResultVector, and what Pairs asks for.
#pragma once

#pragma nv_diag_suppress 20044  // about a constant in CUTLASS's own headers

#include <cutlass/cutlass.h>
#include <cutlass/epilogue/thread/linear_combination.h>
#include <cutlass/gemm/kernel/default_gemm.h>
#include <cutlass/gemm/kernel/gemm_array.h>
#include <cutlass/gemm/kernel/gemm_batched.h>

#include "common/batch.cuh"
#include "common/scaling.cuh"
#include "common/shared_memory.cuh"
#include "common/tile_grid.cuh"

namespace jax_gemm {

using cutlass::gemm::GemmCoord;
using cutlass::gemm::GemmShape;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;
using cutlass::platform::conditional_t;

template <class T>
using Element = conditional_t<kSame<T, Float16>, cutlass::half_t,
                              conditional_t<kSame<T, BFloat16>, cutlass::bfloat16_t, T>>;
using In = Element<Config::In>;
using Out = Element<Config::Out>;
using ALayout = conditional_t<Config::kAKMajor, RowMajor, ColumnMajor>;
using BLayout = conditional_t<Config::kBKMajor, ColumnMajor, RowMajor>;

// CUTLASS's map from blocks to tiles.
struct OwnTile {
  static int get_log_tile(GemmCoord) { return 0; }
  static GemmCoord get_tile_offset(int) { return {0, 0, 0}; }
  static int get_batch_idx() { return 0; }
};

using Instruction =
    conditional_t<Config::kTensorCores, GemmShape<16, 8, 32 / sizeof(In)>, GemmShape<1, 1, 1>>;
using Units =
    conditional_t<Config::kTensorCores, cutlass::arch::OpClassTensorOp, cutlass::arch::OpClassSimt>;
using Finish =
    cutlass::epilogue::thread::LinearCombination<Out, Config::kResultVector, float, float>;
using Parts = cutlass::gemm::kernel::DefaultGemm<
    In, ALayout, Config::kOperandVector, In, BLayout, Config::kOperandVector, Out, RowMajor, float,
    Units, cutlass::arch::Sm80, GemmShape<Config::kTileM, Config::kTileN, Config::kTileK>,
    GemmShape<Config::kWarpM, Config::kWarpN, Config::kTileK>, Instruction, Finish, OwnTile,
    Config::kStages, false, cutlass::arch::OpMultiplyAdd>::GemmKernel;

template <class Kernel>
void run(const typename Kernel::Params& parameters) {
  using Storage = typename Kernel::SharedStorage;
  static_assert(Kernel::kThreadCount == Config::kThreads && sizeof(Storage) <= Config::kSharedBytes,
                "the planner sizes this differently");
  Kernel()(parameters, *reinterpret_cast<Storage*>(shared_memory));
}

struct Loops {
  TileGrid grid;
  Axis m, n, k;
  Offsets leading;
  Axis batch[Config::kBatchAxes];
};

// For an alpha of zero. Given a K of zero instead, CUTLASS prefetches past the operands' ends.
inline void scale_addend(Out* c, const Out* addend, float beta, GemmCoord size, i64 leading) {
  for (int index = threadIdx.x; index < size.m() * size.n(); index += Config::kThreads) {
    const i64 at = index / size.n() * leading + index % size.n();
    c[at] = Out(beta == 0 ? 0.0f : beta * static_cast<float>(addend[at]));
  }
}

// Whether there is an alpha or an addend is left to run time, since a compile takes seconds.
extern "C" __global__ void __launch_bounds__(Config::kThreads)
    jax_gemm_cutlass(In* a, In* b, Out* c, const ScalingOperands<Config::Out> scaling,
                     const Indices indices, const Loops loops) {
  const TilePlace place = loops.grid.place(blockIdx.x);
  const i64 row = place.row * Config::kTileM, column = place.column * Config::kTileN;
  const Pairs<Config> pairs(loops.batch, indices, place.matrix);
  a += pairs.a(0) + row * loops.m.a;
  b += pairs.b(0) + column * loops.n.b;
  const i64 corner = pairs.c() + row * loops.m.c + column;
  c += corner;
  Out* addend =
      scaling.addend ? const_cast<Out*>(reinterpret_cast<const Out*>(scaling.addend)) + corner : c;

  // CUTLASS reads no addend if beta is zero.
  const Finish::Params scalars(scaling.alpha ? *scaling.alpha : 1,
                               scaling.addend ? *scaling.beta : 0);
  const GemmCoord size(min(loops.m.size - row, i64{Config::kTileM}),
                       min(loops.n.size - column, i64{Config::kTileN}), loops.k.size);
  if (scalars.alpha == 0) return scale_addend(c, addend, scalars.beta, size, loops.leading.c);
  const GemmCoord one_tile(1, 1, 1);
  const ALayout a_layout(loops.leading.a);
  const BLayout b_layout(loops.leading.b);
  const RowMajor c_layout(loops.leading.c);
  if constexpr (Config::kIndexed) {
    run<cutlass::gemm::kernel::GemmArray<Parts::Mma, Parts::Epilogue, OwnTile>>(
        {size, one_tile, &a, a_layout, &b, b_layout, &addend, c_layout, &c, c_layout, scalars, 1});
  } else {
    run<cutlass::gemm::kernel::GemmBatched<Parts::Mma, Parts::Epilogue, OwnTile>>(
        {size,
         one_tile,
         {a, a_layout},
         0,
         {b, b_layout},
         0,
         {addend, c_layout},
         0,
         {c, c_layout},
         0,
         scalars,
         1});
  }
}

}  // namespace jax_gemm
