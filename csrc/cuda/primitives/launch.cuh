// The one place where a kernel is launched.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>
#include <type_traits>

#include "cuda/context.h"

namespace fastinf::cuda {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  throw std::runtime_error(std::string(action) + ": " + cudaGetErrorString(status));
}

// Every kernel calls ptx::wait_for_previous_kernel before it writes anything or reads activations.
template <typename... Parameters>
void launch(const char* name, void (*kernel)(Parameters...), const LaunchShape& shape,
            const Context& context, const std::type_identity_t<Parameters>&... arguments) {
  if (shape.grid.x > INT32_MAX || shape.grid.y > UINT16_MAX || shape.grid.z > UINT16_MAX) {
    throw std::length_error(std::string(name) + ": the input needs more blocks than a grid holds");
  }
  if (shape.shared_bytes > 48 * 1024) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               context.device.max_shared_bytes),
          name);
  }
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;

  cudaLaunchConfig_t config{};
  config.gridDim = dim3(shape.grid.x, shape.grid.y, shape.grid.z);
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = static_cast<cudaStream_t>(context.stream);
  config.attrs = &overlap;
  config.numAttrs = context.dependent && context.device.arch >= 90 ? 1 : 0;
  check(cudaLaunchKernelEx(&config, kernel, arguments...), name);
}

}  // namespace fastinf::cuda
