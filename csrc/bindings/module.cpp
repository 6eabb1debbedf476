#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "bindings/build_id.h"
#include "bindings/fingerprint.h"
#include "bindings/queue.h"
#include "cpu/backend.h"
#include "cuda/runtime.h"

PYBIND11_MODULE(_C, module) {
  using namespace fastinf;
  bind_queue(module);
  module.def("build_id", build_id);
  module.def("fingerprint", fingerprint);
  module.def("cpu_instruction_sets", cpu::instruction_sets);
  module.def("cpu_backend", cpu::make_backend);
  module.def("cuda_architectures", cuda::architectures);
  module.def("cuda_runtime_version", cuda::runtime_version);
  module.def("cuda_driver_version", cuda::driver_version);
  module.def("cuda_backend", cuda::make_backend);
}
