#include "simulated/cuda/driver.h"

#include <array>
#include <atomic>
#include <mutex>
#include <optional>
#include <utility>

namespace fastinf::simulated {
namespace {

struct Context {
  bool exists = false;
  std::optional<CudaError> sticky_error;
};

struct Driver {
  std::mutex mutex;
  std::array<Context, kMaxDevices> contexts;
  std::vector<std::string> violations;
  std::map<std::string, int64_t> counts;
};

// Never destroyed, like all of the simulator's state: tensors and graphs may outlive statics.
Driver& driver = *new Driver;
thread_local int thread_context = kNoContext;

}  // namespace

Settings& settings() {
  static Settings instance;
  return instance;
}

void note_violation(const std::string& rule) {
  const std::lock_guard lock(driver.mutex);
  driver.violations.push_back(rule);
}

void violate(cudaError_t code, const std::string& rule) {
  note_violation(rule);
  throw CudaError(code, rule);
}

std::vector<std::string> take_violations() {
  const std::lock_guard lock(driver.mutex);
  return std::exchange(driver.violations, {});
}

void count(const std::string& event) {
  const std::lock_guard lock(driver.mutex);
  ++driver.counts[event];
}

std::map<std::string, int64_t> counts() {
  const std::lock_guard lock(driver.mutex);
  return driver.counts;
}

int current_context() { return thread_context; }
void set_current_context(int device) { thread_context = device; }

void select_device(int device) {
  check_ordinal(device);
  thread_context = device;
  const std::lock_guard lock(driver.mutex);
  driver.contexts[device].exists = true;
}

bool has_context(int device) {
  const std::lock_guard lock(driver.mutex);
  return driver.contexts.at(device).exists;
}

void check_ordinal(int device) {
  if (device < 0 || device >= settings().devices) {
    throw CudaError(cudaErrorInvalidDevice, "there is no GPU " + std::to_string(device));
  }
}

void set_sticky_error(int device, const CudaError& error) {
  const std::lock_guard lock(driver.mutex);
  driver.contexts[device].sticky_error = error;
}

void check_sticky_error(int device) {
  const std::lock_guard lock(driver.mutex);
  if (const auto& error = driver.contexts[device].sticky_error) throw *error;
}

void clear_sticky_errors() {
  const std::lock_guard lock(driver.mutex);
  for (Context& context : driver.contexts) context.sticky_error.reset();
}

void reset_contexts() {
  thread_context = kNoContext;
  const std::lock_guard lock(driver.mutex);
  driver.contexts = {};
}

uintptr_t next_handle() {
  static std::atomic<uintptr_t> last = 0x1000;
  return last += 16;
}

}  // namespace fastinf::simulated
