// Every instruction that kernels use beyond plain C++, one function each, with no fallbacks.
#pragma once

#include <cstdint>

#define FASTINF_DEVICE __device__ __forceinline__

#ifdef __CUDA_ARCH__
#define FASTINF_ARCH (__CUDA_ARCH__ / 10)
#else
#define FASTINF_ARCH 0
#endif

// An instruction that only sm_80 and later have. Dispatch keeps older GPUs away from it.
#if FASTINF_ARCH >= 80
#define FASTINF_SM80_ASM(...) asm volatile(__VA_ARGS__)
#else
#define FASTINF_SM80_ASM(...) __trap()
#endif

namespace fastinf::cuda {

// Sixteen bytes: the widest access, and the unit in which kernels move data.
struct alignas(16) Chunk {
  uint32_t word[4];
};

namespace ptx {

// The architecture being compiled for: 75, 80, 90 and so on.
FASTINF_DEVICE constexpr int arch() { return FASTINF_ARCH; }

// Threads. Every lane of a warp takes part in a shuffle, and every thread in a barrier.

FASTINF_DEVICE void sync_block() { __syncthreads(); }
FASTINF_DEVICE void sync_warp() { __syncwarp(); }

FASTINF_DEVICE uint32_t shuffle(uint32_t value, int lane) { return __shfl_sync(~0u, value, lane); }

FASTINF_DEVICE uint32_t shuffle_xor(uint32_t value, int mask) {
  return __shfl_xor_sync(~0u, value, mask);
}

// Adds one and returns the old count. It releases what the block wrote before its last barrier,
// and acquires, for the block after its next barrier, what earlier arrivals released.
FASTINF_DEVICE int arrive(int32_t* counter) {
  int before;
  asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;"
               : "=r"(before)
               : "l"(counter)
               : "memory");
  return before;
}

// Dependent launch. Both do nothing before sm_90, where kernels never overlap.

FASTINF_DEVICE void launch_dependents() {
#if FASTINF_ARCH >= 90
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

FASTINF_DEVICE void wait_for_previous_kernel() {
#if FASTINF_ARCH >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Global memory. Addresses of chunks are multiples of 16.

FASTINF_DEVICE Chunk load_global(const void* address) {
  const uint4 value = *static_cast<const uint4*>(address);
  return {value.x, value.y, value.z, value.w};
}

// For data that is read once and that no running kernel writes: it bypasses L1. It is not
// `.nc`, for the assembler would then move it below wait_for_previous_kernel.
FASTINF_DEVICE Chunk load_streaming(const void* address) {
  Chunk value;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.word[0]), "=r"(value.word[1]), "=r"(value.word[2]), "=r"(value.word[3])
               : "l"(address));
  return value;
}

FASTINF_DEVICE void store_global(void* address, Chunk value) {
  *static_cast<uint4*>(address) = {value.word[0], value.word[1], value.word[2], value.word[3]};
}

FASTINF_DEVICE void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Shared memory. All of it is dynamic, and sized by the launch.

FASTINF_DEVICE void* shared_memory() {
  extern __shared__ __align__(128) unsigned char bytes[];
  return bytes;
}

FASTINF_DEVICE Chunk load_shared(const Chunk* address) { return load_global(address); }
FASTINF_DEVICE void store_shared(Chunk* address, Chunk value) { store_global(address, value); }

namespace detail {
FASTINF_DEVICE uint32_t shared_offset(const void* address) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(address));
}
}  // namespace detail

// sm_80. Writes zeros, and reads nothing, unless `valid`.
FASTINF_DEVICE void cp_async(Chunk* shared, const void* global, bool valid) {
  FASTINF_SM80_ASM(
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(detail::shared_offset(shared)),
      "l"(global), "r"(valid ? 16 : 0) : "memory");
}

// sm_80. The same for four bytes, which pass through L1.
FASTINF_DEVICE void cp_async(uint32_t* shared, const void* global, bool valid) {
  FASTINF_SM80_ASM(
      "cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(detail::shared_offset(shared)),
      "l"(global), "r"(valid ? 4 : 0) : "memory");
}

