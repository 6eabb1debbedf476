// The CUDA back end on a real device: its properties, its graphs, and why it may be unusable.
#include "cuda/runtime.h"

#include <cuda.h>
#include <cuda_runtime.h>
#include <dlfcn.h>

#include <algorithm>
#include <iterator>
#include <sstream>

#include "cuda/backend.h"

namespace fastinf::cuda {
namespace {

// The first driver that takes programmatic edges in a graph, as R545 does.
constexpr int kProgrammaticEdgesDriver = 12030;

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  throw DeviceError(std::string(action) + ": " + cudaGetErrorString(status),
                    status == cudaErrorMemoryAllocation);
}

// The driver's calls for a thread's current context. The binary must load where there is no driver.
struct ContextCalls {
  ContextCalls() {
    void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
    if (!driver) throw std::runtime_error(std::string("loading the NVIDIA driver: ") + dlerror());
    get = reinterpret_cast<decltype(get)>(dlsym(driver, "cuCtxGetCurrent"));
    set = reinterpret_cast<decltype(set)>(dlsym(driver, "cuCtxSetCurrent"));
  }

  decltype(&cuCtxGetCurrent) get;
  decltype(&cuCtxSetCurrent) set;
};

// Makes a device current for this thread, and then puts back the context that was. Going back with
// cudaSetDevice would create a context, and take memory, on a GPU that the user never touched.
class DeviceScope {
 public:
  explicit DeviceScope(int index) {
    calls().get(&previous_);
    check(cudaSetDevice(index), "selecting the GPU");
  }
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope() { calls().set(previous_); }

 private:
  static const ContextCalls& calls() {
    static const ContextCalls instance;
    return instance;
  }

  CUcontext previous_ = nullptr;
};

dim3 dimensions(const Grid& grid) { return dim3(grid.x, grid.y, grid.z); }

// A CUDA graph, built as a chain of kernel nodes. It is not captured from a stream, for while any
// stream captures, another thread's device-wide synchronise is an error that fails both.
class GraphBuilder {
 public:
  GraphBuilder() { check(cudaGraphCreate(&graph_, 0), "creating a graph"); }
  GraphBuilder(const GraphBuilder&) = delete;
  ~GraphBuilder() { cudaGraphDestroy(graph_); }

  // The runtime copies the arguments.
  void append(const KernelCall& call, bool overlaps) {
    cudaKernelNodeParams parameters{};
    parameters.func = const_cast<void*>(call.entry);
    parameters.gridDim = dimensions(call.shape.grid);
    parameters.blockDim = dim3(call.shape.threads);
    parameters.sharedMemBytes = call.shape.shared_bytes;
    parameters.kernelParams = call.arguments;
    const size_t plain_edges = last_ && !overlaps;
    cudaGraphNode_t node;
    check(cudaGraphAddKernelNode(&node, graph_, plain_edges ? &last_ : nullptr, plain_edges,
                                 &parameters),
          call.name);
    if (last_ && overlaps) add_programmatic_edge(last_, node);
    last_ = node;
  }

  cudaGraphExec_t instantiate() const {
    cudaGraphExec_t executable;
    check(cudaGraphInstantiateWithFlags(&executable, graph_, 0), "instantiating a graph");
    return executable;
  }

 private:
  // `to` may start once every block of `from` has called ptx::launch_dependents.
  void add_programmatic_edge(cudaGraphNode_t from, cudaGraphNode_t to) {
    cudaGraphEdgeData edge{};
    edge.from_port = cudaGraphKernelNodePortProgrammatic;
    edge.type = cudaGraphDependencyTypeProgrammatic;
#if CUDART_VERSION >= 13000
    const cudaError_t status = cudaGraphAddDependencies(graph_, &from, &to, &edge, 1);
#else
    const cudaError_t status = cudaGraphAddDependencies_v2(graph_, &from, &to, &edge, 1);
#endif
    check(status, "adding a programmatic edge to a graph");
  }

  cudaGraph_t graph_;
  cudaGraphNode_t last_ = nullptr;
};

class DeviceGraph : public Graph {
 public:
  DeviceGraph(int index, const GraphBuilder& builder)
      : index_(index), executable_(builder.instantiate()) {}
  DeviceGraph(const DeviceGraph&) = delete;

  // On its own device, or the call might make a context on GPU 0.
  ~DeviceGraph() override {
    try {
      const DeviceScope scope(index_);
      cudaGraphExecDestroy(executable_);
    } catch (const DeviceError&) {
      // The context is broken or gone, as at exit, and has taken the graph with it.
    }
  }

  void launch(void* stream) const override {
    const DeviceScope scope(index_);
    check(cudaGraphLaunch(executable_, static_cast<cudaStream_t>(stream)), "launching a graph");
  }

 private:
  int index_;
  cudaGraphExec_t executable_;
};

class DeviceBackend : public KernelBackend {
 public:
  DeviceBackend(int index, DeviceProperties properties)
      : KernelBackend(properties),
        index_(index),
        can_overlap_(properties.enabled.dependent_launch && properties.arch >= 90 &&
                     driver_version() >= kProgrammaticEdgesDriver) {}

  std::string name() const override { return "sm_" + std::to_string(properties_.arch); }
  Device device() const override { return {Device::Kind::kCuda, index_}; }

