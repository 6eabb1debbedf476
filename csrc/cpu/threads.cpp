#include "cpu/threads.h"

#include <dlfcn.h>
#include <omp.h>

#include <algorithm>
#include <atomic>

namespace fastinf::cpu {
namespace {

// Less than this is done before a second thread has started on it.
constexpr int64_t kMinParallelWork = 1 << 15;
constexpr int kMaxShares = 256;

// OpenMP's thread count belongs to the calling thread, and `torch.set_num_threads` reaches a new
// thread only once torch runs there. So ask torch, through its stable C interface, if it is loaded.
int torch_threads() {
  using Query = int32_t (*)(uint32_t*);
  static const auto query = []() -> Query {
    void* torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
    return torch ? reinterpret_cast<Query>(dlsym(torch, "torch_get_num_threads")) : nullptr;
  }();
  uint32_t threads = 0;
  return query && query(&threads) == 0 ? static_cast<int>(threads) : omp_get_max_threads();
}

// One thread's consecutive tasks. Its counter has a cache line to itself, and so is uncontended
// until the threads that finish early come to take what is left.
struct alignas(64) Share {
  int64_t next, end;
};

}  // namespace

// Never a part of the team: libgomp ends the threads that a smaller team leaves out.
int threads_for(int64_t work) { return work < kMinParallelWork ? 1 : torch_threads(); }

void run_tasks(int64_t tasks, int threads, void (*run)(const void*, int64_t), const void* body) {
  if (threads <= 1) {
    for (int64_t task = 0; task < tasks; ++task) run(body, task);
    return;
  }
  const int count = static_cast<int>(std::min<int64_t>({tasks, threads, kMaxShares}));
  Share shares[kMaxShares];
  for (int i = 0; i < count; ++i) shares[i] = {tasks * i / count, tasks * (i + 1) / count};

#pragma omp parallel num_threads(threads)
  {
    const int home = omp_get_thread_num();
    for (int i = 0; i < count; ++i) {
      Share& share = shares[(home + i) % count];
      const std::atomic_ref next(share.next);
      while (next.load(std::memory_order_relaxed) < share.end) {
        const int64_t task = next.fetch_add(1, std::memory_order_relaxed);
        if (task < share.end) run(body, task);
      }
    }
  }
}

}  // namespace fastinf::cpu
