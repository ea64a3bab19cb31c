#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "handlers.h"
#include "kernel_table.h"
#include "recipe.h"

namespace nb = nanobind;
using namespace jax_gemm;

namespace {

nb::capsule Capsule(XLA_FFI_Handler* handler) {
  return nb::capsule(reinterpret_cast<void*>(handler));
}

void CheckRecipe(nb::bytes recipe, nb::bytes cubin,
                 const std::vector<std::pair<int64_t, int64_t>>& buffers) {
  std::vector<BufferType> types;
  for (const auto& [element_type, bytes] : buffers) types.push_back({element_type, bytes});
  CheckBuffers(DecodeRecipe({recipe.c_str(), recipe.size()}, {cubin.c_str(), cubin.size()}), types);
}

}  // namespace

NB_MODULE(_jax_gemm_ffi, module) {
  module.attr("jaxlib_version") = JAXLIB_VERSION;
  module.def("host_handler", [] { return Capsule(JaxGemmHost); });
  module.def("launch_handlers", [] {
    nb::dict stages;
    stages["initialize"] = Capsule(JaxGemmLoad);
    stages["execute"] = Capsule(JaxGemmLaunch);
    return stages;
  });
  module.def("check_recipe", CheckRecipe,
             "The launcher's checks, without a GPU. Buffers are (XLA element type, bytes) pairs.");
  module.def("launch_count", LaunchCount);
  module.def("capture_count", CaptureCount);
  module.def("loaded_kernel_count", LoadedKernelCount);
}
