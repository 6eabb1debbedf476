#pragma once

#include "cuda/context.h"

namespace fastinf::emulator {

// A kernel with its arguments bound.
struct Kernel {
  const char* name;
  void (*invoke)(const void* closure);
  const void* closure;
  cuda::LaunchShape shape;
  cuda::Context context;  // its stream is the Gpu that runs the kernel
};

void launch(const Kernel& kernel);

}  // namespace fastinf::emulator
