// Huge batches of matrices up to 64x64. A block copies a run of whole matrices to shared memory,
// multiplies them there and copies the results out, so that global memory sees only long, aligned
// accesses. The other blocks on the multiprocessor keep memory busy meanwhile.
//
// Config: In, Out, kM, kN, kK, kThreads, kResidentBlocks, kMatrices (a run), kTensorCores, Tiles,
// kIndexed, the layouts A, B and C, and what Epilogue asks for.
#pragma once

#include "common/batch.cuh"
#include "common/epilogue.cuh"
#include "tiny/multiply.cuh"
#include "tiny/run.cuh"

namespace jax_gemm {

// The result's run. It starts out holding the addend, if that is read.
template <class Config>
struct ResultRun
    : Run<typename Config::Out, typename Config::C, Config::kMatrices, Config::kThreads> {
  using Out = typename Config::Out;
  Epilogue epilogue;

  // What to round and write to an element's slot, which holds `addend`.
  SumOf<Out> finished(SumOf<typename Config::In> sum, Out addend, int matrix, int row,
                      int column) const {
    return epilogue(sum, addend, this->global_offset(matrix, row, column));
  }
};

template <class Config>
void multiply_run(const typename Config::In* a, const typename Config::In* b,
                  typename Config::Out* c, const EpilogueBuffers& extras, const Indices& indices,
                  i64 batch) {
  using In = typename Config::In;
  constexpr int kMatrices = Config::kMatrices;
  constexpr int kThreads = Config::kThreads;
  const i64 first = i64{blockIdx.x} * kMatrices;
  const int count = min(batch - first, i64{kMatrices});

  const OperandRun<In, typename Config::A, kMatrices, kThreads> a_run(first, batch - first);
  const OperandRun<In, typename Config::B, kMatrices, kThreads> b_run(first, batch - first);

  a_run.start_load(a, indices.a);
  b_run.start_load(b, indices.b);
  const ResultRun<Config> c_run{{static_cast<u64>(first), batch - first}, Epilogue(extras)};
  if constexpr (Epilogue::kHasAddend) c_run.start_load(c_run.epilogue.addend());
  wait_for_async_copies();
  __syncthreads();
  multiply_matrices<Config>(a_run, b_run, c_run, count);
  __syncthreads();
  c_run.template store<Config::kIndexed>(c);
}

extern "C" __global__ void __launch_bounds__(Config::kThreads, Config::kResidentBlocks)
    jax_gemm_tiny(const Config::In* __restrict__ a, const Config::In* __restrict__ b,
                  Config::Out* c, const __grid_constant__ EpilogueBuffers extras,
                  const Indices indices, i64 batch) {
  multiply_run<Config>(a, b, c, extras, indices, batch);
}

}  // namespace jax_gemm
