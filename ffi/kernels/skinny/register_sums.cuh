// A tile's sums in ordinary arithmetic. Each thread has a patch of them, over its share of the
// depth.
#pragma once

#include "skinny/share.cuh"

namespace jax_gemm {

// Config: In, the roles M, N and K, and kUnroll. A and B have Stored, kConjugated, Outer and Depth
// (their offsets), and kOuterVector or kDepthVector, the neighbours that one read takes.
template <class Config>
class RegisterSums {
  using M = Share<typename Config::M>;
  using N = Share<typename Config::N>;
  using K = Share<typename Config::K>;
  using Sum = SumOf<typename Config::In>;
  // The shares of the depth that lie in one warp.
  static constexpr int kLanes = K::kGroupStride >= 32               ? 1
                                : K::kGroupStride * K::kGroups > 32 ? 32 / K::kGroupStride
                                                                    : K::kGroups;

 public:
  static constexpr int kCopies = K::kGroups / kLanes;

  void add(const typename Config::A::Stored* a, const typename Config::B::Stored* b) {
#pragma unroll Config::kUnroll
    for (int step = 0; step < K::kCount; step += K::kRun) {
      if (!K::exists(step)) break;
      const Fragment<typename Config::A, M> left(a, step);
      const Fragment<typename Config::B, N> right(b, step);
#pragma unroll
      for (int k = 0; k < K::kRun; ++k) {
#pragma unroll
        for (int at = 0; at < M::kCount * N::kCount; ++at) {
          sums_[at] = multiply_add(left(at / N::kCount, k), right(at % N::kCount, k), sums_[at]);
        }
      }
    }
  }

  // Into kCopies boxes, which add up to the tile.
  void spill(Sum* boxes) {
    using C = typename Config::C;
    Sum* box = boxes + K::group() / kLanes * C::kPaddedElements;
#pragma unroll
    for (int at = 0; at < M::kCount * N::kCount; ++at) {
#pragma unroll
      for (int lanes = 1; lanes < kLanes; lanes *= 2) {
        sums_[at] = sums_[at] + from_lane_xor(sums_[at], lanes * K::kGroupStride);
      }
      const int i = at / N::kCount, j = at % N::kCount;
      if (K::group() % kLanes == 0 && M::exists(i) && N::exists(j)) {
        box[M::template offset<typename C::Rows>(i) + N::template offset<typename C::Columns>(j)] =
            sums_[at];
      }
    }
  }

 private:
  // A thread's rows of a, or columns of b, over one run of the depth.
  template <class Box, class Outer>
  class Fragment {
    using Stored = typename Box::Stored;
    static constexpr int kAcross = Box::kOuterVector, kAlong = Box::kDepthVector;
    using Piece = Vector<Stored, kAcross * kAlong>;

   public:
    Fragment(const Stored* box, int step) {
      box += Box::Depth::offset(K::run_start(step));
#pragma unroll
      for (int k = 0; k < K::kRun; k += kAlong) {
#pragma unroll
        for (int own = 0; own < Outer::kCount; own += kAcross) {
          pieces_[own / kAcross][k / kAlong] = *reinterpret_cast<const Piece*>(
              box + Box::Depth::offset(u32(k)) + Outer::template offset<typename Box::Outer>(own));
        }
      }
    }

    auto operator()(int own, int k) const {
      const Stored value = pieces_[own / kAcross][k / kAlong].at[own % kAcross + k % kAlong];
      return conjugate_if<Box::kConjugated>(widen(value));
    }

   private:
    Piece pieces_[Outer::kCount / kAcross][K::kRun / kAlong];
  };

  template <class T>
  static T from_lane_xor(T value, int mask) {
    if constexpr (kIsComplex<T>) {
      return {from_lane_xor(value.re, mask), from_lane_xor(value.im, mask)};
    } else {
      return __shfl_xor_sync(~0u, value, mask);
    }
  }

  Sum sums_[M::kCount * N::kCount] = {};
};

}  // namespace jax_gemm
