// The product on the CPU, as plain loops over the same axes and strides that the kernels get.
#include <array>
#include <vector>

#include "handlers.h"
#include "host_numeric.h"
#include "words.h"

namespace jax_gemm {
namespace {

namespace ffi = xla::ffi;

constexpr int64_t kLoopsVersion = 1;
constexpr int64_t kMaxAxes = 128;

// Element offsets into a, b and c.
using Offsets = std::array<int64_t, 3>;

struct Axis {
  int64_t size;
  Offsets strides;
};

struct Loops {
  std::vector<Axis> kept, summed;
};

Loops DecodeLoops(std::string_view encoded, const std::array<ffi::AnyBuffer, 3>& buffers) {
  WordReader reader(encoded);
  reader.ExpectVersion(kLoopsVersion);
  Loops loops;
  Offsets reach{};
  for (std::vector<Axis>* axes : {&loops.kept, &loops.summed}) {
    axes->resize(reader.Word("axis count", 1, kMaxAxes));
    for (Axis& axis : *axes) {
      axis.size = reader.Word("axis size", 1, kInt64Max);
      for (size_t index = 0; index < buffers.size(); ++index) {
        axis.strides[index] = reader.Word("stride", 0, kInt64Max);
        reach[index] = Extend(reach[index], axis.size, axis.strides[index]);
      }
    }
  }
  reader.ExpectEnd();
  for (size_t index = 0; index < buffers.size(); ++index) {
    const int64_t count = buffers[index].element_count();
    Require(reach[index] < count, "the recipe reaches element ", reach[index], " of buffer ", index,
            ", which has ", count);
  }
  return loops;
}

template <class Visit>
void ForEach(const std::vector<Axis>& axes, size_t depth, Offsets at, const Visit& visit) {
  const Axis& axis = axes[depth];
  for (int64_t step = 0; step < axis.size; ++step) {
    if (depth + 1 == axes.size()) {
      visit(at);
    } else {
      ForEach(axes, depth + 1, at, visit);
    }
    if (step + 1 == axis.size) break;  // one more stride is unchecked, and could overflow
    for (size_t index = 0; index < at.size(); ++index) at[index] += axis.strides[index];
  }
}

template <class In, class Out = In>
void Multiply(const Loops& loops, const std::array<ffi::AnyBuffer, 3>& buffers) {
  const auto* a = static_cast<const typename In::Stored*>(buffers[0].untyped_data());
  const auto* b = static_cast<const typename In::Stored*>(buffers[1].untyped_data());
  auto* c = static_cast<typename Out::Stored*>(buffers[2].untyped_data());
  ForEach(loops.kept, 0, {}, [&](const Offsets& output) {
    typename In::Sum sum{};
    ForEach(loops.summed, 0, output, [&](const Offsets& term) {
      sum = MultiplyAdd(In::Widen(a[term[0]]), In::Widen(b[term[1]]), sum);
    });
    c[output[2]] = Out::Narrow(sum);
  });
}

using Multiplier = void (*)(const Loops&, const std::array<ffi::AnyBuffer, 3>&);

Multiplier FindMultiplier(ffi::DataType in, ffi::DataType out) {
  if (in == ffi::F16 && out == ffi::F32) return Multiply<Float16, Plain<float>>;
  if (in == ffi::BF16 && out == ffi::F32) return Multiply<BFloat16, Plain<float>>;
  if (in != out) return nullptr;
  // Unsigned arithmetic wraps around, and gives signed integers the same bits.
  switch (in) {
    case ffi::PRED:
      return Multiply<Plain<uint8_t, bool>>;
    case ffi::S8:
    case ffi::U8:
      return Multiply<Plain<uint8_t, uint32_t>>;
    case ffi::S16:
    case ffi::U16:
      return Multiply<Plain<uint16_t, uint32_t>>;
    case ffi::S32:
    case ffi::U32:
      return Multiply<Plain<uint32_t>>;
    case ffi::S64:
    case ffi::U64:
      return Multiply<Plain<uint64_t>>;
    case ffi::F16:
      return Multiply<Float16>;
    case ffi::BF16:
      return Multiply<BFloat16>;
    case ffi::F32:
      return Multiply<Plain<float>>;
    case ffi::F64:
      return Multiply<Plain<double>>;
    case ffi::C64:
      return Multiply<Plain<std::complex<float>>>;
    case ffi::C128:
      return Multiply<Plain<std::complex<double>>>;
    default:
      return nullptr;
  }
}

ffi::Error Host(ffi::AnyBuffer a, ffi::AnyBuffer b, ffi::Result<ffi::AnyBuffer> c,
                std::string_view encoded) {
  return ReportErrors([&] {
    const Multiplier multiply = FindMultiplier(a.element_type(), c->element_type());
    Require(multiply && a.element_type() == b.element_type(), "host cannot multiply ",
            a.element_type(), " by ", b.element_type(), " into ", c->element_type());
    const std::array<ffi::AnyBuffer, 3> buffers{a, b, *c};
    multiply(DecodeLoops(encoded, buffers), buffers);
  });
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxGemmHost, Host,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attr<std::string_view>("recipe"));

}  // namespace jax_gemm
