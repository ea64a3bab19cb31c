// Element types, what each is summed in, and their arithmetic. The kernels include no CUDA header,
// so NVRTC alone can compile them.
#pragma once

namespace jax_gemm {

// Wider signed integers are stored as unsigned: wrap-around arithmetic gives both the same bits.
using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

struct Bool {
  u8 bits;
};
struct Float16 {
  u16 bits;
};
struct BFloat16 {
  u16 bits;
};
// float8_e4m3fn or float8_e5m2, which only results have.
template <int kExponentBits>
struct Float8 {
  u8 bits;
};
template <class T>
struct alignas(2 * sizeof(T)) Complex {
  T re, im;
};

// Neighbouring elements that move in one instruction.
template <class T, int kCount>
struct alignas(kCount * sizeof(T)) Vector {
  T at[kCount];
};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <bool kIsFirst, class First, class Second>
struct Chosen {
  using Type = First;
};
template <class First, class Second>
struct Chosen<false, First, Second> {
  using Type = Second;
};
template <bool kIsFirst, class First, class Second>
using Either = typename Chosen<kIsFirst, First, Second>::Type;

template <class T>
constexpr bool kIsComplex = false;
template <class T>
constexpr bool kIsComplex<Complex<T>> = true;

template <class T>
constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
T widen(T value) {
  return value;
}
inline u32 widen(i8 value) { return value; }
inline u32 widen(u8 value) { return value; }
inline u32 widen(u16 value) { return value; }
inline bool widen(Bool value) { return value.bits != 0; }
inline float widen(BFloat16 value) { return __uint_as_float(u32{value.bits} << 16); }
inline float widen(Float16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}
template <int kExponentBits>
float widen(Float8<kExponentBits>);

template <class T>
using SumOf = decltype(widen(T{}));

// To the nearest even, and past the largest to inf or else NaN, as XLA does. The hardware's own
// conversion saturates, and older cards lack it.
template <int kExponentBits>
Float8<kExponentBits> rounded_to_fp8(float value) {
  constexpr int kMantissaBits = 7 - kExponentBits;
  constexpr u32 kLeastExponent = 129 - (1 << (kExponentBits - 1)), kTooLarge = (127 + 17) << 23;
  const u32 bits = __float_as_uint(value), magnitude = min(bits & 0x7fffffff, kTooLarge);
  const u32 exponent = max(magnitude >> 23, kLeastExponent);
  // The last place of this power of two is that of the code, so adding it rounds.
  const u32 power = (exponent + 23 - kMantissaBits) << 23;
  const u32 steps = __float_as_uint(__uint_as_float(magnitude) + __uint_as_float(power)) - power;
  const u32 most = kExponentBits == 4 || value != value ? 0x7f : 0x7c;
  const u32 code = min(((exponent - kLeastExponent) << kMantissaBits) + steps, most);
  return {static_cast<u8>(code | (bits >> 24 & 0x80))};
}

template <class T>
T narrow(SumOf<T> sum) {
  T value;
  if constexpr (kSame<T, Float16>) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(value.bits) : "f"(sum));
  } else if constexpr (kSame<T, BFloat16>) {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(value.bits) : "f"(sum));
  } else if constexpr (kSame<T, Float8<4>> || kSame<T, Float8<5>>) {
    value = rounded_to_fp8<kSame<T, Float8<4>> ? 4 : 5>(sum);
  } else if constexpr (kSame<T, Bool>) {
    value.bits = sum;
  } else {
    value = static_cast<T>(sum);
  }
  return value;
}

// Two sums rounded to a 16-bit float type, the first in the low half.
template <class T>
u32 narrow_packed(float first, float second) {
  u32 bits;
  if constexpr (kSame<T, Float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  } else {
    static_assert(kSame<T, BFloat16>);
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  }
  return bits;
}

// To global memory in one instruction. Left to itself, the compiler splits some such stores.
template <class T>
void store_whole(T* address, T value) {
  if constexpr (sizeof(T) == 16) {
    const auto halves = __builtin_bit_cast(Vector<u64, 2>, value);
    asm volatile("st.global.v2.b64 [%0], {%1, %2};" ::"l"(__cvta_generic_to_global(address)),
                 "l"(halves.at[0]), "l"(halves.at[1]));
  } else if constexpr (sizeof(T) == 8) {
    asm volatile("st.global.b64 [%0], %1;" ::"l"(__cvta_generic_to_global(address)),
                 "l"(__builtin_bit_cast(u64, value)));
  } else {
    *address = value;
  }
}

// Rounds two sums and writes them, in one access, to an address aligned for both.
template <class T, class Sum>
void store_pair(T* address, Sum first, Sum second) {
  if constexpr (kSame<T, Float16> || kSame<T, BFloat16>) {
    *reinterpret_cast<u32*>(address) = narrow_packed<T>(first, second);
  } else {
    *reinterpret_cast<Vector<T, 2>*>(address) = {narrow<T>(first), narrow<T>(second)};
  }
}

template <class T>
bool is_zero(T value) {
  return value == T{};
}

template <class T>
bool is_zero(Complex<T> value) {
  return value.re == 0 && value.im == 0;
}

template <bool kConjugate, class T>
T conjugate_if(T value) {
  if constexpr (kConjugate) value.im = -value.im;
  return value;
}

template <class T>
T multiply_add(T a, T b, T sum) {
  return a * b + sum;
}

inline bool multiply_add(bool a, bool b, bool sum) { return sum | (a & b); }

template <class T>
Complex<T> multiply_add(Complex<T> a, Complex<T> b, Complex<T> sum) {
  return {fma(-a.im, b.im, fma(a.re, b.re, sum.re)), fma(a.im, b.re, fma(a.re, b.im, sum.im))};
}

template <class T>
Complex<T> multiply_add(T a, Complex<T> b, Complex<T> sum) {
  return {fma(a, b.re, sum.re), fma(a, b.im, sum.im)};
}

template <class T>
Complex<T> multiply_add(Complex<T> a, T b, Complex<T> sum) {
  return multiply_add(b, a, sum);
}

template <class T>
Complex<T> operator+(Complex<T> a, Complex<T> b) {
  return {a.re + b.re, a.im + b.im};
}

}  // namespace jax_gemm
