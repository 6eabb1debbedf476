// The interpreter alone, with no runtime around it. __init__.py says how to call it.
#include "ptx/counters_dict.h"

namespace py = pybind11;

namespace ptx {
namespace {

using Ranges = std::vector<Counters::AddressRange>;

py::dict launch(const Module& module, const std::string& name, Dim grid, uint32_t threads,
                uint32_t shared_bytes, const std::vector<uintptr_t>& arguments,
                const Ranges& allocations, const Ranges& watched, bool dependent, uint64_t seed,
                bool rough) {
  const Kernel& kernel = module.kernel(name);
  const auto parameters = pack(kernel, reinterpret_cast<void* const*>(arguments.data()));
  const auto find_allocation = [&](uintptr_t address) -> std::span<std::byte> {
    for (const auto& [begin, end] : allocations) {
      if (begin <= address && address < end)
        return {reinterpret_cast<std::byte*>(begin), end - begin};
    }
    return {};
  };
  Counters counters{watched};
  {
    const py::gil_scoped_release released;
    run(kernel, {.grid = grid,
                 .block = {threads, 1, 1},
                 .shared_bytes = shared_bytes,
                 .parameters = parameters,
                 .find_allocation = find_allocation,
                 .dependent = dependent,
                 .seed = seed,
                 .rough = rough,
                 .counters = &counters});
  }
  return to_dict(counters);
}

}  // namespace
}  // namespace ptx

PYBIND11_MODULE(_interpreter, module) {
  using namespace ptx;
  py::register_local_exception<Fault>(module, "Fault", PyExc_RuntimeError);
  py::class_<Module>(module, "Module", py::module_local())
      .def(py::init<std::string>())
      .def("kernel_names", &Module::kernel_names)
      .def("coverage",
           [](const Module& self, const std::string& name) { return coverage(self.kernel(name)); })
      .def("source_of",
           [](const Module& self, const std::string& name, size_t instruction) {
             return source_of(self.kernel(name), instruction);
           })
      .def("launch", launch);
}
