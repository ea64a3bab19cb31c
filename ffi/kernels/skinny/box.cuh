// A box is the part of a buffer that one tile touches. It has the same order of axes in shared
// memory as in the buffer, so that it moves in wide, coalesced pieces whatever role each axis has.
#pragma once

#include "common/shared_memory.cuh"

namespace jax_gemm {

enum Limit { kNoLimit = -1, kRowsLeft, kColumnsLeft, kDepthLeft };
using Limits = int[3];

struct BoxPlace {
  i64 global;
  int shared;
  bool inside;
};

// For each axis, innermost first: its extent, its stride in shared memory, its Limit, and the steps
// along it that make one of that limit's.
template <int...>
struct BoxAxes {
  static constexpr int kRank = 0, kElements = 1;
  static BoxPlace place(u32, const i64*, const Limits&) { return {0, 0, true}; }
  static bool is_whole(const Limits&) { return true; }
};

template <int kExtent, int kStride, int kLimit, int kUnit, int... kOuter>
struct BoxAxes<kExtent, kStride, kLimit, kUnit, kOuter...> {
  using Outer = BoxAxes<kOuter...>;
  static constexpr int kRank = 1 + Outer::kRank, kElements = kExtent * Outer::kElements;

  static BoxPlace place(u32 index, const i64* strides, const Limits& left) {
    const u32 step = kRank > 1 ? index % kExtent : index;
    const BoxPlace rest = Outer::place(index / kExtent, strides + 1, left);
    return {rest.global + step * strides[0], rest.shared + static_cast<int>(step) * kStride,
            rest.inside && reaches(left, step + 1)};
  }

  static bool is_whole(const Limits& left) {
    return reaches(left, kExtent) && Outer::is_whole(left);
  }

 private:
  static bool reaches(const Limits& left, int count) {
    if constexpr (kLimit == kNoLimit) {
      return true;
    } else {
      return count <= left[kLimit] * kUnit;
    }
  }
};

template <int kValue>
struct Width {
  static constexpr int kElements = kValue;
};

template <class Dimensions, int kThreads, int kVector, class Visit>
void visit_pieces(const i64* strides, const Limits& left, Visit visit) {
  constexpr int kPieces = Dimensions::kElements / kVector;
#pragma unroll 8
  for (int first = 0; first < kPieces; first += kThreads) {
    const u32 piece = first + threadIdx.x;
    if (kPieces % kThreads == 0 || piece < kPieces) {
      visit(Width<kVector>{}, Dimensions::place(piece * kVector, strides, left));
    }
  }
}

// Shares a box among the threads. Box: Dimensions, kVector (the elements in a piece), and
// kEdgeVector (the same for a box that overhangs its buffer, where no piece may cross the edge).
template <class Box, int kThreads, class Visit>
void for_each_piece(const i64* strides, const Limits& left, Visit visit) {
  using Dimensions = typename Box::Dimensions;
  if (Box::kEdgeVector == Box::kVector || Dimensions::is_whole(left)) {
    visit_pieces<Dimensions, kThreads, Box::kVector>(strides, left, visit);
  } else {
    visit_pieces<Dimensions, kThreads, Box::kEdgeVector>(strides, left, visit);
  }
}

// Starts copying a box to shared memory, with zeros past the buffer's edges.
template <class Box, int kThreads, class T>
void fetch_box(T* shared, const T* global, const i64* strides, const Limits& left) {
  for_each_piece<Box, kThreads>(strides, left, [&](auto width, BoxPlace at) {
    using Piece = Vector<T, width.kElements>;
    copy_async_or_zero(reinterpret_cast<Piece*>(shared + at.shared),
                       reinterpret_cast<const Piece*>(global + (at.inside ? at.global : 0)),
                       at.inside);
  });
}

}  // namespace jax_gemm
