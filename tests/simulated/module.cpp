// fastinf's CUDA back end on the simulated runtime, and the controls behind __init__.py.
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "bindings/queue.h"
#include "cuda/runtime.h"
#include "ptx/counters_dict.h"
#include "simulated/aten/device.h"
#include "simulated/cuda/api.h"
#include "simulated/cuda/code.h"
#include "simulated/cuda/kernel.h"
#include "simulated/cuda/stream.h"

namespace py = pybind11;

namespace fastinf::simulated {
namespace {

// Python calls these from torch.cuda.graph.
struct CapturedGraph {
  Graph graph;
  int device;
};

void bind_torch_support(py::module_& module) {
  module.def("install", aten::install);
  module.def("select_device_for_torch", aten::select_device_for_torch);
  module.def("default_generator", [](int device) {
    return py::reinterpret_steal<py::object>(aten::wrap_default_generator(device));
  });
  module.def("resize_storage", [](uintptr_t storage, size_t bytes) {
    aten::resize_storage(reinterpret_cast<void*>(storage), bytes);
  });

  py::class_<CapturedGraph>(module, "CapturedGraph", py::module_local())
      .def("replay", [](const CapturedGraph& self) { self.graph.run(self.device); });
  module.def("begin_capture",
             [](uintptr_t stream) { begin_capture(reinterpret_cast<cudaStream_t>(stream)); });
  module.def("end_capture", [](uintptr_t address) {
    const auto stream = reinterpret_cast<cudaStream_t>(address);
    return CapturedGraph{end_capture(stream).instantiate(), streams().at(stream)->device};
  });
}

py::list stop_trace_as_dicts() {
  using namespace py::literals;
  py::list launches;
  for (const LaunchRecord& launch : stop_trace()) {
    launches.append(py::dict("name"_a = launch.name, "grid"_a = launch.grid,
                             "threads"_a = launch.threads, "shared_bytes"_a = launch.shared_bytes,
                             "dependent"_a = launch.dependent, **ptx::to_dict(launch.counters)));
  }
  return launches;
}

void bind_code(py::module_& module) {
  module.def("set_ptx_folder", set_ptx_folder);
  module.def("generation_for", generation_for);
  module.def("coverage", coverage);
  module.def("start_trace", start_trace);
  module.def("stop_trace", stop_trace_as_dicts);
}

void bind_controls(py::module_& module) {
  py::class_<Settings>(module, "Settings", py::module_local())
      .def_readwrite("devices", &Settings::devices)
      .def_readwrite("arch", &Settings::arch)
      .def_readwrite("sm_count", &Settings::sm_count)
      .def_readwrite("driver", &Settings::driver)
      .def_readwrite("memory", &Settings::memory)
      .def_readwrite("poisoned_bytes", &Settings::poisoned_bytes)
      .def_readwrite("seed", &Settings::seed)
      .def_readwrite("rough", &Settings::rough);
  module.attr("settings") = py::cast(&settings(), py::return_value_policy::reference);

  py::enum_<Fault>(module, "Fault", py::module_local())
      .value("none", Fault::kNone)
      .value("spoil", Fault::kSpoil)
      .value("skip_block", Fault::kSkipBlock)
      .value("trap", Fault::kTrap);

  module.def("set_fault_chooser", set_fault_chooser);
  module.def("set_interceptor", set_interceptor);
  module.def("forget_shared_memory_allowances", forget_shared_memory_allowances);
  module.def("appending_kernel", [] { return reinterpret_cast<uintptr_t>(appending_kernel()); });
  module.def("counts", counts);
  module.def("take_violations", take_violations);
  module.def("has_context", has_context);
  module.def("reset_contexts", reset_contexts);
  module.def("clear_sticky_errors", clear_sticky_errors);
  module.def("live_handles", [] { return graphs().all().size() + executables().all().size(); });
}

}  // namespace
}  // namespace fastinf::simulated

PYBIND11_MODULE(_simulated, module) {
  using namespace fastinf;
  bind_queue(module);
  module.def("cuda_architectures", cuda::architectures);
  module.def("cuda_runtime_version", cuda::runtime_version);
  module.def("cuda_driver_version", cuda::driver_version);
  module.def("cuda_backend", cuda::make_backend);
  simulated::bind_torch_support(module);
  simulated::bind_code(module);
  simulated::bind_controls(module);
}
