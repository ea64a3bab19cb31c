// The kernels loaded so far: one for each cubin and CUDA context.
#pragma once

#include <string_view>
#include <vector>

#include "driver.h"
#include "recipe.h"

namespace jax_gemm {

struct Kernel {
  CUmodule module;
  CUfunction function;
  std::vector<size_t> parameter_bytes;
};

// Loads the cubin's one kernel on first use. It is never unloaded, because a CUDA graph may replay
// it at any time. Safe from any thread.
const Kernel& FindKernel(const ScopedContext& context, const Recipe& recipe,
                         std::string_view cubin);

size_t LoadedKernelCount();

}  // namespace jax_gemm
