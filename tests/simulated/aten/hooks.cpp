// What torch's CPU libraries ask of its CUDA library.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>

#include <mutex>
#include <set>

#include "simulated/aten/device.h"
#include "simulated/aten/parts.h"

namespace fastinf::simulated::aten {
namespace {

// Host memory that is known to be pinned.
class PinnedAllocator final : public c10::Allocator {
 public:
  static PinnedAllocator& instance() {
    static auto* allocator = new PinnedAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::GetDefaultCPUAllocator()->raw_allocate(bytes);
    const std::lock_guard lock(mutex_);
    live_.insert(data);
    return {data, data, release, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  bool holds(const void* data) {
    const std::lock_guard lock(mutex_);
    return live_.contains(data);
  }

 private:
  static void release(void* data) {
    const std::lock_guard lock(instance().mutex_);
    instance().live_.erase(data);
    c10::GetDefaultCPUAllocator()->raw_deallocate(data);
  }

  std::mutex mutex_;
  std::set<const void*> live_;
};

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return settings().devices > 0; }
  bool hasCUDA() const override { return isAvailable(); }
  int getNumGPUs() const override { return settings().devices; }
  c10::DeviceIndex deviceCount() const override { return settings().devices; }
  c10::DeviceIndex current_device() const override { return aten::current_device(); }
  c10::DeviceIndex getCurrentDevice() const override { return aten::current_device(); }
  bool hasPrimaryContext(c10::DeviceIndex device) const override { return has_context(device); }
  std::string showConfig() const override { return "  - A simulated GPU\n"; }

  c10::Allocator* getCUDADeviceAllocator() const override { return device_allocator(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &PinnedAllocator::instance(); }
  bool isPinnedPtr(const void* data) const override {
    return PinnedAllocator::instance().holds(data);
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return default_generator(device);
  }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return new_generator(device);
  }
};

}  // namespace

void install() {
  at::CUDAHooksRegistry()->Register("CUDAHooks",
                                    [](at::CUDAHooksArgs) { return std::make_unique<Hooks>(); });
  TORCH_CHECK(at::detail::getCUDAHooks().isBuilt(), "torch has settled on having no CUDA");
  c10::SetAllocator(c10::kCUDA, device_allocator());
  install_guard();
  install_fallback();
}

}  // namespace fastinf::simulated::aten
