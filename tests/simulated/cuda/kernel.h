// Kernels as the runtime takes them: checked, with their arguments copied, and then interpreted.
#pragma once

#include <functional>
#include <string>

#include "ptx/interpreter/ptx.h"
#include "simulated/cuda/graph.h"

namespace fastinf::simulated {

// What a test may plant in a launch. tests/simulated/__init__.py describes each.
enum class Fault { kNone, kSpoil, kSkipBlock, kTrap };
using FaultChooser = std::function<Fault(const std::string& kernel, bool in_graph, bool dependent)>;

// Null plants nothing. Tests change it only while no other thread uses a GPU.
void set_fault_chooser(FaultChooser chooser);

// The most that a kernel can opt in to.
int max_shared_bytes();
// Lets a kernel have more than 48 KiB of shared memory, on one GPU.
void allow_shared_memory(int device, const void* entry, int bytes);
void forget_shared_memory_allowances();

Work bind_kernel(int device, const cudaKernelNodeParams& launch);

struct LaunchRecord {
  std::string name;
  ptx::Dim grid;
  uint32_t threads, shared_bytes;
  bool dependent;
  ptx::Counters counters;
};

// Between these two, each launch of any thread leaves a record.
void start_trace(std::vector<ptx::Counters::AddressRange> watched);
std::vector<LaunchRecord> stop_trace();

}  // namespace fastinf::simulated
