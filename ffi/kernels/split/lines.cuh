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

// If the product's rows are reduced, `root` holds the square itself.
struct alignas(16) Line {
  float root;    // the line is its parts times root^2, which may itself be out of range
  float needed;  // of the scaled |a| @ |b|, to outweigh what the parts lost of the least entries
  int faint;     // the number of faint entries
  int exponent;  // of the largest entry on the slow route, or kWildExponent if that cannot hold it
};

// Each is a bit, since with Config::kBatchInvariant the elements of a strip may take several.
enum class Route : u8 {
  kFast = 0,  // float16 parts of scaled lines
  kSlow = 1,  // one more part, in bfloat16, which has float32's range
  kIeee = 2,  // plain float32 arithmetic
};

// A route is chosen for each strip of the real product.
constexpr int kStripRows = 16, kStripColumns = 64;

// Where in its strip a lane's sum number `at` lies, and back.
inline int row_of(int lane, int at) { return lane / 4 + at / 2 % 2 * 8; }
inline int column_of(int lane, int at) { return at / 4 * 8 + lane % 4 * 2 + at % 2; }
inline int lane_of(int row, int column) { return row % 8 * 4 + column % 8 / 2; }
inline int sum_of(int row, int column) {
  return column % kStripColumns / 8 * 4 + row / 8 % 2 * 2 + column % 2;
}

struct Verdicts {
  u32 wanted[4];  // by route: whether any strip takes it
  Route strips[1];
};

struct StripCounts {
  i64 rows, columns;  // in one matrix
  i64 choices;        // the bytes from the start of the verdicts to the Choices, if there are any
};

// For one thread of a strip, a bit for each of its sums.
struct alignas(8) Choices {
  u32 slow, ieee;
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
    return (&verdicts.strips[0])[number(matrix, row, column)];
  }

  // Written only for a strip that has elements off the fast route.
  Choices& choices(u32 matrix, int row, int column, int lane) const {
    Choices* all = reinterpret_cast<Choices*>(reinterpret_cast<u8*>(&verdicts) + counts.choices);
    return all[number(matrix, row, column) * 32 + lane];
  }

  i64 number(u32 matrix, int row, int column) const {
    return (matrix * counts.rows + row / kStripRows) * counts.columns + column / kStripColumns;
  }

  // Whether the strip with this element does. Not for the fast route.
  bool takes(Route route, u32 matrix, int row, int column) const {
    return has(row, column) && static_cast<u8>(at(matrix, row, column)) & static_cast<u8>(route);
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
