// Reads one step of a narrow b from a stage, and widens it into a warp's fragments.
#pragma once

#include "common/half_mma.cuh"
#include "common/shared_memory.cuh"
#include "loops/geometry.cuh"
#include "loops/widening.cuh"

namespace jax_gemm {

// A lane takes two terms of a column at a time: neighbours, or for TF32 four apart.
//
// If b is contiguous along its columns, ldmatrix gives a lane a run of them, and each column of the
// run goes to an instruction of its own. The sums are then out of order, as `column_of` tells.
// The mma loop mends that with `put_in_order`.
template <class Config>
class WideningReader {
  using Shape = Geometry<Config>;
  using Panel = typename Shape::BPanel;
  using Narrow = typename Config::BNarrow;
  using Factor = typename Narrow::Factor;
  using FactorPanel = typename Shape::FactorPanel;

  static constexpr bool kIsTf32 = kSame<typename Config::In, float>;
  static constexpr int kPairs = kIsTf32 ? 1 : 2, kStepDepth = 8 * kPairs;
  static constexpr int kWidth = Shape::kSpread * Shape::kWidth;  // a warp's columns of each b

 public:
  static constexpr int kColumns = Shape::kProducts * kWidth;
  static constexpr int kRun = Panel::kKMajor ? 1 : 16 / Narrow::kBits, kSpan = 8 * kRun;

  // `first` is the warp's first column in the tile's b.
  explicit WideningReader(int first) : first_(first) {
    const int lane = lane_index(), column = first + column_of(0) % kWidth;
    const int k = kIsTf32 ? lane % 4 : lane % 4 * 2;
    if constexpr (Panel::kKMajor) {
      own_codes_ = Panel::offset(column, kIsTf32 && Narrow::kBits == 4 ? 0 : Panel::bytes_of(k));
    } else {
      const int line = kIsTf32 ? lane % 8 / 2 + lane % 2 * 4 : lane % 16;
      own_codes_ = first / Panel::kOuter * Panel::kBytes +
                   Panel::offset(line, Panel::bytes_of(first % Panel::kOuter / kSpan * kSpan));
    }
    own_factors_ = FactorPanel::offset(column, FactorPanel::kGroupsK ? 0 : k) +
                   takes_second() * FactorPanel::kBytes;
  }

  // A block's steps must be read in turn, as later ones reuse the factors of earlier ones.
  void read(u32 (&words)[kColumns / 16][4], u32 stage, int step) {
#pragma unroll
    for (int first = 0; first < kColumns; first += kSpan) {
      const int product = first / kWidth, column = first % kWidth;
      u32 codes[kPairs];
      read_codes(codes, stage + Shape::kBStart + product * Shape::kBBytes, column, step);
      if constexpr (kHalvesSpans) take_second(codes, stage, step);
      if constexpr (Narrow::kFactors > 0) read_factors(stage, first, step * kStepDepth);
#pragma unroll
      for (int at = 0; at < kRun * kPairs; ++at) {
        const int in_run = at / kPairs, pair = at % kPairs, fragment = first / 8 + in_run;
        const auto weights = widened<typename Config::In>(
            codes[pair], in_run * Narrow::kBits, factors_[FactorPanel::kGroupsK ? fragment : pair]);
        u32* target = words[fragment / 2] + fragment % 2 * 2;
        if constexpr (kIsTf32) {
          target[0] = __float_as_uint(weights.at[0]);
          target[1] = __float_as_uint(weights.at[1]);
        } else {
          target[pair] = weights;
        }
      }
    }
  }

  // Among the warp's kColumns, the one that this lane gives to a fragment.
  int column_of(int fragment) const {
    const u32 run = lane_index() / 4 ^ (kHalvesSpans ? first_ % kSpan / kRun : 0);
    return fragment / kRun * kSpan + run * kRun + fragment % kRun;
  }

