#pragma once

#include <pybind11/pybind11.h>

namespace fastinf {

// Adds Backend, Queue and Recording to a module. The simulated GPU's module has them too.
void bind_queue(pybind11::module_& module);

}  // namespace fastinf
