// tests/cuda says what each probe is to show, and which launch shape it takes.
#include "emulator/probes.h"

#include <utility>

#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/ptx.cuh"

namespace fastinf::cuda {
namespace {

FASTINF_DEVICE Chunk* shared_chunks() { return static_cast<Chunk*>(ptx::shared_memory()); }

FASTINF_DEVICE const Chunk* shifted(const void* address, int bytes) {
  return reinterpret_cast<const Chunk*>(static_cast<const char*>(address) + bytes);
}

// Each lane reads chunks of A, B and C, in that order.
__global__ void mma(Chunk* out, const Chunk* in, int instruction) {
  ptx::wait_for_previous_kernel();
  const Chunk a = in[threadIdx.x], b = in[32 + threadIdx.x];
  float c[4];
  for (int i = 0; i < 4; ++i) c[i] = ptx::as_float(in[64 + threadIdx.x].word[i]);
  if (instruction == 0) ptx::mma_m16n8k8_f16(c, a.word[0], a.word[1], b.word[0]);
  if (instruction == 1) ptx::mma_m16n8k16_f16(c, a, b.word[0], b.word[1]);
  if (instruction == 2) ptx::mma_m16n8k16_bf16(c, a, b.word[0], b.word[1]);
  for (int i = 0; i < 4; ++i) out[threadIdx.x].word[i] = ptx::as_bits(c[i]);
}

__global__ void ldmatrix(Chunk* out, const Chunk* in, int transposed) {
  ptx::wait_for_previous_kernel();
  Chunk* row = shared_chunks() + threadIdx.x * 5 % 32;
  ptx::store_shared(row, in[threadIdx.x]);
  ptx::sync_warp();
  out[threadIdx.x] = transposed ? ptx::ldmatrix_transposed(row) : ptx::ldmatrix(row);
}

// Maps the first words of a chunk to the first words of another.
__global__ void function(Chunk* out, const Chunk* in, int which) {
  ptx::wait_for_previous_kernel();
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  const auto [a, b, c, d] = in[i].word;
  const float x = ptx::as_float(a), y = ptx::as_float(b);
  uint32_t* result = out[i].word;
  if (which == 0) *result = ptx::as_bits(ptx::f16_to_float(a));
  if (which == 1) *result = ptx::float_to_f16(x);
  if (which == 2) *result = ptx::floats_to_f16x2(x, y);
  if (which == 3) *result = ptx::floats_to_bf16x2(x, y);
  if (which == 4) *result = ptx::as_bits(ptx::exp2(x));
  if (which == 5) *result = ptx::as_bits(ptx::reciprocal(x));
  if (which == 6) *result = ptx::as_bits(ptx::rsqrt(x));
  if (which == 7) {
    float sine, cosine;
    ptx::sincos_pi(x, sine, cosine);
    result[0] = ptx::as_bits(sine);
    result[1] = ptx::as_bits(cosine);
  }
  if (which == 8) *result = ptx::permute_bytes(a, b, c);
  if (which == 9) *result = ptx::shuffle(a, b);
  if (which == 10) *result = ptx::shuffle_xor(a, b);
  if (which == 11) *result = ptx::and_or(a, b, c);
  if (which == 12) *result = ptx::fma_f16x2(a, b, c);
  if (which == 13) *result = ptx::fma_bf16x2(a, b, c);
}

// Reverses each of two rounds of chunks, through one buffer that async copies fill.
__global__ void reverse(Chunk* out, const Chunk* in, int bug) {
  enum { kNoBarrierBeforeReads = 1, kNoBarrierAfterReads, kNoWait, kNoCommit, kWaitForTooFew };
  ptx::wait_for_previous_kernel();
  for (unsigned i = threadIdx.x; i < 2 * blockDim.x; i += blockDim.x) {
    ptx::cp_async(shared_chunks() + threadIdx.x, in + i, true);
    if (bug != kNoCommit) ptx::cp_async_commit();
    if (bug == kWaitForTooFew) {
      ptx::cp_async_wait<1>();
    } else if (bug != kNoWait) {
      ptx::cp_async_wait<0>();
    }
    if (bug != kNoBarrierBeforeReads) ptx::sync_block();
    ptx::store_global(out + i, ptx::load_shared(shared_chunks() + blockDim.x - 1 - threadIdx.x));
    if (bug != kNoBarrierAfterReads) ptx::sync_block();
  }
}

// Notes when each thread ran. The first word of `out` is the clock.
__global__ void order(Chunk* out, const Chunk*, int) {
  ptx::wait_for_previous_kernel();
  const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  auto* times = reinterpret_cast<int32_t*>(out);
  times[1 + block * blockDim.x + threadIdx.x] = ptx::arrive(times);
}

// Lane i touches shared chunk i * stride with each of the four instructions.
__global__ void strided(Chunk* out, const Chunk* in, int stride) {
  ptx::wait_for_previous_kernel();
  Chunk* mine = shared_chunks() + threadIdx.x * stride;
  ptx::cp_async(mine, in + threadIdx.x, threadIdx.x < 16);
  ptx::cp_async_commit();
  ptx::cp_async_wait<0>();
  ptx::store_global(out + threadIdx.x, ptx::load_shared(mine));
  ptx::store_shared(mine, ptx::load_streaming(in + threadIdx.x));
  ptx::sync_warp();
  ptx::ldmatrix(mine);
}

// Thread 0 makes one access, `offset` bytes into its operand.
template <int kInstruction>
__global__ void access(Chunk* out, const Chunk* in, int offset) {
  ptx::wait_for_previous_kernel();
  Chunk* shared = const_cast<Chunk*>(shifted(shared_chunks(), offset));
  if (kInstruction == 0) *out = ptx::ldmatrix(threadIdx.x ? shared_chunks() : shared);
  if (threadIdx.x > 0) return;
  if (kInstruction == 1) *out = ptx::load_global(shifted(in, offset));
  if (kInstruction == 2) *out = ptx::load_streaming(shifted(in, offset));
  if (kInstruction == 3) ptx::store_global(const_cast<Chunk*>(shifted(out, offset)), {});
  if (kInstruction == 4) *out = ptx::load_shared(shared);
  if (kInstruction == 5) ptx::store_shared(shared, {});
  if (kInstruction == 6) ptx::cp_async(shared, in, true);
  if (kInstruction == 7) ptx::cp_async(shared_chunks(), shifted(in, offset), true);
  if (kInstruction == 8) out->word[0] = *reinterpret_cast<const uint32_t*>(shifted(in, offset));
  if (kInstruction == 9) out->word[0] = *reinterpret_cast<const uint32_t*>(shared);
  if (kInstruction == 10) *reinterpret_cast<uint32_t*>(shared) = 0;
}

__global__ void diverge(Chunk*, const Chunk*, int how) {
  enum { kWarpLeaves, kLaneLeaves, kWarpsPart, kLaneSkipsShuffle };
  ptx::wait_for_previous_kernel();
  if (how == kWarpLeaves && threadIdx.x >= 32) return;
  if (how == kLaneLeaves && threadIdx.x == 40) return;
  if (how == kWarpsPart && threadIdx.x >= 32) ptx::sync_block();
  if (how == kLaneSkipsShuffle && threadIdx.x != 40) ptx::shuffle(0, 0);
  ptx::sync_block();
}

__global__ void overlap(Chunk* out, const Chunk*, int how) {
  enum { kOneThreadWaits, kNoneWaits, kStoreFirst, kNoBarrier, kBusyBlockLeaves };
  if (how == kBusyBlockLeaves) ptx::sync_block();
  if (how == kNoneWaits || blockIdx.x > 0) return;
  if (how == kStoreFirst) ptx::store_global(out, {});
  if (threadIdx.x == 0) ptx::wait_for_previous_kernel();
  if (how != kNoBarrier) ptx::sync_block();
  ptx::store_global(out, {});
}

constexpr std::pair<const char*, void (*)(Chunk*, const Chunk*, int)> kProbes[] = {
    {"mma", mma},
    {"ldmatrix", ldmatrix},
    {"function", function},
    {"reverse", reverse},
    {"order", order},
    {"strided", strided},
    {"diverge", diverge},
    {"overlap", overlap},
    {"access_ldmatrix", access<0>},
    {"access_load_global", access<1>},
    {"access_load_streaming", access<2>},
    {"access_store_global", access<3>},
    {"access_load_shared", access<4>},
    {"access_store_shared", access<5>},
    {"access_cp_async_target", access<6>},
    {"access_cp_async_source", access<7>},
    {"access_plain_global_read", access<8>},
    {"access_plain_shared_read", access<9>},
    {"access_plain_shared_write", access<10>},
};

}  // namespace

void launch_probe(std::string_view name, const LaunchShape& shape, const Context& context,
                  void* out, const void* in, int option) {
  for (const auto& [known, kernel] : kProbes) {
    if (name != known) continue;
    return launch(known, kernel, shape, context, static_cast<Chunk*>(out),
                  static_cast<const Chunk*>(in), option);
  }
  throw std::invalid_argument("there is no probe called " + std::string(name));
}

}  // namespace fastinf::cuda
