// Small kernels that test the emulator itself, some of them with a bug that can be switched on.
#pragma once

#include <string_view>

#include "cuda/context.h"

namespace fastinf::cuda {

void launch_probe(std::string_view name, const LaunchShape& shape, const Context& context,
                  void* out, const void* in, int option);

}  // namespace fastinf::cuda
