// The CUDA back end as the bindings see it. A CPU-only build links absent.cpp behind this header.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ops/backend.h"

namespace fastinf::cuda {

// What the binary holds, such as "sm_90" and, for PTX, "compute_120". Empty in a CPU-only build.
std::vector<std::string> architectures();

// 1000 * major + 10 * minor; 0 where there is no runtime or no driver.
int runtime_version();
int driver_version();

// Throws std::runtime_error, with the remedy, where the kernels cannot run on this device.
std::shared_ptr<Backend> make_backend(int device_index);

}  // namespace fastinf::cuda
