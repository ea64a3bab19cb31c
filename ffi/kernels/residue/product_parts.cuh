// The scheduler and the epilogue with which either main loop multiplies planes of bytes. The grid's
// one batch axis counts the planes of all the result's matrices.
//
// A plane of residues is the product of one plane of each operand. For integers it is the sum of
// all products of bytes that have one weight, and the heaviest, with the most terms, comes first.
//
// Config: kLoops, kIsGuarded, kModuli, kPlanes, kPlanes for A and B, kSwapsParts (b is read from
// a's planes as their conjugate), and what the main loop and the store ask for. Table: kDivisors.
#pragma once

#include "loops/dense_scheduler.cuh"
#include "loops/formula_epilogue.cuh"
#include "residue/lines.cuh"

namespace jax_gemm {

inline int plane_of(const Tile& tile) { return u32(tile.batch.at[0]) % Config::kPlanes; }
inline int terms_of(const Tile& tile) {
  return Config::kIsGuarded ? 1 : Config::kPlanes - plane_of(tile);
}

// Among all the planes of each operand.
struct PlanePair {
  int a, b;

  static PlanePair first(const Target& target, const Tile& tile) {
    const Offsets matrices = target.matrices(u32(tile.batch.at[0]) / Config::kPlanes);
    const u32 plane = plane_of(tile), swapped = plane + Config::kSwapsParts * Config::kModuli;
    const int of_a = Config::kIsGuarded ? plane % Config::A::kPlanes : 0;
    const int of_b = Config::kIsGuarded ? swapped % Config::B::kPlanes : terms_of(tile) - 1;
    return {int(matrices.a) * Config::A::kPlanes + of_a,
            int(matrices.b) * Config::B::kPlanes + of_b};
  }

  // To an integer's next term.
  void advance() { ++a, --b; }
};

struct TermScheduler : DenseScheduler<Config> {
  bool next(Tile& tile) {
    if (!DenseScheduler::next(tile)) return false;
    tile.k_blocks *= terms_of(tile);
    return true;
  }
};

template <class Store>
struct ModuloEpilogue : FormulaEpilogue<Store> {
  __forceinline__ void store(const Tile& tile, int row, Geometry<Config>::SlabSums& sums,
                             u8* scratch) {
    if constexpr (Config::kIsGuarded) {
      const auto [modulus, reciprocal] = kDivisors[u32(plane_of(tile)) % Config::kModuli];
#pragma unroll
      for (u32& sum : sums) {
        sum -= modulus * __umulhi(sum, reciprocal);  // the quotient may be one short
        sum = min(sum, sum - modulus);
      }
    }
    FormulaEpilogue<Store>::store(tile, row, sums, scratch);
  }
};

struct PlanesLayout {
  Target target;
  StridedResult sums;
  VerdictLayout judged;
};

template <class Loader, class Store>
void multiply_planes(const Loader& loader, const Store& store, const EpilogueBuffers& buffers,
                     const Verdicts* verdicts, const PlanesLayout& layout, const DenseGrid& grid) {
  if (Config::kIsGuarded && layout.judged.refuses_all(*verdicts)) return;
  run_main_loop<Config>(TermScheduler{DenseScheduler<Config>(grid)}, loader,
                        ModuloEpilogue<Store>{{store, buffers, layout.sums}});
}

}  // namespace jax_gemm
