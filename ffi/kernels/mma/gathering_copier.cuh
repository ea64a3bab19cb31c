// Takes the place of a PanelCopier, for a ragged operand whose rows an index chooses.
#pragma once

#include "loops/row_gatherer.cuh"
#include "mma/panel_copier.cuh"

namespace jax_gemm {

template <class Shape, class Panel>
class GatheringCopier {
 public:
  // Before each `start`. The tile's group ends at `end`.
  void read_through(const int* indices, int end) {
    indices_ = indices;
    end_ = end;
  }

  void start(const u8* matrix, const OperandLayout& layout, int outer, i64 k, int depth) {
    matrix_ = matrix;
    row_ = Panel::kKMajor ? outer : k;
    start_ = Panel::kKMajor ? k : outer;
    length_ = Panel::kKMajor ? k + depth : layout.outer;
    block_ = 0;
    gatherer_.choose(indices_, row_, 0, end_);
  }

  template <int kSlices, int kPanels>
  void copy(u32 panel, const OperandLayout& layout, i64, int slice) const {
    static_assert(kPanels == 1);
    gatherer_.template copy<kSlices, 1>(panel, matrix_, layout.pitch, start_, length_, block_,
                                        slice);
  }

  void advance(const OperandLayout&) {
    if constexpr (Panel::kKMajor) {
      start_ += Shape::kBlockDepth;
    } else if (++block_ % gatherer_.kBlocks == 0) {
      gatherer_.choose(indices_, row_ + block_ * Shape::kBlockDepth, 0, end_);
    }
  }

 private:
  const int* indices_;
  const u8* matrix_;
  int row_, end_, start_, length_;
  u32 block_;
  RowGatherer<Panel, Shape::kThreads> gatherer_;
};

}  // namespace jax_gemm
