// Runs the recipes on standard input, for test_sanitizers.py, and prints + or - as each is accepted
// or refused. Every field has an allocation of its own, so AddressSanitizer sees any overrun.
#include <iostream>
#include <map>
#include <stdexcept>

#include "cublas_recipe.h"
#include "host.h"

using namespace jax_gemm;

namespace {

using Bytes = std::vector<char>;

enum Format { kHost, kLaunch, kCublas };

struct Buffer {
  int64_t element_type, elements;
  Bytes data;
};

int64_t ReadWord() {
  int64_t word = 0;
  std::cin.read(reinterpret_cast<char*>(&word), sizeof word);
  return word;
}

Bytes ReadBytes() {
  Bytes bytes(ReadWord());
  std::cin.read(bytes.data(), bytes.size());
  return bytes;
}

void Touch(const char* address) { [[maybe_unused]] volatile char byte = *address; }

// There is no GPU, so these touch the last byte that it would be allowed to.
struct StandIn {
  const std::vector<Buffer>& buffers;

  void operator()(const PointerArgument& pointer) const { buffers.at(pointer.buffer); }

  void operator()(const PointersArgument& pointers) const {
    for (const int64_t buffer : pointers.buffers) {
      if (buffer != kNoBuffer) buffers.at(buffer);
    }
  }

  void operator()(const WordsArgument& words) const { Touch(&words.bytes.back()); }

  void operator()(const TensorMapArgument& map) const {
    int64_t last = map.element_bytes - 1;
    for (uint32_t axis = 0; axis < map.rank; ++axis) {
      last += static_cast<int64_t>(map.sizes[axis] - 1) * int64_t(map.byte_strides[axis]);
    }
    Touch(buffers.at(map.buffer).data.data() + last);
  }

  void operator()(const Recipe& recipe) const {
    for (const Argument& argument : recipe.arguments) std::visit(*this, argument);
  }

  void operator()(const BlasCall& call) const {
    TouchMatrices(call, call.a, call.m, call.k);
    TouchMatrices(call, call.b, call.k, call.n);
    TouchMatrices(call, call.c, call.m, call.n);
  }

  void TouchMatrices(const BlasCall& call, const BlasMatrices& x, int64_t rows,
                     int64_t columns) const {
    static const std::map<cudaDataType, int64_t> kWidths = {
        {CUDA_R_8I, 1},  {CUDA_R_16F, 2}, {CUDA_R_16BF, 2}, {CUDA_R_32I, 4},
        {CUDA_R_32F, 4}, {CUDA_R_64F, 8}, {CUDA_C_32F, 8},  {CUDA_C_64F, 16}};
    if (x.operation != kPlain) std::swap(rows, columns);
    const int64_t bytes =
        call.tables
            ? call.batch * int64_t{sizeof(void*)}
            : kWidths.at(x.type) * (rows + (columns - 1) * x.leading + (call.batch - 1) * x.stride);
    Touch(buffers.at(x.buffer).data.data() + x.byte_offset + bytes - 1);
  }
};

void RunOnHost(std::string_view recipe, std::vector<Buffer>& buffers) {
  std::vector<XLA_FFI_Buffer> described;
  for (Buffer& buffer : buffers) {
    described.push_back({XLA_FFI_Buffer_STRUCT_SIZE, nullptr, XLA_FFI_DataType(buffer.element_type),
                         buffer.data.data(), 1, &buffer.elements});
  }
  std::vector<xla::ffi::AnyBuffer> all;
  for (const XLA_FFI_Buffer& buffer : described) all.emplace_back(&buffer);
  MultiplyOnHost(recipe, {all.begin(), all.end() - 1}, all.back());
}

void Run(int64_t format, std::string_view recipe, std::string_view cubin,
         std::vector<Buffer>& buffers) {
  if (format == kHost) return RunOnHost(recipe, buffers);
  std::vector<BufferType> types;
  for (const Buffer& buffer : buffers) {
    types.push_back({buffer.element_type, static_cast<int64_t>(buffer.data.size())});
  }
  if (format == kLaunch) {
    const std::vector<Pass> passes = DecodePasses(recipe, cubin);
    CheckBuffers(passes.front().recipe.buffers, types);
    for (const Pass& pass : passes) StandIn{buffers}(pass.recipe);
  } else {
    const CublasRecipe decoded = DecodeCublasRecipe(recipe, cubin);
    CheckBuffers(decoded.buffers, types);
    for (const auto& step : decoded.steps) std::visit(StandIn{buffers}, step);
  }
}

}  // namespace

int main() {
  for (int64_t format = ReadWord(); std::cin; format = ReadWord()) {
    const Bytes recipe = ReadBytes(), cubin = ReadBytes();
    std::vector<Buffer> buffers(ReadWord());
    for (Buffer& buffer : buffers) buffer = {ReadWord(), ReadWord(), ReadBytes()};
    try {
      Run(format, {recipe.data(), recipe.size()}, {cubin.data(), cubin.size()}, buffers);
      std::cout << '+' << std::flush;
    } catch (const std::invalid_argument&) {
      std::cout << '-' << std::flush;
    }
  }
}
