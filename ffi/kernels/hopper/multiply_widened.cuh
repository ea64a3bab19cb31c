// What a consumer does if b alone is narrow. Each warp widens its own columns of b into registers,
// while the tensor cores multiply those of the steps before.
//
// Config also has kStepsARound: the steps of k that are widened, and then issued, together.
#pragma once

#include "common/epilogue.cuh"
#include "hopper/pipeline.cuh"
#include "loops/widening_reader.cuh"

namespace jax_gemm {

// A warp's sums, transposed: a slab has 16 of its columns, and every row of the tile.
template <class Config>
class TransposedSums {
  using Shape = Geometry<Config>;
  using Reader = WideningReader<Config>;
  static constexpr int kSteps = Config::kStepsARound;
  static constexpr int kRounds = Shape::kABoxes * kStepsABox / kSteps;
  static constexpr int kPitch = Reader::kColumns + 4;  // puts the rows in different banks
  static_assert(kRounds % 2 == 0, "two sets of registers take turns, from stage to stage");

 public:
  static constexpr int kScratchBytes = kWarpRows * kPitch * sizeof(float);

  explicit TransposedSums(int first_column) : reader_(first_column) {}

  void multiply(Pipeline<Config>& pipeline, int k_blocks) {
    int in_flight = 0;
    __builtin_assume(k_blocks > 0);
#pragma unroll 1
    for (int k_block = 0; k_block < k_blocks; ++k_block, pipeline.advance()) {
      pipeline.wait_until_full();
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        issue_round(pipeline.start(), round * kSteps, k_block > 0 || round > 0);
        wgmma_wait<1>();
        pin(sums_);
        if (round == 0 && k_block > 0) pipeline.release(in_flight);
      }
      in_flight = pipeline.stage();
    }
    wgmma_wait<0>();
    pin(sums_);
    pipeline.release(in_flight);
  }

  // Gives 16 rows as an epilogue takes them.
  void get_rows(int first_row, typename Shape::SlabSums& rows, u8* scratch) const {
    constexpr int kRun = Reader::kRun;
    float* staged = reinterpret_cast<float*>(scratch);
    const int lane = lane_index();
    __syncwarp();
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      const int row = at / 2 * 8 + lane % 4 * 2 + at % 2;
#pragma unroll
      for (int first = 0; first < 2 * Shape::kSlabs; first += kRun) {
        Vector<float, kRun> run;
#pragma unroll
        for (int fragment = first; fragment < first + kRun; ++fragment) {
          run.at[fragment - first] =
              sums_[fragment / 2][first_row / 2 + at / 2 * 4 + fragment % 2 * 2 + at % 2];
        }
        *reinterpret_cast<Vector<float, kRun>*>(staged + row * kPitch + reader_.column_of(first)) =
            run;
      }
    }
    __syncwarp();
#pragma unroll
    for (int at = 0; at < Reader::kColumns / 2; ++at) {
      rows[at] = staged[(lane / 4 + at / 2 % 2 * 8) * kPitch + at / 4 * 8 + lane % 4 * 2 + at % 2];
    }
  }

 private:
  void issue_round(u32 stage, int first_step, bool accumulate) {
    u32 weights[kSteps][Shape::kSlabs][4];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      reader_.read(weights[step], stage, first_step + step);
      if constexpr (kSame<typename Config::In, float>) round_to_tf32(weights[step]);
      pin(weights[step]);
    }
    pin(sums_);
    wgmma_fence();
#pragma unroll
    for (int at = 0; at < kSteps * Shape::kSlabs; ++at) {
      const int step = first_step + at / Shape::kSlabs, slab = at % Shape::kSlabs;
      const u32(&words)[4] = weights[at / Shape::kSlabs][slab];
      // Two fragments of mma.sync's second operand are one of wgmma's first.
      Config::Wgmma::issue(
          sums_[slab], {words[0], words[2], words[1], words[3]},
          describe_operand<true>(stage + step / kStepsABox * Shape::kABoxBytes, step % kStepsABox),
          accumulate || step > 0);
    }
    wgmma_commit();
  }

  Reader reader_;
  float sums_[Shape::kSlabs][Config::kTileM / 2] = {};
};

// `warp` counts the warps of both consumers.
template <class Config, class Scheduler, class Epilogue>
void consume_widening(Pipeline<Config> pipeline, Scheduler scheduler, Epilogue epilogue, int warp,
                      u8* scratch) {
  using Shape = Geometry<Config>;
  static_assert(TransposedSums<Config>::kScratchBytes <= Epilogue::kWarpBytes);
  TransposedSums<Config> sums(warp * Shape::kSpread * Shape::kWidth);
  for (Tile tile; scheduler.next(tile);) {
    tile.column += warp * Shape::kWidth;
#pragma unroll 1
    for (int row = 0; row < Config::kTileM; row += kWarpRows) {
      epilogue.prepare(tile, tile.row + row, nullptr);
    }
    sums.multiply(pipeline, tile.k_blocks);
    for_each_number<Config::kTileM / kWarpRows>([&]<int kNumber>(Number<kNumber>) {
      typename Shape::SlabSums rows;
      sums.get_rows(kNumber * kWarpRows, rows, scratch);
      epilogue.store(tile, tile.row + kNumber * kWarpRows, rows, scratch);
    });
  }
  epilogue.finish();
}

}  // namespace jax_gemm
