// Turns a warp's strip, 16x64 sums of a real product, into elements of the result, and stores them.
// A complex row or column counts as two real ones. Four lanes fill a sector, so nothing is staged.
#pragma once

#include "common/batch.cuh"
#include "common/epilogue.cuh"
#include "common/mirror.cuh"
#include "loops/geometry.cuh"

namespace jax_gemm {

// Config: Element (of the product), A and B with kComplex and kConjugated, kGram, kAlignedPairs
// (neighbouring columns can be stored together), and what Epilogue asks for.
template <class Config>
class StripWriter {
  using Out = typename Config::Out;
  using Sum = typename Geometry<Config>::Sum;
  static constexpr bool kComplexA = Config::A::kComplex, kComplexB = Config::B::kComplex;
  using Element = typename Config::Element;
  // A thread's elements, for each 8 columns of the strip.
  static constexpr int kRows = kComplexA ? 1 : 2, kWidth = kComplexB ? 1 : 2;
  static constexpr int kGroups = 8, kGroupColumns = 4 * kWidth;

 public:
  StripWriter(Out* data, const EpilogueBuffers& extras, const Axis& m, const Axis& n)
      : data_(data), epilogue_(extras), m_(m), n_(n) {}

  // `matrix` is an offset into the result, and `row` and `column` count lines. `wanted` has a bit
  // for each of the thread's elements.
  void write(i64 matrix, int row, int column, const Sum* sums, u32 wanted) const {
    const int lane = lane_index();
    row = kComplexA ? (row + lane / 4) / 2 + 4 * holds_imaginary_rows() : row + lane / 4;
    column = column / 2 * kWidth + lane % 4 * kWidth;
    const i64 corner = matrix + row * m_.c + column * n_.c;
    const int rows_left = m_.size - row, columns_left = n_.size - column;
    // `at` counts the thread's elements.
    const auto down = [](int at) { return at / kWidth % kRows * 8; };
    const auto across = [](int at) { return at / (kRows * kWidth) * kGroupColumns + at % kWidth; };
    const auto offset = [&](int at) {
      return corner + down(at) * m_.c +
             across(at) * (Config::kAlignedPairs || Config::kGram ? 1 : n_.c);
    };
    const auto is_wanted = [&](int at) {
      return down(at) < rows_left && across(at) < columns_left && wanted >> at & 1;
    };
    const auto for_each_access = [&](auto visit) {
#pragma unroll
      for (int at = 0; at < kGroups * kRows * kWidth; at += Config::kAlignedPairs ? kWidth : 1) {
        if (is_wanted(at)) visit(at, down(at), across(at), offset(at));
      }
    };
    using Access = Vector<Out, Config::kAlignedPairs ? kWidth : 1>;
    constexpr int kCount = sizeof(Access) / sizeof(Out);

    // The result may be the addend, so the loads would otherwise each wait for a store.
    Access values[kGroups * kRows * kWidth / kCount] = {};
    if (Epilogue::kHasAddend) {
      for_each_access([&](int at, int, int, i64 offset) {
        values[at / kCount] = *reinterpret_cast<const Access*>(epilogue_.addend() + offset);
      });
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      Element elements[kRows * kWidth];
      assemble(sums + 4 * group, elements);
#pragma unroll
      for (int own = 0; own < kRows * kWidth; ++own) {
        const int at = group * kRows * kWidth + own;
        Out& value = values[at / kCount].at[at % kCount];
        value = narrow<Out>(epilogue_(elements[own], value, offset(at), is_wanted(at)));
      }
    }
    [[maybe_unused]] Out* image = data_ + matrix + column * m_.c + row;
    for_each_access([&](int at, int down, int across, i64 offset) {
      if constexpr (Config::kGram) {
        static_assert(!Config::kGram || kCount == 1);
        store_mirrored(data_ + offset, image + across * m_.c + down, row - column + down - across,
                       values[at].at[0]);
      } else {
        store_whole(reinterpret_cast<Access*>(data_ + offset), values[at / kCount]);
      }
    });
  }

 private:
  static bool holds_imaginary_rows() { return lane_index() / 4 % 2; }

  template <bool kConjugated>
  static Sum imaginary(Sum value) {
    return kConjugated ? -value : value;
  }

  // From two columns of row lane / 4, and the same two of the row 8 further down.
  template <class Each>
  static void assemble(const Sum* sums, Each (&elements)[kRows * kWidth]) {
    constexpr bool kBarA = Config::A::kConjugated, kBarB = Config::B::kConjugated;
    if constexpr (kComplexA) {
      // The lane with the real rows takes the upper pair of rows, and its partner the lower.
      const bool lower = holds_imaginary_rows();
      Sum re[2], im[2];
#pragma unroll
      for (int at = 0; at < 2; ++at) {
        const Sum received = __shfl_xor_sync(~0u, lower ? sums[at] : sums[at + 2], 4);
        re[at] = lower ? received : sums[at];
        im[at] = imaginary<kBarA>(lower ? sums[at + 2] : received);
      }
      if constexpr (kComplexB) {
        elements[0] = {re[0] - imaginary<kBarB>(im[1]), imaginary<kBarB>(re[1]) + im[0]};
      } else {
        elements[0] = {re[0], im[0]};
        elements[1] = {re[1], im[1]};
      }
    } else if constexpr (kComplexB) {
      elements[0] = {sums[0], imaginary<kBarB>(sums[1])};
      elements[1] = {sums[2], imaginary<kBarB>(sums[3])};
    } else {
#pragma unroll
      for (int at = 0; at < 4; ++at) elements[at] = sums[at];
    }
  }

  Out* data_;
  Epilogue epilogue_;
  const Axis &m_, &n_;
};

}  // namespace jax_gemm
