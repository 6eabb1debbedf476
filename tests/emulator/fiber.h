// Fibers whose switch is a few instructions and no system call.
#pragma once

#include <cstddef>

namespace fastinf::emulator {

// Where a suspended fiber resumes. The compiler saves every other register around the switch.
struct Fiber {
  void* stack_pointer = nullptr;
  void* frame_pointer = nullptr;
  void (*resume)() = nullptr;
  const void* stack = nullptr;  // the lowest address, for AddressSanitizer
  size_t stack_bytes = 0;
};

// The memory that one fiber after another runs on, above a guard page.
class Stack {
 public:
  explicit Stack(int index);
  Stack(const Stack&) = delete;
  ~Stack();

  // Makes `fiber` begin at `entry`, which calls `finish_switch` first and never returns.
  void start(Fiber& fiber, void (*entry)()) const;

 private:
  char* memory_;
  char* top_;
};

// Inline, because a return from a shared function would be mispredicted on every switch.
[[gnu::always_inline]] inline void jump(Fiber* from, const Fiber* to) {
#if defined(__x86_64__) && !defined(__AVX512F__)
  asm volatile(
      "lea 1f(%%rip), %%rax\n"
      "mov %%rsp, 0(%0)\n"
      "mov %%rbp, 8(%0)\n"
      "mov %%rax, 16(%0)\n"
      "mov 0(%1), %%rsp\n"
      "mov 8(%1), %%rbp\n"
      "jmp *16(%1)\n"
      "1:"
      : "+D"(from), "+S"(to)
      :
      : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0",
        "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11",
        "xmm12", "xmm13", "xmm14", "xmm15", "cc", "memory");
#elif defined(__aarch64__) && !defined(__ARM_FEATURE_SVE)
  register Fiber* x0 asm("x0") = from;
  register const Fiber* x1 asm("x1") = to;
  asm volatile(
      "mov x2, sp\n"
      "adr x16, 1f\n"
      "stp x2, x29, [%0]\n"
      "str x16, [%0, 16]\n"
      "ldp x2, x29, [%1]\n"
      "ldr x16, [%1, 16]\n"
      "mov sp, x2\n"
      "mov x30, xzr\n"  // ends a new fiber's backtrace
      "br x16\n"
      "1: hint 36"  // bti j
      : "+r"(x0), "+r"(x1)
      :
      : "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", "x10", "x11", "x12", "x13", "x14", "x15",
        "x16", "x17", "x18", "x19", "x20", "x21", "x22", "x23", "x24", "x25", "x26", "x27", "x28",
        "x30", "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v8", "v9", "v10", "v11", "v12",
        "v13", "v14", "v15", "v16", "v17", "v18", "v19", "v20", "v21", "v22", "v23", "v24", "v25",
        "v26", "v27", "v28", "v29", "v30", "v31", "cc", "memory");
#else
#error "The fiber switch knows the registers of x86-64 without AVX-512 and aarch64 without SVE"
#endif
}

#ifdef __SANITIZE_ADDRESS__
void switch_fiber(Fiber& from, const Fiber& to);
void finish_switch();
#else
[[gnu::always_inline]] inline void switch_fiber(Fiber& from, const Fiber& to) { jump(&from, &to); }
inline void finish_switch() {}
#endif

}  // namespace fastinf::emulator
