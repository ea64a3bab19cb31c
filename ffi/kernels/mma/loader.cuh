// Fills stages from strided operands, one block of k after another. Past any edge it gives zeros.
#pragma once

#include "mma/gathering_copier.cuh"

namespace jax_gemm {

struct OperandBuffers {
  const u8 *a, *b;
  const u8* gate;  // the second product's b, with kGated
};

struct OperandLayouts {
  i64 depth;
  OperandLayout a, b;
};

// A kernel's loader derives from this, and adds start(tile). Config has ALines and BLines, as
// PanelCopier asks.
template <class Config>
class StageLoader {
  using Shape = Geometry<Config>;

 public:
  StageLoader(const OperandBuffers& buffers, const OperandLayouts& layouts)
      : buffers_(buffers), layouts_(layouts) {}

  template <int kSlices>
  void copy(u32 stage, int slice) {
    a_.template copy<kSlices, Shape::kAPanels>(stage, layouts_.a, layouts_.a.part_stride, slice);
    const i64 between = Shape::kProducts > 1 ? gate_offset() : layouts_.b.part_stride;
    b_.template copy<kSlices, Shape::kBPanels>(stage + Shape::kBStart, layouts_.b, between, slice);
  }

  void advance() {
    a_.advance(layouts_.a);
    b_.advance(layouts_.b);
  }

 protected:
  // The terms from `k` up to `end`, of the matrices at these places in the operands' batches.
  void start_at(const Tile& tile, BatchIndex a_batch, BatchIndex b_batch, i64 k, i64 end) {
    const int depth = end - k;
    a_.start(buffers_.a + layouts_.a.offset<Config::kBatchAxes>(a_batch), layouts_.a, tile.row, k,
             depth);
    b_.start(buffers_.b + layouts_.b.offset<Config::kBatchAxes>(b_batch), layouts_.b,
             Shape::kSpread * tile.column, k, depth);
  }

  // Before `start_at`.
  void read_through(const int* a_rows, const int* b_rows, int end) {
    if constexpr (Config::kGathersA) a_.read_through(a_rows, end);
    if constexpr (Config::kGathersB) b_.read_through(b_rows, end);
  }

  i64 depth() const { return layouts_.depth; }

 private:
  template <bool kGathers, class Panel, class Lines>
  using Copier = Either<kGathers, GatheringCopier<Shape, Panel>, PanelCopier<Shape, Panel, Lines>>;

  i64 gate_offset() const {
    if constexpr (Config::kHalvesB) {
      const i64 half = layouts_.b.outer;
      return Config::kBKMajor ? half * layouts_.b.pitch : Shape::BPanel::bytes_of(half);
    }
    return buffers_.gate - buffers_.b;
  }

  const OperandBuffers& buffers_;
  const OperandLayouts& layouts_;
  Copier<Config::kGathersA, typename Shape::APanel, typename Config::ALines> a_;
  Copier<Config::kGathersB, typename Shape::BPanel, typename Config::BLines> b_;
};

}  // namespace jax_gemm
