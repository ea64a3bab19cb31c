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
void store_mirrored(T* matrix, i64 row_stride, int row, int column, T value) {
  if (column < row) matrix[row * row_stride + column] = value;
  if (column <= row) matrix[column * row_stride + row] = image_of(value, column == row);
}

}  // namespace jax_gemm
