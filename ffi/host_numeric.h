// Element types on the CPU: what each is summed in, and how it is read and rounded.
#pragma once

#include <algorithm>
#include <cmath>
#include <complex>
#include <cstdint>
#include <vector>

namespace jax_gemm {

template <class Stored_, class Sum_ = Stored_>
struct Plain {
  using Stored = Stored_;
  using Sum = Sum_;
  static Sum Widen(Stored value) { return static_cast<Sum>(value); }
  static Stored Narrow(Sum sum) { return static_cast<Stored>(sum); }
};

// A 16-bit IEEE-style float, summed in float32 and rounded to nearest even.
template <int kFractionBits>
struct Float16Bits {
  using Stored = uint16_t;
  using Sum = float;

  static constexpr int kImplicitOne = 1 << kFractionBits;
  static constexpr int kSign = 0x8000;
  static constexpr int kInfinity = kSign - kImplicitOne;
  static constexpr int kMinExponent = 2 - (kSign >> (kFractionBits + 1));

  static float Widen(uint16_t bits) {
    static const std::vector<float> values = [] {
      std::vector<float> all(1 << 16);
      for (size_t each = 0; each < all.size(); ++each) all[each] = Decode(each);
      return all;
    }();
    return values[bits];
  }

  static float Decode(uint16_t bits) {
    const int magnitude = bits & ~kSign;
    float value = magnitude == kInfinity ? INFINITY : NAN;
    if (magnitude < kInfinity) {
      const int binade = std::max((magnitude >> kFractionBits) - 1, 0);
      value = std::ldexp(static_cast<float>(magnitude - binade * kImplicitOne),
                         binade + kMinExponent - kFractionBits);
    }
    return bits & kSign ? -value : value;
  }

  static uint16_t Narrow(float value) {
    if (std::isnan(value)) return kInfinity | kImplicitOne >> 1;
    int magnitude = kInfinity;
    if (std::isfinite(value)) {
      const int exponent = std::max(std::ilogb(value), kMinExponent);
      const long units = std::lrint(std::ldexp(std::fabs(value), kFractionBits - exponent));
      // A fraction that rounds up to 2 carries into the exponent.
      magnitude = std::min<long>((exponent - kMinExponent) * kImplicitOne + units, kInfinity);
    }
    return std::signbit(value) ? magnitude | kSign : magnitude;
  }
};

using Float16 = Float16Bits<10>;
using BFloat16 = Float16Bits<7>;

template <class T>
T MultiplyAdd(T a, T b, T sum) {
  return a * b + sum;
}

template <class T>
T ConjugateIf(bool, T value) {
  return value;
}

template <class T>
std::complex<T> ConjugateIf(bool conjugate, std::complex<T> value) {
  return conjugate ? std::conj(value) : value;
}

inline bool MultiplyAdd(bool a, bool b, bool sum) { return sum || (a && b); }

// Spelled out, because std::complex's product turns some NaNs into infinities and the GPU does not.
template <class T>
std::complex<T> MultiplyAdd(std::complex<T> a, std::complex<T> b, std::complex<T> sum) {
  return {sum.real() + a.real() * b.real() - a.imag() * b.imag(),
          sum.imag() + a.real() * b.imag() + a.imag() * b.real()};
}

}  // namespace jax_gemm
