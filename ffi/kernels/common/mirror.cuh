// Fills a Hermitian matrix from its lower triangle.
#pragma once

#include "common/numeric.cuh"

namespace jax_gemm {

template <class T>
T image_of(T value, bool on_diagonal) {
  if constexpr (kIsComplex<T>) value.im = on_diagonal ? 0 : -value.im;
  return value;
}

// Stores an element and its mirror image, or nothing if it lies above the diagonal.
template <class T>
void store_mirrored(T* place, T* image, int rows_below_diagonal, T value) {
  if (rows_below_diagonal > 0) *place = value;
  if (rows_below_diagonal >= 0) *image = image_of(value, rows_below_diagonal == 0);
}

}  // namespace jax_gemm
