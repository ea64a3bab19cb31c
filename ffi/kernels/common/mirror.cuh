// Fills a Hermitian matrix from its lower triangle.
#pragma once

#include "common/numeric.cuh"

namespace jax_gemm {

// Stores an element and its mirror image, or nothing if it lies above the diagonal.
template <class T>
void store_mirrored(T* matrix, i64 row_stride, int row, int column, T value) {
  if (column > row) return;
  if constexpr (kIsComplex<T>) {
    if (column == row) value.im = 0;
  }
  matrix[row * row_stride + column] = value;
  if (column < row) matrix[column * row_stride + row] = conjugate_if<kIsComplex<T>>(value);
}

}  // namespace jax_gemm
