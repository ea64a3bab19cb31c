// Interleaves real and imaginary parts. It moves them as integers, so every bit survives.
//
// Config: Part (an unsigned integer as wide as one), kThreads, kChunksAThread.
#pragma once

#include "common/shared_memory.cuh"

namespace jax_gemm {

using Part = Config::Part;

// Each store is 16 bytes, so that a warp's are contiguous and fill whole sectors.
extern "C" __global__ void __launch_bounds__(Config::kThreads)
    jax_gemm_to_complex(const Part* __restrict__ real, const Part* __restrict__ imag,
                        Part* __restrict__ result, i64 count) {
  constexpr int kNumbers = kChunkBytes / (2 * sizeof(Part));
  constexpr int kChunks = Config::kChunksAThread;
  using Parts = Vector<Part, kNumbers>;
  const i64 first = i64{blockIdx.x} * Config::kThreads * kChunks + threadIdx.x;
  const i64 whole_chunks = count / kNumbers;

  Parts reals[kChunks], imags[kChunks];
#pragma unroll
  for (int round = 0; round < kChunks; ++round) {
    const i64 chunk = first + round * Config::kThreads;
    if (chunk < whole_chunks) {
      reals[round] = reinterpret_cast<const Parts*>(real)[chunk];
      imags[round] = reinterpret_cast<const Parts*>(imag)[chunk];
    }
  }
#pragma unroll
  for (int round = 0; round < kChunks; ++round) {
    const i64 chunk = first + round * Config::kThreads;
    if (chunk >= whole_chunks) break;
    Vector<Part, 2 * kNumbers> numbers;
#pragma unroll
    for (int lane = 0; lane < kNumbers; ++lane) {
      numbers.at[2 * lane] = reals[round].at[lane];
      numbers.at[2 * lane + 1] = imags[round].at[lane];
    }
    reinterpret_cast<decltype(numbers)*>(result)[chunk] = numbers;
  }
  if (first == 0 && count % kNumbers) {
    result[2 * count - 2] = real[count - 1];
    result[2 * count - 1] = imag[count - 1];
  }
}

}  // namespace jax_gemm
