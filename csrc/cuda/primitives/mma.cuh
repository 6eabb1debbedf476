// The m16n8k16 tensor-core product. With lane = 4 * quad + slot, a lane holds:
//   a: word 0 (row quad, k 2 slot + {0, 1}), word 1 (row + 8), word 2 (k + 8), word 3 (both + 8)
//   b: b0 (k 2 slot + {0, 1}, column quad), b1 (k + 8)
//   c: 0 and 1 (row quad, columns 2 slot + {0, 1}), 2 and 3 (row + 8)
#pragma once

#include "cuda/primitives/number.cuh"
#include "cuda/primitives/threads.cuh"

namespace fastinf::cuda {

FASTINF_DEVICE int quad_id() { return lane_id() / 4; }
FASTINF_DEVICE int quad_slot() { return lane_id() % 4; }

template <typename T>
FASTINF_DEVICE void mma(float (&c)[4], Chunk a, uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    ptx::mma_m16n8k16_bf16(c, a, b0, b1);
  } else if (ptx::arch() >= 80) {
    ptx::mma_m16n8k16_f16(c, a, b0, b1);
  } else {
    ptx::mma_m16n8k8_f16(c, a.word[0], a.word[1], b0);
    ptx::mma_m16n8k8_f16(c, a.word[2], a.word[3], b1);
  }
}

// Two products, over 32 of k, from chunks just as they come from memory: each lane passes chunk
// `slot` of a's rows `quad` and `quad + 8`, and of b's column `quad`. That permutes k, but in the
// same way on both sides, so the sum is the same and no data moves between lanes.
template <typename T>
FASTINF_DEVICE void mma_chunks(float (&c)[4], Chunk upper, Chunk lower, Chunk b) {
  mma<T>(c, {upper.word[0], lower.word[0], upper.word[1], lower.word[1]}, b.word[0], b.word[1]);
  mma<T>(c, {upper.word[2], lower.word[2], upper.word[3], lower.word[3]}, b.word[2], b.word[3]);
}

}  // namespace fastinf::cuda
