// Stands in for csrc/cuda/primitives/ptx.cuh, which documents each function.
#pragma once

#include <cstring>

#include "emulator/kernel.h"
#include "emulator/numbers.h"
#include "emulator/thread.h"

#define FASTINF_DEVICE inline

namespace fastinf::cuda::ptx {

using emulator::running, emulator::Site, emulator::Stop;

using emulator::entry_point;

inline int arch() { return running->uniforms->arch; }

inline void sync_block(Site site = Site::current()) { stop(*running, Stop::kSyncBlock, site); }
inline void sync_warp(Site site = Site::current()) { stop(*running, Stop::kSyncWarp, site); }

[[gnu::always_inline]] inline uint32_t shuffle(uint32_t value, int lane,
                                               Site site = Site::current()) {
  emulator::Thread& thread = *running;
  thread.a.word[0] = value;
  thread.b[0] = lane;
  stop(thread, Stop::kShuffle, site);
  return thread.b[0];
}

[[gnu::always_inline]] inline uint32_t shuffle_xor(uint32_t value, int mask,
                                                   Site site = Site::current()) {
  return ptx::shuffle(value, running->index.x ^ mask, site);
}

inline int arrive(int32_t* counter, Site site = Site::current()) {
  return emulator::arrive(counter, site);
}

inline void launch_dependents() {}
using emulator::wait_for_previous_kernel;

inline Chunk load_global(const void* address, Site site = Site::current()) {
  return emulator::load_global(address, site);
}

inline Chunk load_streaming(const void* address, Site site = Site::current()) {
  return emulator::load_streaming(address, site);
}

inline void store_global(void* address, Chunk value, Site site = Site::current()) {
  emulator::store_global(address, value, site);
}

inline void prefetch_l2(const void*) {}

inline void* shared_memory() { return running->uniforms->shared_memory; }

inline Chunk load_shared(const Chunk* address, Site site = Site::current()) {
  return emulator::load_shared(address, site);
}

inline void store_shared(Chunk* address, Chunk value, Site site = Site::current()) {
  emulator::store_shared(address, value, site);
}

inline void cp_async(Chunk* shared, const void* global, bool valid, Site site = Site::current()) {
  emulator::cp_async(shared, global, valid, site);
}

inline void cp_async(uint32_t* shared, const void* global, bool valid,
                     Site site = Site::current()) {
  emulator::cp_async(shared, global, valid, site);
}

inline void cp_async_commit(Site site = Site::current()) { emulator::cp_async_commit(site); }

template <int kPending>
void cp_async_wait(Site site = Site::current()) {
  emulator::cp_async_wait(kPending, site);
}

namespace detail {

[[gnu::always_inline]] inline Chunk load_matrices(Stop instruction, const Chunk* row, Site site) {
  emulator::Thread& thread = *running;
  thread.row = row;
  stop(thread, instruction, site);
  return thread.a;
}

[[gnu::always_inline]] inline void mma(Stop instruction, float (&c)[4], Chunk a, uint32_t b0,
                                       uint32_t b1, Site site) {
  emulator::Thread& thread = *running;
  thread.a = a;
  thread.b[0] = b0;
  thread.b[1] = b1;
  std::memcpy(thread.c, c, sizeof c);
  stop(thread, instruction, site);
  std::memcpy(c, thread.c, sizeof c);
}

}  // namespace detail

[[gnu::always_inline]] inline Chunk ldmatrix(const Chunk* row, Site site = Site::current()) {
  return detail::load_matrices(Stop::kLdmatrix, row, site);
}

[[gnu::always_inline]] inline Chunk ldmatrix_transposed(const Chunk* row,
                                                        Site site = Site::current()) {
  return detail::load_matrices(Stop::kLdmatrixTransposed, row, site);
}

inline void mma_m16n8k8_f16(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b,
                            Site site = Site::current()) {
  detail::mma(Stop::kMmaK8F16, c, {a0, a1, 0, 0}, b, 0, site);
}

inline void mma_m16n8k16_f16(float (&c)[4], Chunk a, uint32_t b0, uint32_t b1,
                             Site site = Site::current()) {
  detail::mma(Stop::kMmaK16F16, c, a, b0, b1, site);
}

inline void mma_m16n8k16_bf16(float (&c)[4], Chunk a, uint32_t b0, uint32_t b1,
                              Site site = Site::current()) {
  detail::mma(Stop::kMmaK16Bf16, c, a, b0, b1, site);
}

inline uint32_t as_bits(float value) { return std::bit_cast<uint32_t>(value); }
inline float as_float(uint32_t bits) { return std::bit_cast<float>(bits); }

inline uint32_t permute_bytes_or_signs(uint32_t a, uint32_t b, uint32_t selector) {
  const uint64_t bytes = uint64_t{b} << 32 | a;
  const auto pick = [&](int i) -> uint32_t {
    const uint32_t digit = selector >> 4 * i, byte = bytes >> 8 * (digit & 7) & 0xff;
    return (digit & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
  };
  return pick(0) | pick(1) | pick(2) | pick(3);
}

inline uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selector) {
  return permute_bytes_or_signs(a, b, selector & 0x7777);
}

inline uint32_t and_or(uint32_t value, uint32_t mask, uint32_t bits) {
  return (value & mask) | bits;
}

inline uint32_t fma_f16x2(uint32_t a, uint32_t b, uint32_t c) {
  return emulator::fma_halves<emulator::widen_f16, emulator::round_to_f16>(a, b, c);
}

inline uint32_t fma_bf16x2(uint32_t a, uint32_t b, uint32_t c, Site site = Site::current()) {
  emulator::require_sm80("fma_bf16x2", site);
  return emulator::fma_halves<emulator::widen_bf16, emulator::round_to_bf16>(a, b, c);
}

inline float f16_to_float(uint16_t bits) { return __builtin_bit_cast(emulator::Half, bits); }
inline uint16_t float_to_f16(float value) { return emulator::round_to_f16(value); }

inline uint32_t floats_to_f16x2(float low, float high, Site site = Site::current()) {
  emulator::require_sm80("floats_to_f16x2", site);
  return emulator::round_to_f16(low) | uint32_t{emulator::round_to_f16(high)} << 16;
}

inline uint32_t floats_to_bf16x2(float low, float high, Site site = Site::current()) {
  emulator::require_sm80("floats_to_bf16x2", site);
  return emulator::round_to_bf16(low) | uint32_t{emulator::round_to_bf16(high)} << 16;
}

inline float exp2(float x) { return emulator::flush_subnormal(std::exp2(x)); }

inline float reciprocal(float x) {
  return emulator::flush_subnormal(1 / emulator::flush_subnormal(x));
}

inline float rsqrt(float x) { return 1 / std::sqrt(emulator::flush_subnormal(x)); }

using emulator::sincos_pi;

}  // namespace fastinf::cuda::ptx
