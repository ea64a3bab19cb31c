// One block's tile of a product. Each thread sums a patch of it in registers, while the next tiles
// of a and b travel to the other half of a double buffer in shared memory.
#pragma once

#include "simt/tile_loader.cuh"

namespace jax_gemm {

// Config: In, kTileM, kTileN, kTileK, kThreadRows, kThreadColumns, kThreads, kBanksSums, and the
// layouts A and B.
template <class Config, class Arithmetic>
class BlockProduct {
  using In = typename Config::In;
  using Word = typename Arithmetic::Word;
  static constexpr int kRows = Config::kThreadRows;
  static constexpr int kWords = Config::kThreadColumns / Arithmetic::kColumns;
  static constexpr int kRowThreads = Config::kTileM / kRows;
  static constexpr int kColumnThreads = Config::kTileN / Config::kThreadColumns;
  static constexpr int kGroup = kChunkBytes / sizeof(Word);  // neighbours that one load reads
  static_assert(kRowThreads * kColumnThreads == Config::kThreads && Config::kTileK % 2 == 0);
  static_assert(kRowThreads % 4 == 0 && kColumnThreads % 8 == 0);
  static_assert(kRows % kGroup == 0 && kWords % kGroup == 0);

 public:
  using ALoader =
      TileLoader<Word, typename Config::A, Config::kTileM, Config::kTileK, Config::kThreads>;
  using BLoader = TileLoader<decltype(Arithmetic::right(In{})), typename Config::B, Config::kTileN,
                             Config::kTileK, Config::kThreads>;
  static constexpr int kNeighbours = kGroup * Arithmetic::kColumns;

  // Where the thread's own rows and columns lie in the tile.
  static int row(int own) { return spread<kRowThreads, kGroup>(row_thread(), own); }
  static int column(int own) { return spread<kColumnThreads, kNeighbours>(column_thread(), own); }

  auto sum(int own_row, int own_column) const {
    const auto& sums = Config::kBanksSums ? banked_ : sums_;
    return Arithmetic::result(sums[own_row][own_column / Arithmetic::kColumns],
                              own_column % Arithmetic::kColumns);
  }

  // With kBanksSums: sets the sums so far aside, so that later terms are rounded against less.
  void bank() {
#pragma unroll
    for (int at = 0; at < kRows * kWords; ++at) {
      Word &sum = sums_[at / kWords][at % kWords], &banked = banked_[at / kWords][at % kWords];
      banked = banked + sum;
      sum = {};
    }
  }

  // Adds a product to the sums. Every thread of the block must call it.
  void add(ALoader a, BLoader b, int k_size) {
    __shared__ Stage stages[2];
    const auto fetch = [&](int k_left) {
      a.fetch(k_left);
      b.fetch(k_left);
    };
    const auto publish = [&](Stage& stage) {
      // The braces make a real operand of a complex product complex.
      a.stage(stage.a, [](auto value) { return Arithmetic::left(In{value}); });
      b.stage(stage.b, [](auto value) { return Arithmetic::right(In{value}); });
      __syncthreads();
    };

    fetch(k_size);
    __syncthreads();  // the product before may still be reading
    publish(stages[0]);
    Fragments fragments[2];
    fragments[0].read(stages[0], 0);
    int current = 0;
#pragma unroll 1
    for (int k_left = k_size; k_left > 0; k_left -= Config::kTileK) {
      fetch(k_left - Config::kTileK);
#pragma unroll
      for (int step = 0; step < Config::kTileK; ++step) {
        // The last step's operands are in registers, and its arithmetic hides the next read.
        if (step == Config::kTileK - 1) publish(stages[current ^= 1]);
        fragments[(step + 1) % 2].read(stages[current], (step + 1) % Config::kTileK);
        accumulate(fragments[step % 2]);
      }
    }
  }

 private:
  struct Stage {
    typename ALoader::Tile a;
    typename BLoader::Tile b;
  };

  struct Fragments {
    using Group = Vector<Word, kGroup>;
    Group a[kRows / kGroup], b[kWords / kGroup];

    void read(const Stage& stage, int k) {
#pragma unroll
      for (int group = 0; group < kRows / kGroup; ++group) {
        a[group] = *reinterpret_cast<const Group*>(&stage.a.at[k][row(group * kGroup)]);
      }
#pragma unroll
      for (int group = 0; group < kWords / kGroup; ++group) {
        b[group] = *reinterpret_cast<const Group*>(&stage.b.at[k][column(group * kNeighbours)]);
      }
    }
  };

  // A warp is 4 by 8 threads, so that each of its reads is one pass over the banks.
  static int row_thread() { return threadIdx.x / (4 * kColumnThreads) * 4 + threadIdx.x % 32 / 8; }
  static int column_thread() {
    return threadIdx.x / 32 % (kColumnThreads / 8) * 8 + threadIdx.x % 8;
  }

  template <int kThreads, int kRun>
  static int spread(int thread, int own) {
    return (own / kRun * kThreads + thread) * kRun + own % kRun;
  }

  void accumulate(const Fragments& fragments) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int along = 0; along < kWords; ++along) {
        // Back and forth, so that each instruction reuses an operand of the one before.
        const int j = i % 2 ? kWords - 1 - along : along;
        sums_[i][j] = Arithmetic::accumulate(fragments.a[i / kGroup].at[i % kGroup],
                                             fragments.b[j / kGroup].at[j % kGroup], sums_[i][j]);
      }
    }
  }

  Word sums_[kRows][kWords] = {}, banked_[kRows][kWords] = {};
};

}  // namespace jax_gemm