  void run(const Op& op, const Launch& launch) const override {
    const DeviceScope scope(index_);
    for_each_kernel(op, launch, [&](const KernelCall& call) {
      allow_shared_memory(call);
      cudaLaunchAttribute overlap{};
      overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
      overlap.val.programmaticStreamSerializationAllowed = 1;

      cudaLaunchConfig_t config{};
      config.gridDim = dimensions(call.shape.grid);
      config.blockDim = dim3(call.shape.threads);
      config.dynamicSmemBytes = call.shape.shared_bytes;
      config.stream = static_cast<cudaStream_t>(launch.stream);
      config.attrs = &overlap;
      config.numAttrs = call.dependent && can_overlap_ ? 1 : 0;
      check(cudaLaunchKernelExC(&config, call.entry, call.arguments), call.name);
    });
  }

  std::unique_ptr<Graph> make_graph(std::span<const Step> steps) const override {
    if (!properties_.enabled.graphs) return nullptr;
    const DeviceScope scope(index_);
    GraphBuilder builder;
    for (const auto& [op, launch] : steps) {
      for_each_kernel(op, launch, [&](const KernelCall& call) {
        allow_shared_memory(call);
        builder.append(call, call.dependent && can_overlap_);
      });
    }
    return std::make_unique<DeviceGraph>(index_, builder);
  }

  std::shared_ptr<Backend> tuned(const Settings& changes) const override {
    return std::make_shared<DeviceBackend>(index_, with_settings(properties_, changes));
  }

 private:
  // Always to the device's limit, so that threads with different sizes cannot undo one another.
  void allow_shared_memory(const KernelCall& call) const {
    if (call.shape.shared_bytes <= kDefaultSharedBytes) return;
    check(cudaFuncSetAttribute(call.entry, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               properties_.max_shared_bytes),
          call.name);
  }

  int index_;
  bool can_overlap_;
};

std::string version_text(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

// Machine code runs on the later GPUs of its major version. Tegra stands apart: Jetson Orin (sm_87)
// and Thor (sm_101 before CUDA 13) share no machine code with other GPUs.
bool runs_machine_code(int gpu, int arch) {
  const auto is_tegra = [](int number) { return number == 87 || number == 101; };
  return arch == gpu || (arch / 10 == gpu / 10 && !is_tegra(gpu) && !is_tegra(arch));
}

// The driver takes machine code that the GPU runs, or else compiles PTX; of either, the newest that
// is no newer than the GPU. Gives 0 where there is neither.
int running_architecture(int gpu, bool with_ptx) {
  int machine_code = 0, ptx = 0;
  for (const std::string& name : architectures()) {
    const int arch = std::stoi(name.substr(name.find('_') + 1));
    if (arch > gpu) continue;
    if (name.starts_with("compute") && with_ptx) ptx = std::max(ptx, arch);
    if (name.starts_with("sm") && runs_machine_code(gpu, arch))
      machine_code = std::max(machine_code, arch);
  }
  return machine_code ? machine_code : ptx;
}

}  // namespace

std::vector<std::string> architectures() {
  std::istringstream names(FASTINF_CUDA_ARCHITECTURES);
  return {std::istream_iterator<std::string>(names), {}};
}

int runtime_version() { return CUDART_VERSION; }

int driver_version() {
  int version = 0;
  cudaDriverGetVersion(&version);
  return version;
}

std::shared_ptr<Backend> make_backend(int index) {
  // Machine code runs on any driver of the toolkit's major version, or of a later one.
  const int driver = driver_version();
  const std::string built = "fastinf was built with CUDA " + version_text(runtime_version());
  const std::string too_old = built + ", but the driver only supports CUDA " + version_text(driver);
  if (driver == 0) throw std::runtime_error(built + ", but there is no NVIDIA driver: install one");
  if (driver / 1000 < runtime_version() / 1000) {
    throw std::runtime_error(too_old +
                             ": update it, or install a wheel from ci/build-wheel, which uses "
                             "CUDA 12");
  }
  const auto attribute = [&](cudaDeviceAttr which) {
    int value;
    check(cudaDeviceGetAttribute(&value, which, index), "reading the GPU's properties");
    return value;
  };
  const int gpu = 10 * attribute(cudaDevAttrComputeCapabilityMajor) +
                  attribute(cudaDevAttrComputeCapabilityMinor);
  // PTX needs a driver that is as new as the toolkit.
  const int arch = running_architecture(gpu, driver >= runtime_version());
  if (arch == 0) {
    const std::string number = std::to_string(gpu);
    if (running_architecture(gpu, true)) {
      throw std::runtime_error(too_old + ", and cannot compile its PTX for an sm_" + number +
                               " GPU: update the driver, or rebuild with CUDAARCHS=" + number);
    }
    throw std::runtime_error("this fastinf has no code for an sm_" + number +
                             " GPU (it has " FASTINF_CUDA_ARCHITECTURES "): " +
                             (gpu < 75 ? "the kernels need sm_75 or later, so use the CPU"
                                       : "rebuild it with CUDAARCHS=" + number));
  }
  return std::make_shared<DeviceBackend>(
      index, DeviceProperties{arch, attribute(cudaDevAttrMultiProcessorCount),
                              attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin), tuning_for(gpu)});
}

}  // namespace fastinf::cuda
