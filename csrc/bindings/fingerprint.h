#pragma once

#include <pybind11/pybind11.h>

namespace fastinf {

// Returns bytes that hold each object's class, the identity of each thing in those that are dicts,
// lists or sets, and each tensor's address, device, dtype, shape and strides. Returns None if
// DLPack cannot describe one of the tensors.
pybind11::object fingerprint(const pybind11::list& objects, const pybind11::list& tensors);

}  // namespace fastinf
