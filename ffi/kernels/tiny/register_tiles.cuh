// Multiplies a run with ordinary arithmetic: each thread sums one tile of one matrix in registers.
#pragma once

#include "common/numeric.cuh"

namespace jax_gemm {

// How the rows or columns of a matrix are dealt to kThreads threads: kVector at a time, in turn,
// so that neighbouring threads touch neighbouring banks.
template <int kSize, int kThreads, int kVector_>
struct Deal {
  static constexpr int kVector = kVector_;
  static constexpr int kPerThread = ceil_div(kSize / kVector, kThreads) * kVector;
  static_assert(kSize % kVector == 0);

  // `slot` counts a thread's own elements, and is a multiple of kVector.
  static int index(int thread, int slot) { return slot * kThreads + thread * kVector; }
  static bool exists(int thread, int slot) {
    return index(kThreads - 1, slot) < kSize || index(thread, slot) < kSize;
  }
  // A slot past the edge reads the last vector again, and its sums are dropped.
  static int clamped(int thread, int slot) {
    return exists(thread, slot) ? index(thread, slot) : kSize - kVector;
  }
};

// Config::Tiles: kRowThreads, kColumnThreads, kRowVector, kColumnVector, kDepthVector.
template <class Config>
class RegisterTiles {
 public:
  template <class A, class B, class C>
  static void multiply(const A& a, const B& b, const C& c, int count) {
    constexpr u32 kPerMatrix = Tiles::kRowThreads * Tiles::kColumnThreads;
#pragma unroll 1
    for (u32 item = threadIdx.x; item < count * kPerMatrix; item += Config::kThreads) {
      const int matrix = item / kPerMatrix;
      const int row_thread = item % kPerMatrix / Tiles::kColumnThreads;
      const int column_thread = item % Tiles::kColumnThreads;

      Sum sums[Rows::kPerThread][Columns::kPerThread] = {};
#pragma unroll kUnroll
      for (int k = 0; k < Config::kK; k += kDepth) {
        Sum left[Rows::kPerThread][kDepth], right[Columns::kPerThread][kDepth];
        load<Rows>(left, a, matrix, row_thread, k);
        load<Columns>(right, b, matrix, column_thread, k);
#pragma unroll
        for (int step = 0; step < kDepth; ++step) {
#pragma unroll
          for (int i = 0; i < Rows::kPerThread; ++i) {
#pragma unroll
            for (int j = 0; j < Columns::kPerThread; ++j) {
              sums[i][j] = multiply_add(left[i][step], right[j][step], sums[i][j]);
            }
          }
        }
      }
      store(sums, c, matrix, row_thread, column_thread);
    }
  }

 private:
  using Tiles = typename Config::Tiles;
  using In = typename Config::In;
  using Out = typename Config::Out;
  using Sum = SumOf<In>;
  using Rows = Deal<Config::kM, Tiles::kRowThreads, Tiles::kRowVector>;
  using Columns = Deal<Config::kN, Tiles::kColumnThreads, Tiles::kColumnVector>;
  static constexpr int kDepth = Tiles::kDepthVector;
  // Enough steps to hide the loads. Unrolling a long sum whole only costs registers.
  static constexpr int kUnroll = Config::kK <= 8 ? Config::kK : ceil_div(4, kDepth);

  template <class Side, class Operand>
  static void load(Sum (&values)[Side::kPerThread][kDepth], const Operand& operand, int matrix,
                   int thread, int k) {
#pragma unroll
    for (int slot = 0; slot < Side::kPerThread; slot += Side::kVector) {
      const int outer = Side::clamped(thread, slot);
      constexpr int kLoads = Operand::kKMajor ? Side::kVector : kDepth;
      constexpr int kWidth = Operand::kKMajor ? kDepth : Side::kVector;
#pragma unroll
      for (int line = 0; line < kLoads; ++line) {
        const auto vector = *reinterpret_cast<const Vector<In, kWidth>*>(
            Operand::kKMajor ? operand.element(matrix, outer + line, k)
                             : operand.element(matrix, outer, k + line));
#pragma unroll
        for (int lane = 0; lane < kWidth; ++lane) {
          (Operand::kKMajor ? values[slot + line][lane] : values[slot + lane][line]) =
              conjugate_if<Operand::kConjugated>(widen(vector.at[lane]));
        }
      }
    }
  }

  template <class C>
  static void store(const Sum (&sums)[Rows::kPerThread][Columns::kPerThread], const C& c,
                    int matrix, int row_thread, int column_thread) {
#pragma unroll
    for (int i = 0; i < Rows::kPerThread; ++i) {
      const int row_slot = i - i % Rows::kVector;
      const int row = Rows::index(row_thread, row_slot) + i % Rows::kVector;
#pragma unroll
      for (int j = 0; j < Columns::kPerThread; j += Columns::kVector) {
        if (!Rows::exists(row_thread, row_slot) || !Columns::exists(column_thread, j)) continue;
        const int column = Columns::index(column_thread, j);
        auto* slot = reinterpret_cast<Vector<Out, Columns::kVector>*>(c.at(matrix, row, column));
        auto vector = *slot;
#pragma unroll
        for (int lane = 0; lane < Columns::kVector; ++lane) {
          vector.at[lane] = narrow<Out>(
              c.finished(sums[i][j + lane], vector.at[lane], matrix, row, column + lane));
        }
        *slot = vector;
      }
    }
  }
};

}  // namespace jax_gemm
