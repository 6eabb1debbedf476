// Small kernels around ptx.cuh. The tests beside this file say what each is to show.
#include "cuda/primitives/ptx.cuh"

namespace fastinf::cuda {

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
  if (which == 14) *result = ptx::permute_bytes_or_signs(a, b, c);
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

// Lane i touches shared chunk i * stride with each of the four instructions. With a stride of 0,
// only ldmatrix goes to one chunk, since writes would race.
__global__ void strided(Chunk* out, const Chunk* in, int stride) {
  ptx::wait_for_previous_kernel();
  Chunk* mine = shared_chunks() + threadIdx.x * (stride ? stride : 1);
  ptx::cp_async(mine, in + threadIdx.x, threadIdx.x < 16);
  ptx::cp_async_commit();
  ptx::cp_async_wait<0>();
  ptx::store_global(out + threadIdx.x, ptx::load_shared(mine));
  ptx::store_shared(mine, ptx::load_streaming(in + threadIdx.x));
  ptx::sync_warp();
  ptx::ldmatrix(shared_chunks() + threadIdx.x * stride);
}

// Thread 0 makes one access, `offset` bytes into its operand.
__global__ void touch(Chunk* out, const Chunk* in, int instruction, int offset) {
  ptx::wait_for_previous_kernel();
  Chunk* shared = const_cast<Chunk*>(shifted(shared_chunks(), offset));
  if (instruction == 0) ptx::ldmatrix(threadIdx.x ? shared_chunks() : shared);
  if (threadIdx.x > 0) return;
  if (instruction == 1) *out = ptx::load_global(shifted(in, offset));
  if (instruction == 2) *out = ptx::load_streaming(shifted(in, offset));
  if (instruction == 3) ptx::store_global(const_cast<Chunk*>(shifted(out, offset)), {});
  if (instruction == 4) *out = ptx::load_shared(shared);
  if (instruction == 5) ptx::store_shared(shared, {});
  if (instruction == 6) ptx::cp_async(shared, in, true);
  if (instruction == 7) ptx::cp_async(shared_chunks(), shifted(in, offset), true);
}

}  // namespace fastinf::cuda
