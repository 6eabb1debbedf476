#include "emulator/fiber.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <new>

namespace fastinf::emulator {
namespace {

constexpr size_t kGuardPageBytes = 64 * 1024;  // a whole page on any system
constexpr size_t kStackBytes = 256 * 1024;

}  // namespace

Stack::Stack(int index) {
  void* memory = mmap(nullptr, kGuardPageBytes + kStackBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  if (memory == MAP_FAILED || mprotect(memory, kGuardPageBytes, PROT_NONE)) throw std::bad_alloc();
  memory_ = static_cast<char*>(memory);
  // Staggered, or the frames of a warp's lanes would all fall into the same cache sets.
  top_ = memory_ + kGuardPageBytes + kStackBytes - 64 - index % 32 * 13 * 64;
}

Stack::~Stack() {
  ASAN_UNPOISON_MEMORY_REGION(memory_ + kGuardPageBytes, kStackBytes);
  munmap(memory_, kGuardPageBytes + kStackBytes);
}

void Stack::start(Fiber& fiber, void (*entry)()) const {
  // The last fiber never left its frames, so their red zones are still there.
  if (char* used = static_cast<char*>(fiber.stack_pointer)) {
    ASAN_UNPOISON_MEMORY_REGION(used, top_ - used);
  }
#ifdef __x86_64__
  char* first_frame = top_ - 8;  // as after a call; the return address is null
#else
  char* first_frame = top_;
#endif
  fiber = {first_frame, nullptr, entry, memory_ + kGuardPageBytes, kStackBytes};
}

#ifdef __SANITIZE_ADDRESS__
static thread_local Fiber* suspended;

void switch_fiber(Fiber& from, const Fiber& to) {
  suspended = &from;
  __sanitizer_start_switch_fiber(nullptr, to.stack, to.stack_bytes);
  jump(&from, &to);
  finish_switch();
}

// This is also how the host thread's own fiber learns its bounds.
void finish_switch() {
  __sanitizer_finish_switch_fiber(nullptr, &suspended->stack, &suspended->stack_bytes);
}
#endif

}  // namespace fastinf::emulator
