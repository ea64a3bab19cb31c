// The XLA FFI handlers that the module hands out.
#pragma once

#include <cstdint>

#include "xla/ffi/api/ffi.h"

namespace jax_gemm {

XLA_FFI_DECLARE_HANDLER_SYMBOL(JaxGemmHost);
XLA_FFI_DECLARE_HANDLER_SYMBOL(JaxGemmHostToComplex);
XLA_FFI_DECLARE_HANDLER_SYMBOL(JaxGemmLoad);
XLA_FFI_DECLARE_HANDLER_SYMBOL(JaxGemmLaunch);
XLA_FFI_DECLARE_HANDLER_SYMBOL(JaxGemmCublasPrepare);
XLA_FFI_DECLARE_HANDLER_SYMBOL(JaxGemmCublas);

// Launches and cuBLAS calls that this process has issued, and how many went into a CUDA graph.
uint64_t LaunchCount();
uint64_t CaptureCount();

}  // namespace jax_gemm
