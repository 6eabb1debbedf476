// Stands in for csrc/cuda/primitives/launch.cuh. The kernel has ended when `launch` returns.
#pragma once

#include <stdexcept>
#include <string>
#include <type_traits>

#include "emulator/kernel.h"

namespace fastinf::cuda {

template <typename... Parameters>
void launch(const char* name, void (*kernel)(Parameters...), const LaunchShape& shape,
            const Context& context, const std::type_identity_t<Parameters>&... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "a kernel takes 4 KiB of arguments");
  static_assert((std::is_trivially_copyable_v<Parameters> && ...), "arguments go over as bytes");
  const auto call = [&] { kernel(arguments...); };
  const auto invoke = [](const void* closure) { (*static_cast<decltype(call)*>(closure))(); };
  emulator::launch({name, invoke, &call, shape, context});
}

}  // namespace fastinf::cuda
