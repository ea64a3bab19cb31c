// gemm's last step, alpha * sum + beta * addend. By BLAS's rules a factor of zero keeps its term
// out, NaN or not.
#pragma once

#include "common/numeric.cuh"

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
  bool reads_addend() const { return Config::kHasAddend && !is_zero(beta_); }
  const Out* addend() const { return addend_; }

  Sum scaled(Sum sum) const { return reads_product() ? multiply_add(alpha_, sum, Sum{}) : Sum{}; }
  Sum added(Sum scaled, Out addend) const { return multiply_add(beta_, widen(addend), scaled); }

  // `addend` is ignored unless reads_addend().
  Sum operator()(Sum sum, Out addend) const {
    if constexpr (Config::kScaled) sum = scaled(sum);
    if constexpr (Config::kHasAddend) sum = reads_addend() ? added(sum, addend) : sum;
    return sum;
  }

  // The result's element at `offset`.
  Out finish(Sum sum, i64 offset) const {
    return narrow<Out>((*this)(sum, reads_addend() ? addend_[offset] : Out{}));
  }

 private:
  const Out* addend_;
  Sum alpha_{}, beta_{};
};

}  // namespace jax_gemm
