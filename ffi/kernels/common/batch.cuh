// Finds the operands of each matrix of a result: by strides, or by indices on the device.
#pragma once

#include "common/numeric.cuh"

namespace jax_gemm {

struct Axis {
  i64 size, a, b, c;  // strides are in elements
};

struct Offsets {
  i64 a, b, c;
};

// Where a flat index over the first kCount axes, outermost first, lies in each buffer.
template <int kCount, class Index>
Offsets locate(const Axis* axes, Index index) {
  Offsets at{};
#pragma unroll
  for (int depth = kCount - 1; depth >= 0; --depth) {
    const Axis axis = axes[depth];
    const Index size = axis.size;
    const i64 step = depth == 0 ? index : index % size;
    index /= size;
    at = {at.a + step * axis.a, at.b + step * axis.b, at.c + step * axis.c};
  }
  return at;
}

// Pair i multiplies matrix a[i] by matrix b[i], all in range. Matrix j of the result is pair j, or
// with `starts` the sum of the pairs from starts[j] up to starts[j + 1]. In a ragged product
// `starts` rise and count rows, and row i is read from row a[i] of a. If groups are summed, it is
// read from row b[i] of b, and otherwise stored to row b[i] of the result. Null where absent.
struct Indices {
  const int* a;
  const int* b;
  const int* starts;
};

// The pairs that one matrix of the result sums. Config: kBatchAxes, kIndexed, kSumsPairs.
template <class Config>
class Pairs {
  static_assert(!Config::kIndexed || Config::kBatchAxes == 1);

 public:
  template <class Index>
  Pairs(const Axis* batch, const Indices& indices, Index matrix) : indices_(indices) {
    if constexpr (Config::kIndexed) {
      at_ = {batch->a, batch->b, static_cast<i64>(matrix) * batch->c};
      first_ = Config::kSumsPairs ? indices.starts[matrix] : matrix;
      if constexpr (Config::kSumsPairs) count_ = indices.starts[matrix + 1] - first_;
    } else {
      at_ = locate<Config::kBatchAxes>(batch, matrix);
    }
  }

  int count() const { return count_; }
  i64 a(int pair) const { return Config::kIndexed ? at_.a * indices_.a[first_ + pair] : at_.a; }
  i64 b(int pair) const { return Config::kIndexed ? at_.b * indices_.b[first_ + pair] : at_.b; }
  i64 c() const { return at_.c; }

 private:
  const Indices& indices_;
  Offsets at_;  // with indices, the strides of a and b
  int first_ = 0, count_ = 1;
};

}  // namespace jax_gemm
