// A run: one block's consecutive matrices of an operand or the result, held in shared memory.
#pragma once

#include "common/axes.cuh"
#include "common/shared_memory.cuh"

namespace jax_gemm {

// Layout describes a matrix as kLines lines of kLength elements.
//   kOffset    the run's place in shared memory, in bytes.
//   kPadEvery  a chunk of padding follows this many lines, or none if 0, to spread threads over
//              the banks. It is a divisor or a multiple of kLines.
//   kShared    one matrix serves the whole batch.
//   kDense     the matrices lie back to back in global memory, and move as 16-byte chunks.
// Otherwise Batch, Line and Element give the strides, kVector elements move at a time, and
// neighbouring threads take neighbouring matrices if kBatchInnermost. With kIndexed, indices say
// which matrices the run has.
template <class T, class Layout, int kMatrices, int kThreads>
class Run {
 public:
  // `left` counts the matrices from `first` to the end of the batch.
  Run(u64 first, i64 left)
      : first_(Layout::kShared ? 0 : first),
        count_(Layout::kShared ? 1 : min(left, i64{kMatrices})),
        readable_(Layout::kShared ? 1 : min(left, i64{kMatrices + kChunkBytes})) {}

  T* at(int matrix, int line, int position) const {
    if constexpr (Layout::kShared) matrix = 0;
    const int bytes = Layout::kOffset + lead_bytes() + pads_before(matrix, line) * kChunkBytes;
    return reinterpret_cast<T*>(shared_memory + bytes) + matrix * kElements +
           line * Layout::kLength + position;
  }

  void start_load(const T* global, const int* indices = nullptr) const {
    if constexpr (Layout::kDense) {
      const u8* source = reinterpret_cast<const u8*>(global + first_ * kElements) - lead_bytes();
      // The chunks at either end reach into the neighbouring runs, but must not leave the buffer.
      const int whole_chunks_end = (lead_bytes() + readable_ * kMatrixBytes) & -kChunkBytes;
      for_each_chunk([&](u8* shared, int byte, int) {
        if (kWholeChunks || byte < whole_chunks_end) copy_chunk_async(shared, source + byte);
      });
      const int tail = whole_chunks_end + threadIdx.x * sizeof(T);
      if (!kWholeChunks && tail < lead_bytes() + count_ * kMatrixBytes) {
        copy_async(reinterpret_cast<T*>(shared_memory + Layout::kOffset + tail),
                   reinterpret_cast<const T*>(source + tail));
      }
    } else {
      for_each_vector(indices, [&](Moved* shared, i64 offset) {
        if constexpr (Layout::kIndexed && sizeof(Moved) == kChunkBytes) {
          copy_chunk_async(shared, global + offset);
        } else {
          copy_async(shared, reinterpret_cast<const Moved*>(global + offset));
        }
      });
    }
  }

  // With kStreams the run is the first to leave L2, where indices may come back to the operands.
  template <bool kStreams>
  void store(T* global) const {
    if constexpr (Layout::kDense) {
      u8* target = reinterpret_cast<u8*>(global + first_ * kElements) - lead_bytes();
      for_each_chunk([&](const u8* shared, int byte, int bytes_left) {
        if (kWholeChunks || (byte >= lead_bytes() && bytes_left >= kChunkBytes)) {
          if constexpr (kStreams) {
            __stcs(reinterpret_cast<uint4*>(target + byte),
                   *reinterpret_cast<const uint4*>(shared));
          } else {
            *reinterpret_cast<Chunk*>(target + byte) = *reinterpret_cast<const Chunk*>(shared);
          }
        }
      });
      if constexpr (!kWholeChunks) store_edges(global + first_ * kElements);
    } else {
      for_each_vector(nullptr, [&](const Moved* shared, i64 offset) {
        *reinterpret_cast<Moved*>(global + offset) = *shared;
      });
    }
  }

  i64 global_offset(int matrix, int line, int position) const {
    if constexpr (Layout::kDense) {
      return (first_ + matrix) * kElements + line * Layout::kLength + position;
    } else {
      return Layout::Batch::offset(first_ + matrix) + Layout::Line::offset(line) +
             Layout::Element::offset(position);
    }
  }

 private:
  using Moved = Vector<T, Layout::kVector>;

