// Copies one operand's lines into its panels of a stage. Past any edge it gives zeros.
#pragma once

#include "common/opaque.cuh"
#include "common/shared_memory.cuh"
#include "mma/geometry.cuh"

namespace jax_gemm {

// Strides are in bytes, and 0 along an axis that the operand is shared on.
struct OperandLayout {
  i64 outer;  // its rows or columns
  i64 pitch, part_stride;
  i64 batch_strides[kMaxBatchAxes];

  template <int kBatchAxes>
  i64 offset(const BatchIndex& batch) const {
    i64 bytes = 0;
#pragma unroll
    for (int axis = 0; axis < kBatchAxes; ++axis) bytes += batch.at[axis] * batch_strides[axis];
    return bytes;
  }
};

// Starts copying the first `bytes` of a chunk, with zeros after them. It takes more instructions.
inline void copy_bytes_async(u32 target, const u8* source, u32 bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(bytes)
               : "memory");
}

// One thread's share: the same piece of every so many lines.
//
// Lines: kAlignment, the bytes that every line starts on a multiple of, and kWholePieces, which is
// false if a line's last chunk runs on into anything but zeros. There is no asynchronous copy of
// under 4 bytes, so such lines go through registers.
template <class Shape, class Panel, class Lines>
class PanelCopier {
  static constexpr int kAlignment = Lines::kAlignment;
  static constexpr int kPieceBytes = kAlignment < 4 ? 4 : kAlignment;
  static constexpr int kPieces = Panel::kPitch / kPieceBytes;  // in a line
  static constexpr int kLinesARound = Shape::kThreads / kPieces;
  static constexpr int kRounds = Panel::kLines / kLinesARound;
  static_assert(Shape::kThreads % kPieces == 0 && Panel::kLines % kLinesARound == 0);
  static_assert(Lines::kWholePieces || kPieceBytes == kChunkBytes);

 public:
  // At row or column `outer` of `matrix`, and at `k`, from where `depth` terms are wanted.
  void start(const u8* matrix, const OperandLayout& layout, int outer, i64 k, int depth) {
    const int outer_left = static_cast<int>(layout.outer) - outer;
    source_ = matrix + ((Panel::kKMajor ? outer : k) + own_line()) * layout.pitch +
              Panel::bytes_of(Panel::kKMajor ? k : outer) + own_byte();
    lines_left_ = (Panel::kKMajor ? outer_left : depth) - own_line();
    elements_left_ = (Panel::kKMajor ? depth : outer_left) - Panel::elements_in(own_byte());
  }

  // The next of kSlices shares of a block's copies, for kPanels panels that start at `panels` in
  // shared memory, and whose sources lie `between` bytes apart.
  template <int kSlices, int kPanels>
  void copy(u32 panels, const OperandLayout& layout, i64 between, int slice) {
    constexpr int kEach = ceil_div(kRounds, kSlices);
    const int lines = elements_left_ > 0 ? lines_left_ : 0;
    const u32 bytes = Panel::bytes_of(min(elements_left_, Panel::elements_in(kPieceBytes)));
    const u32 first_target = opaque(panels + Panel::offset(own_line(), own_byte()));
    const auto for_each_piece = [&](auto visit) {
#pragma unroll
      for (int at = 0; at < kEach * kPanels; ++at) {
        const int line = (slice * kEach + at / kPanels) * kLinesARound, panel = at % kPanels;
        const u32 target = Panel::moved(first_target, line, 0) + panel * Panel::kBytes;
        if (line < Panel::kLines) visit(at, line, panel, target);
      }
    };

    [[maybe_unused]] u32 held[kEach * kPanels];
    for_each_piece([&](int at, int line, int panel, u32 target) {
      const u8* source = source_ + panel * between;
      if constexpr (kAlignment < 4) {
        held[at] = gather_word(source, line < lines ? bytes : 0);
      } else if constexpr (Lines::kWholePieces) {
        copy_piece_async<kPieceBytes>(target, source, line < lines);
      } else {
        copy_bytes_async(target, source, line < lines ? bytes : 0);
      }
      if (panel == kPanels - 1) source_ = opaque(source_ + kLinesARound * layout.pitch);
    });
    if constexpr (kAlignment < 4) {
      for_each_piece([&](int at, int, int, u32 target) {
        asm volatile("st.shared.b32 [%0], %1;" ::"r"(target), "r"(held[at]) : "memory");
      });
    }
  }

  // After a whole block's copies, which leave the source one panel's lines on.
  void advance(const OperandLayout& layout) {
    if constexpr (Panel::kKMajor) source_ += Panel::kPitch - Panel::kLines * layout.pitch;
    (Panel::kKMajor ? elements_left_ : lines_left_) -= Shape::kBlockDepth;
  }

 private:
  static int own_line() { return threadIdx.x / kPieces; }
  static int own_byte() { return threadIdx.x % kPieces * kPieceBytes; }

  static u32 gather_word(const u8* source, u32 bytes) {
    u32 word = 0;
#pragma unroll
    for (int byte = 0; byte < 4; byte += kAlignment) {
      if (byte >= bytes) continue;
      const u32 bits = kAlignment == 2 ? __ldg(reinterpret_cast<const u16*>(source + byte))
                                       : __ldg(source + byte);
      word |= bits << 8 * byte;
    }
    return word;
  }

  const u8* source_;
  int lines_left_, elements_left_;
};

}  // namespace jax_gemm
