// The code that a GPU runs: for each kernel that nvcc's host code registers, its PTX.
#pragma once

#include <map>
#include <string>

#include "ptx/interpreter/ptx.h"

namespace fastinf::simulated {

// The folder holds NAME.sm_GENERATION.ptx. A generation's files are read when it is first used.
void set_ptx_folder(const std::string& folder);

// The generation whose PTX a GPU runs, or 0 if the build has none for it. That is the newest one
// that is no newer than the GPU. From sm_80 on the kernels differ only in hints and in dependent
// launch, so there the oldest later one stands in for a missing one.
int generation_for(int arch);

struct Function {
  std::string name;  // as launched: "gemv" for gemv_kernel<float, 4>
  const ptx::Kernel& kernel;
};

// The kernel behind a host function, on GPUs as they are set. Throws ptx::Fault if there is none.
Function find_function(const void* entry);

// For tests of the runtime: each block does `*number = *number * 10 + digit`.
const void* appending_kernel();

// By generation and kernel, for those that were used: ptx::coverage.
std::map<int, std::map<std::string, std::string>> coverage();

}  // namespace fastinf::simulated
