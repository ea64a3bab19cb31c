// gemm's alpha and beta, for the kernels around the libraries that take them as they are. Ours run
// them as an epilogue.
#pragma once

#include "common/elementwise.cuh"

namespace jax_gemm {

// The addend is laid out as the result is, and may be the result's own buffer. Null where absent.
template <class Out>
struct ScalingOperands {
  const SumOf<Out>* alpha;
  const SumOf<Out>* beta;
  const Out* addend;
};

// Config: Out, kScaled, kHasAddend.
template <class Config>
class Scaling {
  using Out = typename Config::Out;
  using Sum = SumOf<Out>;

 public:
  explicit Scaling(const ScalingOperands<Out>& operands) : addend_(operands.addend) {
    if constexpr (Config::kScaled) alpha_ = *operands.alpha;
    if constexpr (Config::kHasAddend) beta_ = *operands.beta;
  }

  bool reads_product() const { return !Config::kScaled || !is_zero(alpha_); }

  // The result's element at `offset`.
  Out finish(Sum sum, i64 offset) const {
    if constexpr (Config::kScaled) sum = add_term(alpha_, sum, Sum{});
    if constexpr (Config::kHasAddend) sum = add_term(beta_, widen(addend_[offset]), sum);
    return narrow<Out>(sum);
  }

 private:
  const Out* addend_;
  Sum alpha_{}, beta_{};
};

}  // namespace jax_gemm
