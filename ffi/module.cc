#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "cublas_library.h"
#include "cublas_recipe.h"
#include "handlers.h"
#include "kernel_table.h"
#include "recipe.h"

namespace nb = nanobind;
using namespace jax_gemm;

namespace {

nb::capsule Capsule(XLA_FFI_Handler* handler) {
  return nb::capsule(reinterpret_cast<void*>(handler));
}

nb::dict Stages(XLA_FFI_Handler* initialize, XLA_FFI_Handler* execute) {
  nb::dict stages;
  stages["initialize"] = Capsule(initialize);
  stages["execute"] = Capsule(execute);
  return stages;
}

Recipe DecodeFirstLaunch(std::string_view encoded, std::string_view cubins) {
  return DecodePasses(encoded, cubins).front().recipe;
}

template <auto decode>
void CheckRecipe(nb::bytes recipe, nb::bytes cubin,
                 const std::vector<std::pair<int64_t, int64_t>>& buffers) {
  std::vector<BufferType> types;
  for (const auto& [element_type, bytes] : buffers) types.push_back({element_type, bytes});
  CheckBuffers(decode({recipe.c_str(), recipe.size()}, {cubin.c_str(), cubin.size()}).buffers,
               types);
}

}  // namespace

NB_MODULE(_jax_gemm_ffi, module) {
  module.attr("jaxlib_version") = JAXLIB_VERSION;
  module.def("host_handler", [] { return Capsule(JaxGemmHost); });
  module.def("host_to_complex_handler", [] { return Capsule(JaxGemmHostToComplex); });
  module.def("launch_handlers", [] { return Stages(JaxGemmLoad, JaxGemmLaunch); });
  module.def("cublas_handlers", [] { return Stages(JaxGemmCublasPrepare, JaxGemmCublas); });
  module.def("check_recipe", CheckRecipe<DecodeFirstLaunch>,
             "The launcher's checks, without a GPU. Buffers are (XLA element type, bytes) pairs.");
  module.def("check_cublas_recipe", CheckRecipe<DecodeCublasRecipe>);
  module.def("launch_count", LaunchCount);
  module.def("capture_count", CaptureCount);
  module.def("loaded_kernel_count", LoadedKernelCount);
  module.def("cublas_handle_count", CublasHandleCount);
}
