// Multiplies a run of float32, float64 or complex matrices on Hopper's float64 tensor cores. They
// are IEEE-exact, and need a fraction of the instructions and shared-memory reads of register tiles.
#pragma once

#include "tiny/lane_order.cuh"

namespace jax_gemm {

// Config::Tiles: kBlockedRows, kBlockedColumns, kBlockedDepth, and kRowWarps and kColumnWarps, the
// warps that share a matrix.
template <class Config>
class DoubleTiles {
 public:
  template <class A, class B, class C>
  static void multiply(const A& a, const B& b, const C& c, int count) {
    constexpr u32 kPerMatrix = Tiles::kRowWarps * Tiles::kColumnWarps;
    const int group = threadIdx.x % 32 / 4;
    const int member = threadIdx.x % 4;
#pragma unroll 1
    for (u32 item = threadIdx.x / 32; item < count * kPerMatrix; item += Config::kThreads / 32) {
      const int matrix = item / kPerMatrix;
      const int row_slot = item % kPerMatrix / Tiles::kColumnWarps * kRowSlots;
      const int column_slot = item % Tiles::kColumnWarps * kColumnSlots;

      double sums[kRowSlots / kSlotsAnMma][kColumnSlots][4] = {};
#pragma unroll
      for (int step = 0; step < Depth::kSlots; ++step) {
        Wide left[kRowSlots], right[kColumnSlots];
        load<Rows>(left, a, matrix, group, row_slot, member, step);
        load<Columns>(right, b, matrix, group, column_slot, member, step);
#pragma unroll
        for (int i = 0; i < kRowSlots; i += kSlotsAnMma) {
#pragma unroll
          for (int j = 0; j < kColumnSlots; ++j) mma(sums[i / kSlotsAnMma][j], left + i, right[j]);
        }
      }

#pragma unroll
      for (int i = 0; i < kRowSlots; ++i) {
#pragma unroll
        for (int pair = 0; pair < 2 * kColumnSlots; ++pair) {
          const int lane = 2 * member + pair % 2;
          const int slot = column_slot + pair / 2;
          const double* held = sums[i / kSlotsAnMma][pair / 2] + i % kSlotsAnMma * 2 + pair % 2;
          if (Rows::exists(group, row_slot + i) && Columns::exists(lane, slot)) {
            *c.at(matrix, Rows::index(group, row_slot + i), Columns::index(lane, slot)) =
                rounded(held);
          }
        }
      }
    }
  }

 private:
  using Tiles = typename Config::Tiles;
  using T = typename Config::In;
  using Rows = LaneOrder<Config::kM, 8, 1, Tiles::kBlockedRows>;
  using Columns = LaneOrder<Config::kN, 8, 1, Tiles::kBlockedColumns>;
  using Depth = LaneOrder<Config::kK, 4, 1, Tiles::kBlockedDepth>;

  static double to_double(double value) { return value; }
  template <class Part>
  static Complex<double> to_double(Complex<Part> value) {
    return {value.re, value.im};
  }
  using Wide = decltype(to_double(T{}));
  static constexpr bool kComplex = !kSame<Wide, double>;

  // An mma has 16 rows: two slots of real rows, or the real and imaginary parts of one.
  static constexpr int kSlotsAnMma = kComplex ? 1 : 2;
  static constexpr int kRowSlots =
      ceil_div(Rows::kSlots, Tiles::kRowWarps * kSlotsAnMma) * kSlotsAnMma;
  static constexpr int kColumnSlots = ceil_div(Columns::kSlots, Tiles::kColumnWarps);

  // Rows past the edge repeat the last, and are dropped. Steps of k past it must be zero.
  template <class Side, int kCount, class Operand>
  static void load(Wide (&values)[kCount], const Operand& operand, int matrix, int group,
                   int first_slot, int member, int step) {
#pragma unroll
    for (int slot = 0; slot < kCount; ++slot) {
      const T* address = operand.element(matrix, Side::clamped(group, first_slot + slot),
                                         Depth::index(member, step));
      values[slot] = to_double(Depth::exists(member, step) ? *address : T{});
    }
  }

  static T rounded(const double* sums) {
    if constexpr (kComplex) {
      using Part = decltype(T::re);
      return {static_cast<Part>(sums[0]), static_cast<Part>(sums[2])};
    } else {
      return static_cast<T>(sums[0]);
    }
  }

  static void mma(double (&d)[4], const double* a, double b) {
    asm volatile(
        "mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 "
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
        : "d"(a[0]), "d"(a[1]), "d"(b));
  }

  // The real product [re, -im; im, re] [re; im].
  static void mma(double (&d)[4], const Complex<double>* a, Complex<double> b) {
    // Flipping the sign as an integer keeps the float64 pipe free.
    const double minus_im = __longlong_as_double(__double_as_longlong(a->im) ^ u64{1} << 63);
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %4}, {%7, %8}, {%0, %1, %2, %3};"
        : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
        : "d"(a->re), "d"(a->im), "d"(minus_im), "d"(b.re), "d"(b.im));
  }
};

}  // namespace jax_gemm
