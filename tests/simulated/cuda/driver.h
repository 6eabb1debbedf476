// What torch and the simulated CUDA runtime share, as they would share a driver: the GPUs and
// their contexts. All work is done by the time that the call which asks for it returns.
#pragma once

// Tests and runtime.cpp look these functions up by name.
#pragma GCC visibility push(default)
#include <cuda.h>
#include <cuda_runtime_api.h>
#pragma GCC visibility pop

#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

namespace fastinf::simulated {

inline constexpr int kMaxDevices = 2;
inline constexpr int kNoContext = -1;

struct Settings {
  int devices = kMaxDevices;
  int arch = 90;
  int sm_count = 8;
  int driver = 13000;                 // 1000 * major + 10 * minor
  int64_t memory = int64_t{4} << 30;  // bytes on each GPU
  // New memory is NaN up to this size. Filling all of a large cache would make the host commit it.
  size_t poisoned_bytes = 4 << 20;
  uint64_t seed = 0;   // for the order of blocks and warps
  bool rough = false;  // as ptx::Launch has it
};

// Tests change these only while no other thread uses a GPU.
Settings& settings();

struct CudaError : std::runtime_error {
  CudaError(cudaError_t code, const std::string& why) : std::runtime_error(why), code(code) {}
  cudaError_t code;
};

// Notes a broken rule, so that a test sees it even where the caller ignores the error.
void note_violation(const std::string& rule);
[[noreturn]] void violate(cudaError_t code, const std::string& rule);
std::vector<std::string> take_violations();

void count(const std::string& event);
std::map<std::string, int64_t> counts();

// A context is named by its GPU's index. Each thread has a current one, or kNoContext.
int current_context();
void set_current_context(int device);
// Makes a GPU's context current, and creates it if need be.
void select_device(int device);
bool has_context(int device);
void check_ordinal(int device);

// After a kernel fault, every use of that context fails.
void set_sticky_error(int device, const CudaError& error);
void check_sticky_error(int device);
void clear_sticky_errors();

// Forgets every context and sticky error, as a new process would. Memory and handles stay valid.
void reset_contexts();

// Handles are never reused, so a destroyed one is always recognised.
uintptr_t next_handle();

}  // namespace fastinf::simulated
