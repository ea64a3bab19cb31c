// Reads the little-endian 64-bit words that a custom call's description is written in.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <string_view>

#include "errors.h"

namespace jax_gemm {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

constexpr int64_t kInt32Max = std::numeric_limits<int32_t>::max();
constexpr int64_t kInt64Max = std::numeric_limits<int64_t>::max();

class WordReader {
 public:
  explicit WordReader(std::string_view bytes) : rest_(bytes) {}

  std::string_view Words(const char* field, size_t count) {
    const size_t size = count * sizeof(int64_t);
    Require(size <= rest_.size(), "the recipe ends before its ", field);
    const std::string_view words = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return words;
  }

  int64_t Word(const char* field) {
    int64_t value;
    std::memcpy(&value, Words(field, 1).data(), sizeof value);
    return value;
  }

  int64_t Word(const char* field, int64_t least, int64_t most) {
    const int64_t value = Word(field);
    Require(least <= value && value <= most, "the recipe's ", field, " is ", value, ", outside ",
            least, " to ", most);
    return value;
  }

  int64_t Version(int64_t newest) {
    const int64_t version = Word("version");
    Require(1 <= version && version <= newest, "the recipe has format version ", version,
            ", but this build reads up to ", newest,
            ". Upgrade jax_gemm to run a program exported by a newer release");
    return version;
  }

  void ExpectEnd() const {
    Require(rest_.empty(), "the recipe has ", rest_.size(), " stray bytes");
  }

 private:
  std::string_view rest_;
};

// The furthest offset once an axis is added to `reach`. Saturates, so no size can wrap into range.
inline int64_t Extend(int64_t reach, int64_t size, int64_t stride) {
  int64_t span;
  if (__builtin_mul_overflow(size - 1, stride, &span)) return kInt64Max;
  return __builtin_add_overflow(reach, span, &span) ? kInt64Max : span;
}

}  // namespace jax_gemm