// sm_80.
FASTINF_DEVICE void cp_async_commit() { FASTINF_SM80_ASM("cp.async.commit_group;" :: : "memory"); }

// sm_80. Returns when at most `kPending` of this thread's groups have yet to land.
template <int kPending>
FASTINF_DEVICE void cp_async_wait() {
  FASTINF_SM80_ASM("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Four 8x8 matrices of 16-bit elements. Lanes 8i to 8i + 7 pass the rows of matrix i: word i.
FASTINF_DEVICE Chunk ldmatrix(const Chunk* row) {
  Chunk value;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.word[0]), "=r"(value.word[1]), "=r"(value.word[2]), "=r"(value.word[3])
               : "r"(detail::shared_offset(row))
               : "memory");
  return value;
}

FASTINF_DEVICE Chunk ldmatrix_transposed(const Chunk* row) {
  Chunk value;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.word[0]), "=r"(value.word[1]), "=r"(value.word[2]), "=r"(value.word[3])
               : "r"(detail::shared_offset(row))
               : "memory");
  return value;
}

// Tensor cores: c += a * b, with a row-major, b column-major and c in fp32.

FASTINF_DEVICE void mma_m16n8k8_f16(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
      "{%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a0), "r"(a1), "r"(b));
}

// sm_80.
FASTINF_DEVICE void mma_m16n8k16_f16(float (&c)[4], Chunk a, uint32_t b0, uint32_t b1) {
  FASTINF_SM80_ASM(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};" : "+f"(c[0]),
      "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]),
      "r"(a.word[3]), "r"(b0), "r"(b1));
}

// sm_80.
FASTINF_DEVICE void mma_m16n8k16_bf16(float (&c)[4], Chunk a, uint32_t b0, uint32_t b1) {
  FASTINF_SM80_ASM(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};" : "+f"(c[0]),
      "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]),
      "r"(a.word[3]), "r"(b0), "r"(b1));
}

// Numbers. Conversions round to nearest even.

FASTINF_DEVICE uint32_t as_bits(float value) { return __float_as_uint(value); }
FASTINF_DEVICE float as_float(uint32_t bits) { return __uint_as_float(bits); }

// Each hex digit of `selector` picks a byte: 0 to 3 from a, 4 to 7 from b.
FASTINF_DEVICE uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selector) {
  return __byte_perm(a, b, selector);
}

// The same for the four lowest digits, where one with 8 added gives that byte's sign in all eight
// bits. __byte_perm spends an instruction on masking that mode away.
FASTINF_DEVICE uint32_t permute_bytes_or_signs(uint32_t a, uint32_t b, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(selector));
  return result;
}

// value & mask | bits. With two constants the compiler would make two instructions of it.
FASTINF_DEVICE uint32_t and_or(uint32_t value, uint32_t mask, uint32_t bits) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
  return result;
}

// a * b + c in each half of a word, with one rounding, and with subnormals.
FASTINF_DEVICE uint32_t fma_f16x2(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// sm_80.
FASTINF_DEVICE uint32_t fma_bf16x2(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result = 0;
  FASTINF_SM80_ASM("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

FASTINF_DEVICE float f16_to_float(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

FASTINF_DEVICE uint16_t float_to_f16(float value) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// sm_80.
FASTINF_DEVICE uint32_t floats_to_f16x2(float low, float high) {
  uint32_t bits = 0;
  FASTINF_SM80_ASM("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

// sm_80.
FASTINF_DEVICE uint32_t floats_to_bf16x2(float low, float high) {
  uint32_t bits = 0;
  FASTINF_SM80_ASM("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

// These three are good to two units in the last place, and flush subnormals to zero.

FASTINF_DEVICE float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

FASTINF_DEVICE float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

FASTINF_DEVICE float rsqrt(float x) {
  float y;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// The sine and cosine of pi * x.
FASTINF_DEVICE void sincos_pi(float x, float& sine, float& cosine) { sincospif(x, &sine, &cosine); }

}  // namespace ptx
}  // namespace fastinf::cuda
