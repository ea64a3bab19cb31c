// Has a store write each result of the epilogue, which is computed only as it is staged: the
// largest tiles leave no registers for a second copy of the sums.
//
// Config: kEvenColumns, and what hold_operands asks for.
#pragma once

#include "common/epilogue.cuh"
#include "loops/held_operands.cuh"

namespace jax_gemm {

// A thread's elements of one result, in a warp's rows. No operand is wider than a sum.
template <int kNumber_>
class SlabValues {
  using Shape = Geometry<Config>;
  using Word = Shape::SumBits;

 public:
  static constexpr int kNumber = kNumber_;
  using Out = typename Result<kNumber>::Stored;

  // Some neighbouring columns, indexed as the sums are. What they need is loaded all at once.
  template <int kColumns>
  struct Stretch {
    const SlabValues& slab;
    int column;
    Word pairs[Config::kOperands ? Config::kOperands : 1][kColumns / 4][2];

    __forceinline__ auto operator[](int at) const { return of<Result<kNumber>>(at); }

    template <class Formula>
    __forceinline__ auto of(int at) const {
      const auto read = [&]<int kOperand>(Number<kOperand>) {
        using Stored = typename Operand<kOperand>::Stored;
        if constexpr (Operand<kOperand>::kScalar) {
          return load_constant(slab.buffers_.template operand<kOperand>());
        } else {
          const Word* pair = pairs[kOperand][Operand<kOperand>::kRow ? at / 4 * 2 : at / 2];
          const Word bits = sizeof(Stored) == 2 ? pair[0] >> at % 2 * 16 : pair[at % 2];
          return __builtin_bit_cast(Vector<Stored, sizeof(Word) / sizeof(Stored)>, bits).at[0];
        }
      };
      const auto* sum = slab.sums_ + column / 2 + at;
      return Formula::of(sum[0], sum[Config::kGated * Shape::kWidth / 2], read);
    }
  };

  SlabValues(const EpilogueBuffers& buffers, const StridedResult& layout, const Tile& tile, int row,
             const Shape::Sum* sums, const u8* held = nullptr)
      : buffers_(buffers),
        sums_(sums),
        held_(held),
        first_column_(tile.column + lane_index() % 4 * 2) {
    columns_left_ = static_cast<int>(layout.columns) - first_column_;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = min(row + lane_index() / 4 + 8 * half, static_cast<int>(layout.rows) - 1);
      row_offsets_[half] = layout.offset<Config::kBatchAxes>(tile.batch, own, 0);
    }
  }

  // With kMayEnd they may reach past the last column, where operands give zeros.
  template <int kColumns, bool kMayEnd = true>
  __forceinline__ Stretch<kColumns> from(int column) const {
    Stretch<kColumns> stretch{*this, column};
    for_each_number<Config::kOperands>([&]<int kOperand>(Number<kOperand>) {
      if constexpr (!Operand<kOperand>::kScalar) {
#pragma unroll
        for (int pair = 0; pair < kColumns / 4; ++pair) {
          load_pair<kOperand, kMayEnd>(stretch.pairs[kOperand][pair], pair % 2,
                                       column + pair / 2 * 8);
        }
      }
    });
    return stretch;
  }

 private:
  template <int kOperand, bool kMayEnd>
  __forceinline__ void load_pair(Word (&words)[2], int half, int column) const {
    using Own = Operand<kOperand>;
    using Stored = typename Own::Stored;
    const Stored* address = Own::kRow ? buffers_.template operand<kOperand>()
                                      : buffers_.template operand_at<kOperand>(row_offsets_[half]);
    address += Own::kColumnStride * first_column_;
    constexpr bool kIsHeld = kHeldBytes<Config, kOperand> > 0, kChecks = kMayEnd && !kIsHeld;
    if constexpr (kIsHeld) {
      address = reinterpret_cast<const Stored*>(held_ + kHeldStart<Config, kOperand>) +
                (Own::kRow ? lane_index() % 4 * 2 : lane_index() / 4 + 8 * half);
    }
    address += Own::kColumnStride * column;
    const bool is_inside = !kChecks || column < columns_left_;
    const auto bits = [&](int step) -> Word {
      if (kChecks && Own::kColumnStride && column + step >= columns_left_) return 0;
      const Stored* own = address + step * Own::kColumnStride;
      if constexpr (sizeof(Stored) == 1) return *reinterpret_cast<const u8*>(own);
      if constexpr (sizeof(Stored) == 2) return *reinterpret_cast<const u16*>(own);
      if constexpr (sizeof(Stored) == 8) return *reinterpret_cast<const u64*>(own);
      return *reinterpret_cast<const u32*>(own);
    };
    constexpr bool kIsWhole = Config::kEvenColumns || (Own::kRow && !kChecks);
    constexpr bool kTogether = kIsWhole && Own::kColumnStride;
    if constexpr (kTogether && sizeof(Stored) == 2) {
      words[0] = is_inside ? *reinterpret_cast<const u32*>(address) : 0;
    } else if constexpr (kTogether && sizeof(Stored) == 4) {
      const u64 both = is_inside ? *reinterpret_cast<const u64*>(address) : 0;
      words[0] = both;
      words[1] = both >> 32;
    } else if constexpr (sizeof(Stored) == 2) {
      words[0] = bits(0) | bits(1) << 16;
    } else {
      words[0] = bits(0);
      words[1] = bits(1);
    }
  }

  const EpilogueBuffers& buffers_;
  const Shape::Sum* sums_;
  const u8* held_;
  int first_column_, columns_left_;
  i64 row_offsets_[2];  // rows past the edge repeat the last
};

// A Store has kWarpBytes, store(tile, row, values, scratch) and finish().
template <class Store>
class FormulaEpilogue {
 public:
  static constexpr bool kPreparesScratch = false;
  static constexpr int kWarpBytes = Store::kWarpBytes;

  FormulaEpilogue(const Store& store, const EpilogueBuffers& buffers, const StridedResult& layout)
      : store_(store), buffers_(buffers), layout_(layout) {}

  // Brings the operands' rows into L2 while the tile is being multiplied.
  void prepare(const Tile& tile, int row, u8*) const {
    row += lane_index() / 2;
    for_each_number<Config::kOperands>([&]<int kOperand>(Number<kOperand>) {
      using Own = Operand<kOperand>;
      if constexpr (Own::kColumnStride && !Own::kRow) {
        constexpr int kLineColumns = kLineBytes / sizeof(typename Own::Stored);
        if (row >= layout_.rows) return;
        const auto* start = buffers_.template operand_at<kOperand>(
            layout_.offset<Config::kBatchAxes>(tile.batch, row, 0));
        const int end = min(tile.column + Geometry<Config>::kWidth, int(layout_.columns));
#pragma unroll 1
        for (int column = tile.column + lane_index() % 2 * kLineColumns; column < end;
             column += 2 * kLineColumns) {
          asm volatile("prefetch.global.L2 [%0];" ::"l"(start + column));
        }
      }
    });
  }

  __forceinline__ void store(const Tile& tile, int row, const Geometry<Config>::SlabSums& sums,
                             u8* scratch) {
    for_each_number<Config::kResults>([&]<int kNumber>(Number<kNumber>) {
      store_.store(tile, row, SlabValues<kNumber>(buffers_, layout_, tile, row, sums), scratch);
    });
  }

  void finish() { store_.finish(); }

 private:
  Store store_;
  const EpilogueBuffers& buffers_;
  const StridedResult& layout_;
};

}  // namespace jax_gemm