  // Of each span, the four lanes of a row hold two runs each, and want two of every eight columns.
  static void put_in_order(typename Shape::SlabSums& sums) {
    if constexpr (kRun > 1) {
      const int lane = lane_index() % 4;
      typename Shape::SlabSums ordered;
#pragma unroll
      for (int at = 0; at < kColumns / 2; ++at) {
        const int span = at / (4 * kRun), fragment = at / 4 % kRun, half = at / 2 % 2;
        const int holder = (4 * fragment + lane) / kRun;
#pragma unroll
        for (int pair = 0; pair < kRun; ++pair) {
          const int place = 2 * pair + at % 2;  // in the holder's two runs
          const float held = sums[4 * (span * kRun + place % kRun) + 2 * half + place / kRun];
          const float fetched = __shfl_sync(~0u, held, holder, 4);
          if (pair == 0 || pair == lane % kRun) ordered[at] = fetched;
        }
      }
#pragma unroll
      for (int at = 0; at < kColumns / 2; ++at) sums[at] = ordered[at];
    }
  }

 private:
  // A gated warp that is narrower than a span takes half of one from each b. The lanes that hold
  // the other half, which is a neighbouring warp's, take the second b.
  static constexpr bool kHalvesSpans = kWidth < kSpan;

  bool takes_second() const { return kHalvesSpans && column_of(0) >= kWidth; }

  void take_second(u32 (&codes)[kPairs], u32 stage, int step) const {
    u32 second[kPairs];
    read_codes(second, stage + Shape::kBStart + Shape::kBBytes, 0, step);
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      const u32 fetched = __shfl_xor_sync(~0u, second[pair], 16);
      if (takes_second()) codes[pair] = fetched;
    }
  }

  // Each word has the two terms' codes at the start of its halves.
  void read_codes(u32 (&codes)[kPairs], u32 panel, int column, int step) const {
    const auto at = [&](int k) {
      return panel + Panel::moved(own_codes_, column, Panel::bytes_of(step * kStepDepth + k));
    };
    if constexpr (!Panel::kKMajor) {
      load_transposed(codes,
                      panel + Panel::moved(own_codes_, step * kStepDepth, Panel::bytes_of(column)));
    } else if constexpr (kIsTf32 && Narrow::kBits == 4) {
      codes[0] = load_shared<u32>(at(0)) >> lane_index() % 4 * 4;
    } else if constexpr (kIsTf32) {
      codes[0] = load_shared<u8>(at(0)) | u32{load_shared<u8>(at(4))} << 16;
    } else {
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        codes[pair] = Narrow::kBits == 4 ? load_shared<u8>(at(8 * pair)) * 0x1001u
                                         : __byte_perm(load_shared<u16>(at(8 * pair)), 0, 0x0100);
      }
    }
  }

  void read_factors(u32 stage, int first, int k) {
    const int product = first / kWidth, column = first % kWidth;
    if ((FactorPanel::kGroupsK ? k : column) % FactorPanel::kShared) return;
#pragma unroll
    for (int kind = 0; kind < Narrow::kFactors; ++kind) {
      const u32 address = stage + Shape::factor_start(product, kind) + own_factors_ +
                          FactorPanel::offset(column, k);
      const auto kept = [&](int at) -> auto& {
        return kind ? factors_[at].zero_points : factors_[at].scales;
      };
      if constexpr (FactorPanel::kGroupsK) {
        const auto run = load_shared<Vector<Factor, kRun>>(address);
#pragma unroll
        for (int at = 0; at < kRun; ++at) kept(first / 8 + at) = {run.at[at], run.at[at]};
      } else if constexpr (kIsTf32) {
        kept(0) = {load_shared<float>(address), load_shared<float>(address + 4 * sizeof(float))};
      } else {
#pragma unroll
        for (int pair = 0; pair < kPairs; ++pair) {
          kept(pair) = load_shared<Vector<Factor, 2>>(address + 8 * pair * sizeof(Factor));
        }
      }
    }
  }

  u32 first_, own_codes_, own_factors_;
  Factors<Narrow> factors_[FactorPanel::kGroupsK ? kColumns / 8 : kPairs] = {};
};

}  // namespace jax_gemm
