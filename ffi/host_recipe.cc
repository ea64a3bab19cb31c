#include "host_recipe.h"

#include <algorithm>

#include "words.h"

namespace jax_gemm {
namespace {

namespace ffi = xla::ffi;

using Buffers = std::vector<ffi::AnyBuffer>;

constexpr int64_t kHostVersion = 1;
constexpr int64_t kMaxAxes = 128;

// What the operands after a and b are.
enum Extras { kNone, kScaling, kIndices, kGroupedRows, kGroupedSums };

std::vector<Axis> ReadAxes(WordReader& reader) {
  std::vector<Axis> axes(reader.Word("axis count", 1, kMaxAxes));
  for (Axis& axis : axes) {
    axis.size = reader.Word("axis size", 1, kInt64Max);
    for (int64_t& stride : axis.strides) stride = reader.Word("stride", 0, kInt64Max);
  }
  return axes;
}

const void* CheckedData(const Buffers& operands, size_t index, size_t bytes) {
  Require(operands[index].size_bytes() == bytes, "buffer ", index, " has ",
          operands[index].size_bytes(), " bytes instead of ", bytes);
  return operands[index].untyped_data();
}

void TakeScaling(HostProduct& product, const Buffers& operands, const ffi::AnyBuffer& result) {
  const size_t scalar_bytes = std::max<size_t>(ffi::ByteWidth(result.element_type()), 4);
  product.alpha = CheckedData(operands, 2, scalar_bytes);
  product.beta = CheckedData(operands, 3, scalar_bytes);
  if (operands.size() > 4) product.addend = CheckedData(operands, 4, result.size_bytes());
}

const int32_t* CheckedStarts(const Buffers& operands, size_t index, int64_t runs, int64_t limit) {
  const auto* starts =
      static_cast<const int32_t*>(CheckedData(operands, index, (runs + 1) * sizeof(int32_t)));
  Require(starts[0] >= 0 && std::is_sorted(starts, starts + runs + 1) && starts[runs] <= limit,
          "the starts of the sums do not rise from 0 to at most ", limit);
  return starts;
}

// Returns the number of matrices that the indices reach in a, b and c.
Offsets TakeIndices(HostProduct& product, const Buffers& operands) {
  const auto integers = [&](size_t index, size_t count) {
    return static_cast<const int32_t*>(CheckedData(operands, index, count * sizeof(int32_t)));
  };
  const int64_t matrices = product.kept[0].size;
  const int64_t pairs = operands.size() > 4 ? operands[2].element_count() : matrices;
  product.a_indices = integers(2, pairs);
  product.b_indices = integers(3, pairs);
  if (operands.size() > 4) product.starts = CheckedStarts(operands, 4, matrices, pairs);
  const auto reached = [&](const int32_t* indices) {
    int64_t count = 1;
    for (int64_t pair = 0; pair < pairs; ++pair) {
      Require(indices[pair] >= 0, "an index is ", indices[pair]);
      count = std::max(count, int64_t{indices[pair]} + 1);
    }
    return count;
  };
  return {reached(product.a_indices), reached(product.b_indices), matrices};
}

// The first kept axis is the rows, with the stride between groups for b.
Offsets TakeGroupedRows(HostProduct& product, const Buffers& operands, int64_t outputs) {
  const int64_t rows = product.kept[0].size, groups = operands[2].element_count() - 1;
  Require(groups > 0, "there are no groups");
  Require(rows <= outputs, "the recipe has ", rows, " rows for a result of ", outputs, " elements");
  const int32_t* starts = CheckedStarts(operands, 2, groups, rows);
  product.row_groups.resize(rows);
  for (int64_t group = 0; group < groups; ++group) {
    std::fill_n(product.row_groups.begin() + starts[group], starts[group + 1] - starts[group],
                group);
  }
  for (int64_t row = 0; row <= rows; ++row) {
    product.row_runs.push_back(std::clamp<int64_t>(row, starts[0], starts[groups]));
  }
  product.b_indices = product.row_groups.data();
  product.starts = product.row_runs.data();
  return {rows, groups, rows};
}

// The first kept axis is the groups, with the strides between rows for a and b.
Offsets TakeGroupedSums(HostProduct& product, const Buffers& operands) {
  const int64_t groups = product.kept[0].size;
  product.starts = CheckedStarts(operands, 2, groups, kInt32Max);
  const int64_t rows = std::max(product.starts[groups], 1);
  return {rows, rows, groups};
}

void CheckReach(const HostProduct& product, size_t index, int64_t first_size, int64_t elements) {
  int64_t reach = 0;
  for (const std::vector<Axis>* axes : {&product.kept, &product.summed}) {
    for (const Axis& axis : *axes) {
      reach =
          Extend(reach, &axis == &product.kept[0] ? first_size : axis.size, axis.strides[index]);
    }
  }
  Require(reach < elements, "the recipe reaches element ", reach, " of buffer ", index,
          ", which has ", elements);
}

// Saturates, as Extend does.
int64_t Times(int64_t left, int64_t right) { return Extend(left, right, left); }

int64_t CountSteps(const std::vector<Axis>& axes) {
  int64_t steps = 1;
  for (const Axis& axis : axes) steps = Times(steps, axis.size);
  return steps;
}

// An axis with strides of zero reaches nowhere, but could still loop for ever.
void CheckSteps(const HostProduct& product, const Buffers& operands, int64_t outputs) {
  const int64_t sums = CountSteps(product.kept), terms = CountSteps(product.summed);
  Require(sums == outputs, "the recipe has ", sums, " sums for a result of ", outputs, " elements");
  const int64_t pairs = Times(operands[0].element_count(), operands[1].element_count());
  Require(terms <= pairs, "the recipe sums ", terms, " terms, but its operands have only ", pairs,
          " pairs of elements");
}

}  // namespace

HostProduct DecodeHostProduct(std::string_view encoded, const Buffers& operands,
                              const ffi::AnyBuffer& result) {
  WordReader reader(encoded);
  reader.Version(kHostVersion);
  HostProduct product{};
  product.conjugate_a = reader.Word("conjugation", 0, 1);
  product.conjugate_b = reader.Word("conjugation", 0, 1);
  const int64_t extras = reader.Word("kind of operands", kNone, kGroupedSums);
  product.kept = ReadAxes(reader);
  product.summed = ReadAxes(reader);
  reader.ExpectEnd();

  const size_t count = operands.size();
  const bool fits = extras == kNone     ? count == 2
                    : extras > kIndices ? count == 3
                                        : count == 4 || count == 5;
  Require(fits, "the call's ", count, " operands do not fit its recipe");
  Require(extras < kIndices || product.kept[0].size <= kInt32Max,
          "the batch is too large to index");
  product.a = operands[0].untyped_data();
  product.b = operands[1].untyped_data();
  product.c = result.untyped_data();
  Offsets first_sizes;
  first_sizes.fill(product.kept[0].size);
  if (extras == kScaling) TakeScaling(product, operands, result);
  if (extras == kIndices) first_sizes = TakeIndices(product, operands);
  if (extras == kGroupedRows)
    first_sizes = TakeGroupedRows(product, operands, result.element_count());
  if (extras == kGroupedSums) first_sizes = TakeGroupedSums(product, operands);
  for (size_t index = 0; index < first_sizes.size(); ++index) {
    const ffi::AnyBuffer& buffer = index < 2 ? operands[index] : result;
    CheckReach(product, index, first_sizes[index], buffer.element_count());
  }
  CheckSteps(product, operands, result.element_count());
  return product;
}

}  // namespace jax_gemm
