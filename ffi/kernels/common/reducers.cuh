// Reduces the rows of an epilogue's results, which are then never stored. A reducer has:
//
//   kPadding            the term that changes nothing
//   take(terms, column) takes a thread's next terms. `column(at)` rises with `at`
//   join(other, shift)  takes what another found, whose columns count from `shift`
//
// Its members are its state, each as wide as a term. The buffer of each result has a state for each
// slot and row, as [member][slot][row], and XLA joins the slots.
#pragma once

#include "common/epilogue.cuh"

namespace jax_gemm {

template <class T, bool kLargest>
constexpr T kExtreme = [] {
  if constexpr (kSame<T, float>) {
    return __builtin_bit_cast(float, kLargest ? 0x7f800000u : 0xff800000u);
  } else if constexpr (kSame<T, double>) {
    return __builtin_bit_cast(double, (kLargest ? 0x7ffull : 0xfffull) << 52);
  } else {
    return static_cast<T>((1ull << (8 * sizeof(T) - 1)) - kLargest);
  }
}();

template <class T>
struct Reducer<Reducing::kSum, T> {
  static constexpr T kPadding = -T{};  // adding +0 would lose the sign of -0
  T total = kPadding;

  template <int kCount, class Column>
  void take(const T (&terms)[kCount], Column) {
#pragma unroll
    for (int at = 0; at < kCount; ++at) total += terms[at];
  }

  void join(const Reducer& other, int) { total += other.total; }
};

template <class T, bool kLargest>
struct ExtremeValue {
  static constexpr T kPadding = kExtreme<T, !kLargest>;
  T value = kPadding;

  template <int kCount, class Column>
  void take(const T (&terms)[kCount], Column) {
#pragma unroll
    for (int at = 0; at < kCount; ++at) join({terms[at]}, 0);
  }

  void join(const ExtremeValue& other, int) {
    if constexpr (kSame<T, float> || kSame<T, double>) {
      value = kLargest ? larger(value, other.value) : smaller(value, other.value);
    } else {
      value = kLargest ? max(value, other.value) : min(value, other.value);
    }
  }
};

// The first NaN, or else the first of equals. If no term beats the padding, the first is right.
template <class T, bool kLargest>
struct ExtremePlace {
  static constexpr T kPadding = kExtreme<T, !kLargest>;
  T value = kPadding;
  Either<sizeof(T) == 8, i64, int> place = 0;

  template <int kCount, class Column>
  void take(const T (&terms)[kCount], Column column) {
#pragma unroll
    for (int at = 0; at < kCount; ++at) {
      const bool wins = beats(terms[at], value);
      value = wins ? terms[at] : value;
      place = wins ? column(at) : place;
    }
  }

  void join(const ExtremePlace& other, int shift) {
    const bool is_earlier = other.place + shift < place;
    if (is_earlier ? !beats(value, other.value) : beats(other.value, value)) {
      value = other.value;
      place = other.place + shift;
    }
  }

  static bool beats(T term, T held) {
    return !(kLargest ? term <= held : term >= held) & (held == held);
  }
};

// Takes terms kCount at a time and keeps the best such group, which is searched only at the end.
// That nearly halves the instructions.
template <class T, bool kLargest, int kCount>
struct ExtremeGroup {
  using Place = ExtremePlace<T, kLargest>;
  ExtremeValue<T, kLargest> best;
  T kept[kCount];
  int start = -1, steps[kCount];

  template <class Column>
  void take(const T (&terms)[kCount], Column column) {
    ExtremeValue<T, kLargest> own{terms[0]};
#pragma unroll
    for (int at = 1; at < kCount; ++at) own.join({terms[at]}, 0);
    const bool wins = (start < 0) | Place::beats(own.value, best.value);
    best = wins ? own : best;
    start = wins ? column(0) : start;
#pragma unroll
    for (int at = 0; at < kCount; ++at) {
      kept[at] = wins ? terms[at] : kept[at];
      steps[at] = column(at) - column(0);
    }
  }

  operator Place() const {
    int step = steps[kCount - 1];
#pragma unroll
    for (int at = kCount - 2; at >= 0; --at) {
      step = kept[at] == best.value || kept[at] != kept[at] ? steps[at] : step;
    }
    return {best.value, start + step};
  }
};

template <class T>
struct Reducer<Reducing::kMax, T> : ExtremeValue<T, true> {};
template <class T>
struct Reducer<Reducing::kMin, T> : ExtremeValue<T, false> {};
template <class T>
struct Reducer<Reducing::kArgmax, T> : ExtremePlace<T, true> {};
template <class T>
struct Reducer<Reducing::kArgmin, T> : ExtremePlace<T, false> {};

// `total` sums exp(term - largest), and means nothing unless `largest` ends up finite or -inf.
template <class T>
struct Reducer<Reducing::kLogsumexp, T> {
  static constexpr T kPadding = kExtreme<T, false>;
  T largest = kPadding, total = 0;

