#include "driver.h"

#include <dlfcn.h>

#include "errors.h"

namespace jax_gemm {
namespace {

void* FindSymbol(void* library, const char* name) {
  if (void* symbol = dlsym(library, name)) return symbol;
  throw std::runtime_error(Concat("the CUDA driver lacks ", name, ": install one for CUDA 13"));
}

Driver OpenDriver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) throw std::runtime_error(Concat("could not open the CUDA driver: ", dlerror()));
  Driver driver;
// Quoting in a second step lets cuda.h rename a function to its current version first.
#define JAX_GEMM_QUOTE(name) #name
#define JAX_GEMM_FIND(name) \
  driver.name = reinterpret_cast<decltype(driver.name)>(FindSymbol(library, JAX_GEMM_QUOTE(name)));
  JAX_GEMM_DRIVER_FUNCTIONS(JAX_GEMM_FIND)
  return driver;
}

}  // namespace

const Driver& Cuda() {
  static const Driver driver = OpenDriver();
  return driver;
}

std::string Describe(CUresult status) {
  const char* name = nullptr;
  const char* meaning = nullptr;
  if (Cuda().cuGetErrorName(status, &name) != CUDA_SUCCESS ||
      Cuda().cuGetErrorString(status, &meaning) != CUDA_SUCCESS) {
    return Concat("CUDA status ", static_cast<int>(status));
  }
  return Concat(name, " (", meaning, ")");
}

void Check(CUresult status, const char* action) {
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error(Concat("could not ", action, ": ", Describe(status)));
  }
}

ScopedContext::ScopedContext(CUstream stream) {
  CUcontext context;
  Check(Cuda().cuStreamGetCtx(stream, &context), "find the stream's context");
  Check(Cuda().cuCtxGetId(context, &id_), "identify the stream's context");
  Check(Cuda().cuCtxPushCurrent(context), "enter the stream's context");
}

ScopedContext::~ScopedContext() { Cuda().cuCtxPopCurrent(nullptr); }

}  // namespace jax_gemm
