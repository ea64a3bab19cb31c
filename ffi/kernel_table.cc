#include "kernel_table.h"

#include <map>
#include <mutex>
#include <shared_mutex>
#include <utility>

#include "errors.h"

namespace jax_gemm {
namespace {

struct Table {
  std::shared_mutex mutex;
  std::map<std::pair<unsigned long long, Digest>, Kernel> kernels;
};

// Never destroyed: XLA's threads can outlive static destructors.
Table& TheTable() {
  static Table* table = new Table;
  return *table;
}

int DeviceAttribute(CUdevice_attribute attribute) {
  CUdevice device;
  int value;
  Check(Cuda().cuCtxGetDevice(&device), "find the current device");
  Check(Cuda().cuDeviceGetAttribute(&value, attribute, device), "query the device");
  return value;
}

CUmodule LoadModule(const Recipe& recipe, std::string_view cubin) {
  const std::string aligned_image(cubin);
  CUmodule module;
  const CUresult status = Cuda().cuModuleLoadData(&module, aligned_image.data());
  if (status == CUDA_SUCCESS) return module;
  throw std::runtime_error(Concat(
      "could not load a kernel compiled for sm_", recipe.capability, " on a GPU of sm_",
      DeviceAttribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
      DeviceAttribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR), ": ", Describe(status)));
}

void AllowAllSharedMemory(CUfunction function) {
  int static_bytes;
  Check(Cuda().cuFuncGetAttribute(&static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function),
        "query the kernel");
  const int limit = DeviceAttribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  Check(Cuda().cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                  limit - static_bytes),
        "raise the kernel's shared memory limit");
}

std::vector<size_t> ParameterBytes(CUfunction function) {
  std::vector<size_t> sizes;
  for (;;) {
    size_t offset, size;
    const CUresult status = Cuda().cuFuncGetParamInfo(function, sizes.size(), &offset, &size);
    if (status == CUDA_ERROR_INVALID_VALUE) return sizes;  // past the last one
    Check(status, "query the kernel's parameters");
    sizes.push_back(size);
  }
}

Kernel LoadKernel(const Recipe& recipe, std::string_view cubin) {
  const CUmodule module = LoadModule(recipe, cubin);
  try {
    unsigned count;
    Check(Cuda().cuModuleGetFunctionCount(&count, module), "count the cubin's kernels");
    Require(count == 1, "the cubin holds ", count, " kernels instead of one");
    CUfunction function;
    Check(Cuda().cuModuleEnumerateFunctions(&function, 1, module), "find the cubin's kernel");
    // Lazy loading would otherwise put this off to the first launch, which may be a capture.
    Check(Cuda().cuFuncLoad(function), "load the kernel");
    AllowAllSharedMemory(function);
    return {module, function, ParameterBytes(function)};
  } catch (...) {
    Cuda().cuModuleUnload(module);
    throw;
  }
}

}  // namespace

const Kernel& FindKernel(const ScopedContext& context, const Recipe& recipe,
                         std::string_view cubin) {
  Table& table = TheTable();
  const auto key = std::make_pair(context.id(), recipe.cubin_digest);
  {
    std::shared_lock lock(table.mutex);
    if (auto found = table.kernels.find(key); found != table.kernels.end()) return found->second;
  }
  // Loading can wait for this device, and this device for a collective that another has yet to
  // launch, so the lock is not held. Threads that race here each load a copy; the first is kept.
  const Kernel kernel = LoadKernel(recipe, cubin);
  std::unique_lock lock(table.mutex);
  const auto [kept, is_first] = table.kernels.try_emplace(key, kernel);
  lock.unlock();
  if (!is_first) Check(Cuda().cuModuleUnload(kernel.module), "unload a second copy of a kernel");
  return kept->second;
}

size_t LoadedKernelCount() {
  std::shared_lock lock(TheTable().mutex);
  return TheTable().kernels.size();
}

}  // namespace jax_gemm
