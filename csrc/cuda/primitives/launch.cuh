// The one place where a kernel is launched.
#pragma once

#include <type_traits>

#include "cuda/context.h"
#include "cuda/primitives/ptx.cuh"

namespace fastinf::cuda {

// Every kernel calls ptx::wait_for_previous_kernel before it writes anything or reads activations.
template <typename... Parameters>
void launch(const char* name, void (*kernel)(Parameters...), const LaunchShape& shape,
            const Context& context, std::type_identity_t<Parameters>... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "a kernel takes 4 KiB of arguments");
  static_assert((std::is_trivially_copyable_v<Parameters> && ...), "arguments go over as bytes");
  void* addresses[] = {&arguments...};
  const void* entry = reinterpret_cast<const void*>(kernel);
  submit({name, entry, shape, context.dependent, addresses}, context);
}

}  // namespace fastinf::cuda
