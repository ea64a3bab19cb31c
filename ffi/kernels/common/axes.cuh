// Strided axes known at compile time, where dividing by a size costs a multiplication.
#pragma once

#include "common/numeric.cuh"

namespace jax_gemm {

// (size, stride) pairs, innermost first. `offset` maps a flat index to an element offset.
template <i64... kSizesAndStrides>
struct Axes {
  template <class Index>
  static i64 offset(Index) {
    return 0;
  }
};

template <i64 kSize, i64 kStride, i64... kOuter>
struct Axes<kSize, kStride, kOuter...> {
  template <class Index>
  static i64 offset(Index index) {
    if constexpr (sizeof...(kOuter) == 0) {
      return index * kStride;
    } else {
      return index % Index{kSize} * kStride + Axes<kOuter...>::offset(index / Index{kSize});
    }
  }
};

}  // namespace jax_gemm