  template <int kCount, class Column>
  void take(const T (&terms)[kCount], Column) {
    T most = largest;
#pragma unroll
    for (int at = 0; at < kCount; ++at) most = larger(most, terms[at]);
    const T base = rebase(most);
#pragma unroll
    for (int at = 0; at < kCount; ++at) total += decay(terms[at] - base);
  }

  void join(const Reducer& other, int) {
    const T base = rebase(larger(largest, other.largest));
    total += other.total * decay(other.largest - base);
  }

 private:
  T rebase(T most) {
    const T base = most == kPadding ? 0 : most;
    total *= decay(largest - base);
    largest = most;
    return base;
  }

  // Its error grows with the exponent's size, but then the term hardly counts.
  static float decay(float exponent) {
    exponent *= 1.44269504f;
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
    return exponent;
  }

  static double decay(double exponent) { return exp(exponent); }
};

// One row's reducers, for the results from number kFirst on. With a kGroup above 2 they take that
// many terms at a time, and are good only for joining to others.
template <class Config, int kGroup = 0, int kFirst = 0>
struct RowReducers {
  static constexpr Reducing kHow = Result<kFirst>::kHow;
  using Term = typename Result<kFirst>::Term;
  using Own = Reducer<kHow, Term>;
  using Others = RowReducers<Config, kGroup, kFirst + 1>;
  static constexpr bool kByGroup =
      kGroup > 2 && (kHow == Reducing::kArgmax || kHow == Reducing::kArgmin);
  static constexpr int kMembers = sizeof(Own) / sizeof(Term);
  using State = Vector<Term, kMembers>;

  Either<kByGroup, ExtremeGroup<Term, kHow == Reducing::kArgmax, kGroup>, Own> own;
  Others others;

  // With kMayEnd, the elements from column `end` on are past the edge.
  template <bool kMayEnd, class Terms, int kCount, class Column>
  __forceinline__ void take(Terms (&elements)[kCount], Column column, int end) {
    if constexpr (kMayEnd) {
#pragma unroll
      for (int at = 0; at < kCount; ++at) pad(elements[at], column(at) >= end);
    }
    Term terms[kCount];
#pragma unroll
    for (int at = 0; at < kCount; ++at) terms[at] = Result<kFirst>::in(elements[at]);
    own.take(terms, column);
    others.template take<false>(elements, column, end);
  }

  __forceinline__ static void pad(auto& element, bool is_past) {
    const Term term = Result<kFirst>::in(element);
    Result<kFirst>::in(element) = is_past ? +Own::kPadding : term;
    Others::pad(element, is_past);
  }

  __forceinline__ void join(const auto& other, int shift) {
    own.join(other.own, shift);
    others.join(other.others, shift);
  }

  // For a whole warp, in which each kLanes neighbours share a row. One of them stores its states.
  template <int kLanes>
  __forceinline__ void store(const EpilogueBuffers& buffers, int slot, i64 row, i64 rows, int slots,
                             bool is_inside) {
#pragma unroll
    for (int mask = 1; mask < kLanes; mask *= 2) {
      State theirs = __builtin_bit_cast(State, own);
#pragma unroll
      for (int at = 0; at < kMembers; ++at)
        theirs.at[at] = __shfl_xor_sync(~0u, theirs.at[at], mask);
      own.join(__builtin_bit_cast(Own, theirs), 0);
    }
    if (is_inside && threadIdx.x % kLanes == 0) {
      Term* target = reinterpret_cast<Term*>(buffers.result<kFirst>()) + slot * rows + row;
      const State state = __builtin_bit_cast(State, own);
#pragma unroll
      for (int at = 0; at < kMembers; ++at) target[at * slots * rows] = state.at[at];
    }
    others.template store<kLanes>(buffers, slot, row, rows, slots, is_inside);
  }
};

template <class Config, int kGroup, int kFirst>
  requires(kFirst == Config::kResults)
struct RowReducers<Config, kGroup, kFirst> {
  template <bool kMayEnd>
  void take(auto&, auto, int) {}
  static void pad(auto&, bool) {}
  void join(const auto&, int) {}
  template <int kLanes>
  void store(const EpilogueBuffers&, int, i64, i64, int, bool) {}
};

}  // namespace jax_gemm
