// Rows of 128 elements in shared memory, where no bank conflict meets a warp that takes neighbours
// in a row, or every fourth one, or a column.
#pragma once

namespace jax_gemm {

constexpr int kStagedColumns = 128;

template <class T, int kRows>
class StagedRows {
 public:
  T& at(int row, int column) { return data_[row][column % 4 * kQuarter + column / 4]; }

 private:
  static constexpr int kQuarter = kStagedColumns / 4 + 32 / sizeof(T);
  T data_[kRows][4 * kQuarter + 1];
};

}  // namespace jax_gemm
