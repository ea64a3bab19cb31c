// What the passes of a residue product tell each other.
//
// A line is a row of a or a column of b, and its parts are its real and its imaginary entries. A
// plane has one byte for each entry of an operand, or one sum for each element of the result.
#pragma once

#include "common/batch.cuh"

namespace jax_gemm {

// An operand as the caller stored it. Strides are in elements.
struct Source {
  i64 origin;
  i64 matrices, lines, depth;
  i64 line_stride, depth_stride;
  i64 first_short, short_depth;  // the matrices from this one on have only so many terms
  Axis batch[Config::kLoops];

  i64 start(u32 matrix) const { return origin + locate<Config::kLoops>(batch, matrix).a; }
  int depth_of(u32 matrix) const { return matrix < first_short ? depth : short_depth; }
};

// The result's axes. Along the batch, a and b count the matrices of the operands' scratch.
struct Target {
  i64 origin;
  Axis m, n;
  Axis batch[Config::kLoops];

  Offsets matrices(u32 matrix) const {
    Offsets at = locate<Config::kLoops>(batch, matrix);
    at.c += origin;
    return at;
  }
};

// One part of a line, once it is scaled.
struct alignas(16) Part {
  float top;      // at most the base-2 logarithm of its largest entry
  float deficit;  // by how much those of all but the zeros may fall short of that, in total
  float nonzeros, zeros;
  float root;  // of `nonzeros`
  float norm;  // at least its 2-norm, whether rounded or not
  float loss;  // the most that rounding moves an entry: 0 or 0.5. NaN if residues cannot hold it
  float unit;  // the logarithm of what 1 is scaled to if it has only integers, or else -inf
};

// What a pass over an operand reads and writes. Integers have neither parts nor shifts.
struct SideBuffers {
  const void* source;
  u8* planes;
  Part* parts;
  int* shifts;
};

struct PlaneStrides {
  i64 line, plane, matrix;  // in bytes
};

struct SideLayout {
  Source source;
  i64 tiles;  // what a block takes at a time
  i64 padded_depth;
  PlaneStrides strides;
};

// Which tiles of the result the guard refuses. There is a number for each that it judges, the
// refused ones first, and then a flag for each tile of the whole grid.
struct Verdicts {
  u32 refused, accepted;
  u32 tiles[1];
};

struct VerdictLayout {
  i64 judged;
  i64 most_refused;   // past that it is quicker to take the rest for refused too
  i64 rows, columns;  // of tiles, in one matrix

  bool refuses_all(const Verdicts& verdicts) const { return verdicts.refused > most_refused; }

  template <class Record>
  auto* flags(Record& verdicts) const {
    return &verdicts.tiles[0] + judged;
  }
};

// From -1022 to 1023.
inline double power_of_two(int exponent) { return __hiloint2double((1023 + exponent) << 20, 0); }

}  // namespace jax_gemm
