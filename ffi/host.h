// The product on the CPU, as plain loops over the same axes and strides that the kernels get.
#pragma once

#include <string_view>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace jax_gemm {

// The operands are a, b and any others that the recipe names. Throws std::invalid_argument with the
// cause.
void MultiplyOnHost(std::string_view encoded, const std::vector<xla::ffi::AnyBuffer>& operands,
                    const xla::ffi::AnyBuffer& result);

}  // namespace jax_gemm
