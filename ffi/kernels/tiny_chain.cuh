// Several small products over one batch, and the steps between them. A block copies a run of each
// operand to shared memory, and then takes the stages in turn. Each fills a slot there from earlier
// ones, so that only the results go back to global memory.
//
// Config: kThreads, kResidentBlocks, kMatrices (a run), kBuffers, and the TypeLists Operands, of
// slots, and Stages.
// A slot is the Layout of a Run, with its Stored type and its kBuffer in the call, or -1 for none.
// Slots that are never in use together may overlap.
// A stage has its Target slot, a Formula that is a generated Result, and for each operand of that
// one of Reads: a Slot, and a Walk from the formula's index to an element there. If kMultiplies, it
// has the factors A and B, each a Slot with kKMajor and kConjugated, and what multiply_matrices
// asks for. If not, an element of the target is the sum of kTerms values of the formula.
#pragma once

#include "common/elementwise.cuh"
#include "tiny/multiply.cuh"
#include "tiny/run.cuh"

namespace jax_gemm {

struct ChainBuffers {
  void* at[Config::kBuffers];
};

// The members of the batch that one block takes.
struct Members {
  u64 first;
  i64 left;  // from the first to the end of the batch

  int count() const { return min(left, i64{Config::kMatrices}); }

  template <class Slot>
  auto run() const {
    return Run<typename Slot::Stored, Slot, Config::kMatrices, Config::kThreads>(first, left);
  }

  template <class Slot>
  auto* element(int matrix, u32 offset) const {
    // Finding the line takes a division, which only padding between lines calls for.
    if constexpr (Slot::kPadEvery > 0 && Slot::kPadEvery < Slot::kLines) {
      return run<Slot>().at(matrix, offset / Slot::kLength, offset % Slot::kLength);
    } else {
      return run<Slot>().at(matrix, 0, offset);
    }
  }
};

template <int kNumber, class First, class... Others>
auto nth_of(TypeList<First, Others...>) {
  if constexpr (kNumber == 0) {
    return First{};
  } else {
    return nth_of<kNumber - 1>(TypeList<Others...>{});
  }
}

template <class Stage, class Sum>
__forceinline__ auto evaluate(Members members, Sum product, int matrix, u32 index) {
  const auto read = [&]<int kNumber>(Number<kNumber>) {
    using Read = decltype(nth_of<kNumber>(typename Stage::Reads{}));
    return *members.element<typename Read::Slot>(matrix, Read::Walk::offset(index));
  };
  return Stage::Formula::of(product, product, read);
}

template <class Factor>
struct FactorLayout : Factor::Slot {
  static constexpr bool kKMajor = Factor::kKMajor, kConjugated = Factor::kConjugated;
};

template <class Factor>
using FactorRun = OperandRun<typename Factor::Slot::Stored, FactorLayout<Factor>, Config::kMatrices,
                             Config::kThreads>;

// What a multiplier stores into.
template <class Stage>
struct ProductRun {
  using Out = typename Stage::Out;
  Members members;

  Out* at(int matrix, int row, int column) const {
    return members.run<typename Stage::Target>().at(matrix, row, column);
  }

  SumOf<Out> finished(SumOf<typename Stage::In> sum, Out, int matrix, int row, int column) const {
    return evaluate<Stage>(members, sum, matrix, row * Stage::kN + column);
  }
};

// Neighbouring threads take neighbouring elements.
template <class Stage>
__forceinline__ void fill_by_formula(Members members) {
  using Target = typename Stage::Target;
  constexpr u32 kElements = Target::kLines * Target::kLength, kTerms = Stage::kTerms;
  constexpr int kUnroll = kTerms <= 16 ? kTerms : 4;
  const u32 end = members.count() * kElements;
#pragma unroll 1
  for (u32 index = threadIdx.x; index < end; index += Config::kThreads) {
    const u32 matrix = index / kElements, offset = index % kElements;
    SumOf<typename Target::Stored> value{};
    if constexpr (kTerms == 1) {
      value = evaluate<Stage>(members, 0, matrix, offset);
    } else {
#pragma unroll kUnroll
      for (u32 term = 0; term < kTerms; ++term) {
        value = value + evaluate<Stage>(members, 0, matrix, offset * kTerms + term);
      }
    }
    *members.element<Target>(matrix, offset) = narrow<typename Target::Stored>(value);
  }
}

template <class Slot>
auto* buffer_of(const ChainBuffers& buffers) {
  auto* pointer = static_cast<typename Slot::Stored*>(buffers.at[Slot::kBuffer]);
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// A result is stored while the next stage runs, so its slot stays in use until that one ends.
template <class Stage>
__forceinline__ void run_stage(Members members, const ChainBuffers& buffers) {
  using Target = typename Stage::Target;
  if constexpr (Stage::kMultiplies) {
    const FactorRun<typename Stage::A> a(members.first, members.left);
    const FactorRun<typename Stage::B> b(members.first, members.left);
    multiply_matrices<Stage>(a, b, ProductRun<Stage>{members}, members.count());
  } else {
    fill_by_formula<Stage>(members);
  }
  __syncthreads();
  if constexpr (Target::kBuffer >= 0) {
    members.run<Target>().template store<false>(buffer_of<Target>(buffers));
  }
}

template <class... Operands, class... Stages>
__forceinline__ void run_chain(TypeList<Operands...>, TypeList<Stages...>, Members members,
                               const ChainBuffers& buffers) {
  (members.run<Operands>().start_load(buffer_of<Operands>(buffers)), ...);
  wait_for_async_copies();
  __syncthreads();
  (run_stage<Stages>(members, buffers), ...);
}

extern "C" __global__ void __launch_bounds__(Config::kThreads, Config::kResidentBlocks)
    jax_gemm_tiny_chain(const __grid_constant__ ChainBuffers buffers, i64 batch) {
  const i64 first = i64{blockIdx.x} * Config::kMatrices;
  const Members members{static_cast<u64>(first), batch - first};
  run_chain(Config::Operands{}, Config::Stages{}, members, buffers);
}

}  // namespace jax_gemm