  static constexpr int kElements = Layout::kLines * Layout::kLength;
  static constexpr int kMatrixBytes = kElements * sizeof(T);
  static constexpr int kHeld = Layout::kShared ? 1 : kMatrices;
  static constexpr bool kWholeChunks = kMatrixBytes % kChunkBytes == 0;
  static constexpr bool kStartsOnChunk =
      !Layout::kDense || Layout::kShared || kMatrices * kMatrixBytes % kChunkBytes == 0;
  static constexpr u32 kPadPeriodBytes = Layout::kPadEvery * Layout::kLength * sizeof(T);
  static_assert(kPadPeriodBytes % kChunkBytes == 0 && (kWholeChunks || kPadPeriodBytes == 0),
                "padding would split a chunk");

  // Matrix and line stay apart, so that a constant line folds into the access's offset.
  static u32 pads_before(u32 matrix, u32 line) {
    if constexpr (Layout::kPadEvery == 0) {
      return 0;
    } else if constexpr (Layout::kPadEvery >= Layout::kLines) {
      return matrix / (Layout::kPadEvery / Layout::kLines);
    } else {
      return matrix * (Layout::kLines / Layout::kPadEvery) + line / Layout::kPadEvery;
    }
  }

  // A run that starts inside a chunk keeps that misalignment in shared memory.
  int lead_bytes() const {
    return kStartsOnChunk ? 0 : static_cast<u32>(first_) * kMatrixBytes % kChunkBytes;
  }

  template <class Visit>
  void for_each_chunk(Visit visit) const {
    constexpr int kChunks = ceil_div(kHeld * kMatrixBytes, kChunkBytes) + !kStartsOnChunk;
    const int end = lead_bytes() + count_ * kMatrixBytes;
#pragma unroll
    for (int round = 0; round < ceil_div(kChunks, kThreads); ++round) {
      const int byte = (round * kThreads + threadIdx.x) * kChunkBytes;
      if (byte >= end) break;
      u8* shared = shared_memory + Layout::kOffset + byte;
      if constexpr (kPadPeriodBytes > 0) shared += byte / kPadPeriodBytes * kChunkBytes;
      visit(shared, byte, kWholeChunks ? kChunkBytes : end - byte);
    }
  }

  // The chunks at either end may be shared with another block, so go element by element.
  void store_edges(T* target) const {
    constexpr int kPerChunk = kChunkBytes / sizeof(T);
    const int total = count_ * kElements;
    const int head = min(total, (kPerChunk - lead_bytes() / int{sizeof(T)}) % kPerChunk);
    const int tail = (total - head) % kPerChunk;
    const int thread = threadIdx.x;
    if (thread < head + tail) {
      const int element = thread < head ? thread : total - tail + thread - head;
      target[element] = *at(0, 0, element);
    }
  }

  template <class Visit>
  void for_each_vector(const int* indices, Visit visit) const {
    constexpr u32 kPerLine = Layout::kLength / Layout::kVector;
    constexpr u32 kPerMatrix = Layout::kLines * kPerLine;
#pragma unroll 4
    for (u32 index = threadIdx.x; index < kHeld * kPerMatrix; index += kThreads) {
      const u32 matrix = Layout::kBatchInnermost ? index % kHeld : index / kPerMatrix;
      const u32 within = Layout::kBatchInnermost ? index / kHeld : index % kPerMatrix;
      const u32 line = within / kPerLine;
      const u32 position = within % kPerLine * Layout::kVector;
      if (matrix < count_) {
        const u64 number = Layout::kIndexed ? __ldg(indices + first_ + matrix) : first_ + matrix;
        visit(reinterpret_cast<Moved*>(at(matrix, line, position)),
              Layout::Batch::offset(number) + Layout::Line::offset(line) +
                  Layout::Element::offset(position));
      }
    }
  }

  u64 first_;
  int count_;
  int readable_;  // the matrices from first_ on that exist, as far as a chunk can reach
};

// An operand's run, indexed by (row of a or column of b, k) whichever way it is stored.
template <class T, class Layout, int kMatrices, int kThreads>
struct OperandRun : Run<T, Layout, kMatrices, kThreads> {
  using Base = Run<T, Layout, kMatrices, kThreads>;
  using Base::Base;
  static constexpr bool kKMajor = Layout::kKMajor;
  static constexpr bool kConjugated = Layout::kConjugated;

  const T* element(int matrix, int outer, int k) const {
    return kKMajor ? Base::at(matrix, outer, k) : Base::at(matrix, k, outer);
  }
};

}  // namespace jax_gemm
