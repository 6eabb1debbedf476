#pragma once

#include <pybind11/pybind11.h>

namespace fastinf {

// Adds Backend, Queue and Recording to a module. The emulator's module is built from this too.
void bind_queue(pybind11::module_& module);

}  // namespace fastinf
