#include "simulated/cuda/kernel.h"

#include <map>
#include <mutex>
#include <optional>

#include "simulated/cuda/code.h"
#include "simulated/cuda/memory.h"
#include "simulated/cuda/spoiler.h"

namespace fastinf::simulated {
namespace {

FaultChooser& fault_chooser = *new FaultChooser;

struct Allowances {
  std::mutex mutex;
  std::map<std::pair<int, const void*>, int> bytes;  // by GPU and kernel
};

Allowances& allowances = *new Allowances;

struct Trace {
  std::mutex mutex;
  std::optional<ptx::Counters> blank;  // what each launch starts with, while a trace runs
  std::vector<LaunchRecord> launches;
};

Trace& trace = *new Trace;

std::optional<ptx::Counters> counters_if_tracing() {
  const std::lock_guard lock(trace.mutex);
  return trace.blank;
}

int64_t allowed_shared_bytes(int device, const void* entry) {
  const std::lock_guard lock(allowances.mutex);
  const auto found = allowances.bytes.find({device, entry});
  return found == allowances.bytes.end() ? 48 * 1024 : found->second;
}

// The limits are those of the programming guide's table of compute capabilities.
void check_launch(int device, const std::string& name, const cudaKernelNodeParams& launch) {
  const dim3 grid = launch.gridDim, block = launch.blockDim;
  if (!grid.x || !grid.y || !grid.z || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535) {
    violate(cudaErrorInvalidConfiguration, name + " has an empty or oversized grid");
  }
  if (!block.x || block.x > 1024 || block.y != 1 || block.z != 1) {
    violate(cudaErrorInvalidConfiguration, name + " needs one row of 1 to 1024 threads");
  }
  if (launch.sharedMemBytes > allowed_shared_bytes(device, launch.func)) {
    violate(cudaErrorInvalidValue,
            name + " has more shared memory than it opted in to on this GPU");
  }
}

class BoundKernel {
 public:
  BoundKernel(int device, const Function& function, const cudaKernelNodeParams& launch)
      : device_(device),
        function_(function),
        shape_{{launch.gridDim.x, launch.gridDim.y, launch.gridDim.z},
               {launch.blockDim.x, 1, 1},
               launch.sharedMemBytes},
        parameters_(ptx::pack(function.kernel, launch.kernelParams)) {
    ptx::check_block(function.kernel, shape_.block);
  }

  // As on a GPU, a fault is not the launch's error but that of every later call.
  void operator()(Occasion occasion) {
    const std::string& name = function_.name;
    try {
      check_sticky_error(device_);
      count("kernels");
      count("kernel " + name);
      if (occasion.dependent) count("dependent kernels");
      run(fault_chooser ? fault_chooser(name, occasion.in_graph, occasion.dependent) : Fault::kNone,
          occasion.dependent);
    } catch (const CudaError& error) {
      set_sticky_error(device_, error);
    } catch (const ptx::Fault& error) {
      note_violation(error.what());
      set_sticky_error(device_, {cudaErrorLaunchFailure, error.what()});
    }
  }

 private:
  void run(Fault fault, bool dependent) {
    if (fault == Fault::kTrap) {
      throw CudaError(cudaErrorIllegalAddress, "planted in " + function_.name);
    }
    std::optional<ptx::Counters> counters = counters_if_tracing();
    ptx::Launch launch = shape_;
    launch.parameters = parameters_;
    launch.find_allocation = [&](uintptr_t address) { return find_allocation(device_, address); };
    launch.dependent = dependent;
    launch.seed = settings().seed;
    launch.rough = settings().rough;
    launch.skips_first_block = fault == Fault::kSkipBlock;
    launch.counters = counters ? &*counters : nullptr;

    std::optional<Spoiler> spoiler;
    if (fault == Fault::kSpoil) spoiler.emplace(device_, parameters_);
    ptx::run(function_.kernel, launch);
    if (spoiler) spoiler->spoil();
    if (!counters) return;
    const std::lock_guard lock(trace.mutex);
    trace.launches.push_back(
        {function_.name, launch.grid, launch.block[0], launch.shared_bytes, dependent, *counters});
  }

  int device_;
  Function function_;
  ptx::Launch shape_;
  std::vector<std::byte> parameters_;
};

}  // namespace

void set_fault_chooser(FaultChooser chooser) { fault_chooser = std::move(chooser); }

// From the programming guide's table of compute capabilities.
int max_shared_bytes() {
  const int arch = settings().arch;
  if (arch < 80) return 64 * 1024;
  if (arch == 80 || arch == 87) return 163 * 1024;
  return arch < 90 || arch >= 120 ? 99 * 1024 : 227 * 1024;
}

void allow_shared_memory(int device, const void* entry, int bytes) {
  if (bytes < 0 || bytes > max_shared_bytes()) {
    violate(cudaErrorInvalidValue, "a kernel opts in to more shared memory than the GPU has");
  }
  const std::lock_guard lock(allowances.mutex);
  allowances.bytes[{device, entry}] = bytes;
}

void forget_shared_memory_allowances() {
  const std::lock_guard lock(allowances.mutex);
  allowances.bytes.clear();
}

Work bind_kernel(int device, const cudaKernelNodeParams& launch) {
  try {
    const Function function = find_function(launch.func);
    check_launch(device, function.name, launch);
    return {device, BoundKernel(device, function, launch)};
  } catch (const ptx::Fault& fault) {
    violate(cudaErrorInvalidValue, fault.what());
  }
}

void start_trace(std::vector<ptx::Counters::AddressRange> watched) {
  const std::lock_guard lock(trace.mutex);
  if (trace.blank) throw std::logic_error("a trace is already running");
  trace.blank = ptx::Counters{std::move(watched)};
}

std::vector<LaunchRecord> stop_trace() {
  const std::lock_guard lock(trace.mutex);
  trace.blank.reset();
  return std::exchange(trace.launches, {});
}

}  // namespace fastinf::simulated
