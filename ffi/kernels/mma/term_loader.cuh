// Loads the terms that a scheduler gave a tile: some blocks of k, a group's rows, or a run of
// pairs.
#pragma once

#include "common/batch.cuh"
#include "mma/loader.cuh"

namespace jax_gemm {

template <class Config>
class TermLoader : public StageLoader<Config> {
  using Base = StageLoader<Config>;
  static constexpr int kBlockDepth = Geometry<Config>::kBlockDepth;

 public:
  TermLoader(const Base& base, const Indices& indices) : Base(base), indices_(indices) {}

  void start(const Tile& tile) {
    if constexpr (kGathers<Config>) this->read_through(indices_.a, indices_.b, tile.end);
    if constexpr (Config::kIndexed) {
      run_ = tile;
      start_pair();
    } else if constexpr (Config::kSumsGroups) {
      this->start_at(tile, {}, {}, tile.first, tile.end);
    } else {
      const i64 k = i64{tile.first_k_block} * kBlockDepth;
      const i64 end = min(this->depth(), k + i64{tile.k_blocks} * kBlockDepth);
      this->start_at(tile, tile.batch, tile.batch, k, end);
    }
  }

  void advance() {
    Base::advance();
    if constexpr (Config::kSumsPairs) {
      depth_left_ -= kBlockDepth;
      if (depth_left_ <= 0 && ++run_.first < run_.end) start_pair();
    }
  }

 private:
  // Each operand has a stride only along the one batch axis that is its own.
  void start_pair() {
    const bool exists = run_.first < run_.end;
    const int a = exists ? __ldg(indices_.a + run_.first) : 0;
    const int b = exists ? __ldg(indices_.b + run_.first) : 0;
    depth_left_ = exists ? this->depth() : 0;
    this->start_at(run_, {a, a, a}, {b, b, b}, 0, depth_left_);
  }

  const Indices& indices_;
  Tile run_;  // `first` is the pair being loaded
  int depth_left_;
};

}  // namespace jax_gemm
