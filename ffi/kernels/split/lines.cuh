// What the passes of a split product tell each other.
//
// A line is a row of a or a column of b. A complex one counts as two, its real and then its
// imaginary part, so that a complex product is a real one of twice the rows and columns.
#pragma once

#include "common/numeric.cuh"

namespace jax_gemm {

// Scaled for the fast route, a line's largest entry lies in [2^13, 2^15).
constexpr float kScaledLimit = 0x1p15f;
constexpr float kSignificant = 0x1p5f;  // a scaled entry below this is faint

constexpr int kWildExponent = 1000;

struct alignas(16) Line {
  float root;    // the line is its parts times root^2, which may itself be out of range
  float needed;  // of the scaled |a| @ |b|, to outweigh what the parts lost of the least entries
  int faint;     // the number of faint entries
  int exponent;  // of the largest entry on the slow route, or kWildExponent if that cannot hold it
};

enum class Route : u8 {
  kFast,  // float16 parts of scaled lines
  kSlow,  // one more part, in bfloat16, which has float32's range
  kIeee,  // plain float32 arithmetic
};

// A route is chosen for each strip of the real product.
constexpr int kStripRows = 16, kStripColumns = 64;

struct Verdicts {
  u32 wanted[4];  // by route: whether any strip takes it
  Route strips[1];
};

struct StripCounts {
  i64 rows, columns;  // in one matrix
};

// The fast route writes the verdicts and the others read them. With kGram there are none for the
// strips above the diagonal.
template <bool kGram>
struct StripMap {
  Verdicts& verdicts;
  const StripCounts& counts;

  bool has(int row, int column) const {
    const bool above = column / kStripColumns * kStripColumns > row;
    return row / kStripRows < counts.rows && column / kStripColumns < counts.columns &&
           !(kGram && above);
  }

  Route& at(u32 matrix, int row, int column) const {
    const i64 strip_row = matrix * counts.rows + row / kStripRows;
    return (&verdicts.strips[0])[strip_row * counts.columns + column / kStripColumns];
  }

  bool takes(Route route, u32 matrix, int row, int column) const {
    return has(row, column) && at(matrix, row, column) == route;
  }

  template <int kRows, int kColumns>
  bool any_takes(Route route, u32 matrix, int row, int column) const {
    bool found = false;
#pragma unroll 2
    for (int down = 0; down < kRows; down += kStripRows) {
#pragma unroll
      for (int across = 0; across < kColumns; across += kStripColumns) {
        found |= takes(route, matrix, row + down, column + across);
      }
    }
    return found;
  }
};

inline bool is_wanted(const Verdicts& verdicts, Route route) {
  return verdicts.wanted[static_cast<int>(route)];
}

}  // namespace jax_gemm
