// The CUDA back end on a real device: its properties, its graphs, and why it may be unusable.
#include "cuda/runtime.h"

#include <cuda.h>
#include <cuda_runtime.h>
#include <dlfcn.h>

#include <algorithm>
#include <iterator>
#include <sstream>

#include "cuda/backend.h"
#include "cuda/primitives/launch.cuh"

namespace fastinf::cuda {
namespace {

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

template <auto kDestroy>
struct Destroy {
  void operator()(auto* handle) const { kDestroy(handle); }
};

using OwnedStream = std::unique_ptr<CUstream_st, Destroy<cudaStreamDestroy>>;
using OwnedGraph = std::unique_ptr<CUgraph_st, Destroy<cudaGraphDestroy>>;
using OwnedExecutable = std::unique_ptr<CUgraphExec_st, Destroy<cudaGraphExecDestroy>>;

class DeviceGraph : public Graph {
 public:
  DeviceGraph(int index, OwnedExecutable executable)
      : index_(index), executable_(std::move(executable)) {}

  void launch(void* stream) const override {
    const DeviceScope scope(index_);
    check(cudaGraphLaunch(executable_.get(), static_cast<cudaStream_t>(stream)),
          "launching a graph");
  }

 private:
  int index_;
  OwnedExecutable executable_;
};

class DeviceBackend : public KernelBackend {
 public:
  DeviceBackend(int index, DeviceProperties properties)
      : KernelBackend(properties), index_(index) {}

  std::string name() const override { return "sm_" + std::to_string(properties_.arch); }
  Device device() const override { return {Device::Kind::kCuda, index_}; }

  void run(const Op& op, const Launch& launch) const override {
    const DeviceScope scope(index_);
    KernelBackend::run(op, launch);
  }

  // On a private stream and in relaxed mode, so that other threads carry on undisturbed.
  std::unique_ptr<Graph> capture(const std::function<void(void*)>& enqueue) const override {
    const DeviceScope scope(index_);
    cudaStream_t stream;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
    const OwnedStream owned_stream(stream);

    cudaGraph_t graph = nullptr;
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "starting a capture");
    try {
      enqueue(stream);
    } catch (...) {
      if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
      throw;
    }
    check(cudaStreamEndCapture(stream, &graph), "ending a capture");
    const OwnedGraph owned_graph(graph);

    cudaGraphExec_t executable;
    check(cudaGraphInstantiateWithFlags(&executable, graph, 0), "instantiating a graph");
    return std::make_unique<DeviceGraph>(index_, OwnedExecutable(executable));
  }

 private:
  int index_;
};

std::string version_text(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

// The driver takes machine code of the GPU's own major version, or else compiles PTX; of either,
// the newest that is no newer than the GPU. Gives 0 where there is neither.
int running_architecture(int gpu) {
  int machine_code = 0, ptx = 0;
  for (const std::string& name : architectures()) {
    const int arch = std::stoi(name.substr(name.find('_') + 1));
    if (arch > gpu) continue;
    if (name.starts_with("compute")) ptx = std::max(ptx, arch);
    if (name.starts_with("sm") && arch / 10 == gpu / 10)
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
  if (const int driver = driver_version(); driver / 1000 < runtime_version() / 1000) {
    throw std::runtime_error(
        "fastinf was built with CUDA " + version_text(runtime_version()) + ", but " +
        (driver ? "the driver only supports CUDA " + version_text(driver) +
                      ": update it, or build fastinf with that toolkit and --no-build-isolation"
                : "there is no NVIDIA driver: install one"));
  }
  const auto attribute = [&](cudaDeviceAttr which) {
    int value;
    check(cudaDeviceGetAttribute(&value, which, index), "reading the GPU's properties");
    return value;
  };
  const int gpu = 10 * attribute(cudaDevAttrComputeCapabilityMajor) +
                  attribute(cudaDevAttrComputeCapabilityMinor);
  const int arch = running_architecture(gpu);
  if (arch == 0) {
    const std::string number = std::to_string(gpu);
    throw std::runtime_error("this fastinf has no code for an sm_" + number +
                             " GPU (it has " FASTINF_CUDA_ARCHITECTURES "): " +
                             (gpu < 75 ? "the kernels need sm_75 or later, so use the CPU"
                                       : "rebuild it with CUDAARCHS=" + number));
  }
  return std::make_shared<DeviceBackend>(
      index, DeviceProperties{arch, attribute(cudaDevAttrMultiProcessorCount),
                              attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)});
}

}  // namespace fastinf::cuda
