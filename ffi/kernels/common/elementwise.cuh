// What the generated code of an epilogue is made of. Its operations have JAX's special values.
#pragma once

#include "common/axes.cuh"

namespace jax_gemm {

template <int kValue_>
struct Number {
  static constexpr int kValue = kValue_;
};

template <class... Types>
struct TypeList {};

// Stored, and how to find its elements: Walk takes an Offset into the result to one into the
// operand. kScalar if it has one element, and kRow if it is the same for every row of the result.
// kColumnStride, 0 or 1, is the innermost stride of the walk.
template <int kNumber>
struct Operand;

// Stored, and `of(product0, product1, read)`, where `read(Number<i>{})` gives operand i's element.
// If its rows are reduced, also kHow, the type of a Term, and `in(terms)`. The generated struct
// Terms then has all the results of one element, and an `of` that takes their shared steps once.
template <int kNumber>
struct Result;

enum class Reducing { kSum, kMax, kMin, kArgmax, kArgmin, kLogsumexp };

template <Reducing kHow, class Term>
struct Reducer;

template <class Stored_>
struct PlainResult {
  using Stored = Stored_;
  template <class Sum, class Read>
  static Sum of(Sum sum, Sum, const Read&) {
    return sum;
  }
};

// 16-bit floats are computed in float32, and rounded only where that could be told from an error.
template <class Stored, class Value>
Value rounded_to(Value value) {
  if constexpr (kSame<Stored, Float16> || kSame<Stored, BFloat16>) {
    return widen(narrow<Stored>(value));
  } else {
    return value;
  }
}

template <class Value, class Stored, class From>
Value converted(From from) {
  if constexpr (kIsComplex<Value>) {
    using Part = decltype(Value::re);
    if constexpr (kIsComplex<From>) {
      return {static_cast<Part>(from.re), static_cast<Part>(from.im)};
    } else {
      return {static_cast<Part>(from), 0};
    }
  } else {
    return rounded_to<Stored>(static_cast<Value>(from));
  }
}

// BLAS's rule: a factor of zero keeps its term out, NaN or not.
template <class T>
T add_term(T factor, T value, T sum) {
  return is_zero(factor) ? sum : multiply_add(factor, value, sum);
}

template <class T>
Complex<T> operator-(Complex<T> a) {
  return {-a.re, -a.im};
}

template <class T>
Complex<T> operator-(Complex<T> a, Complex<T> b) {
  return a + -b;
}

template <class T>
Complex<T> operator*(Complex<T> a, Complex<T> b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

inline float larger(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

inline float smaller(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

inline double larger(double a, double b) { return a != a || b != b ? a + b : fmax(a, b); }
inline double smaller(double a, double b) { return a != a || b != b ? a + b : fmin(a, b); }

// Within 2 ulp over the whole range, with no slow path to call.
inline float quotient(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

inline double quotient(double a, double b) { return a / b; }

// One step of Newton's method rounds it almost always as sqrt does, with no slow path to call.
inline float square_root(float value) {
  float root, inverse;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(root) : "f"(value));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(root));
  const float refined = fmaf(fmaf(-root, root, value), 0.5f * inverse, root);
  return refined > 0 ? refined : root;  // at zero and infinity the step gives NaN
}

inline double square_root(double value) { return sqrt(value); }

template <class T>
T sign(T value) {
  return value > 0 ? 1 : value < 0 ? -1 : value;
}

template <class T>
T logistic(T value) {
  return quotient(T{1}, 1 + exp(-value));
}

// The compiler would turn a product by 2 into a sum, which it could not fuse with the next sum.
inline float unseen(float constant) {
  asm("" : "+f"(constant));
  return constant;
}

// It errs about as one more rounding of `value` would. Squaring gives the subnormal results.
inline float quick_exp(float value) {
  value *= 0.72134752f;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value * value;
}

inline float rough_logistic(float value) {
  value *= -1.44269504f;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  value += 1;
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

inline float rough_tanh(float value) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(value));
  return value;
}

}  // namespace jax_gemm
