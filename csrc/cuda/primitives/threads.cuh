// A thread's place in its block, and reductions across threads.
#pragma once

#include <cmath>

#include "cuda/primitives/ptx.cuh"

namespace fastinf::cuda {

inline constexpr int kWarpSize = 32;

FASTINF_DEVICE int thread_id() { return threadIdx.x; }
FASTINF_DEVICE int thread_count() { return blockDim.x; }
FASTINF_DEVICE int lane_id() { return threadIdx.x % kWarpSize; }
FASTINF_DEVICE int warp_id() { return threadIdx.x / kWarpSize; }
FASTINF_DEVICE int warp_count() { return blockDim.x / kWarpSize; }

// The compiler knows that all lanes agree on this one: it costs no register, and no divergence.
FASTINF_DEVICE int uniform_warp_id() { return ptx::shuffle(warp_id(), 0); }

FASTINF_DEVICE float shuffle(float value, int lane) {
  return ptx::as_float(ptx::shuffle(ptx::as_bits(value), lane));
}

FASTINF_DEVICE float shuffle_xor(float value, int mask) {
  return ptx::as_float(ptx::shuffle_xor(ptx::as_bits(value), mask));
}

// Over each aligned run of `kLanes` lanes; all of them get the result.
template <int kLanes = kWarpSize>
FASTINF_DEVICE float warp_sum(float value) {
#pragma unroll
  for (int mask = kLanes / 2; mask > 0; mask /= 2) value += shuffle_xor(value, mask);
  return value;
}

// Several sums for little more than the shuffles of one, as lanes first trade half of their values
// at each step. The i-th run of 32 / kCount lanes gets the sum of values[i].
template <int kCount, int kMask = kWarpSize / 2>
FASTINF_DEVICE float warp_sums(const float (&values)[kCount]) {
  if constexpr (kCount == 1) {
    return warp_sum<2 * kMask>(values[0]);
  } else {
    const bool upper = lane_id() & kMask;
    float kept[kCount / 2];
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const float low = values[i], high = values[kCount / 2 + i];
      kept[i] = (upper ? high : low) + shuffle_xor(upper ? low : high, kMask);
    }
    return warp_sums<kCount / 2, kMask / 2>(kept);
  }
}

// The sum over this lane and those below it.
FASTINF_DEVICE int warp_running_sum(int value) {
#pragma unroll
  for (int gap = 1; gap < kWarpSize; gap *= 2) {
    const int below = ptx::shuffle(value, (lane_id() + kWarpSize - gap) % kWarpSize);
    if (lane_id() >= gap) value += below;
  }
  return value;
}

template <int kLanes = kWarpSize>
FASTINF_DEVICE float warp_max(float value) {
#pragma unroll
  for (int mask = kLanes / 2; mask > 0; mask /= 2) value = fmaxf(value, shuffle_xor(value, mask));
  return value;
}

// True in the last of `blocks` blocks to get here, which then sees what all of them wrote before.
// That block puts the counter back to zero. `shared_flag` is any spare byte of shared memory.
FASTINF_DEVICE bool arrives_last(int32_t* counter, int blocks, bool& shared_flag) {
  ptx::sync_block();
  if (thread_id() == 0) {
    shared_flag = ptx::arrive(counter) == blocks - 1;
    if (shared_flag) *counter = 0;
  }
  ptx::sync_block();
  return shared_flag;
}

// Every thread gets the result. Each call takes fresh shared memory, so one barrier is enough.
class BlockSum {
 public:
  static constexpr int kFloatsPerCall = kWarpSize;

  FASTINF_DEVICE explicit BlockSum(float* shared) : slots_(shared) {}

  FASTINF_DEVICE float operator()(float value) {
    value = warp_sum(value);
    if (lane_id() == 0) slots_[warp_id()] = value;
    ptx::sync_block();
    value = lane_id() < warp_count() ? slots_[lane_id()] : 0.f;
    slots_ += kFloatsPerCall;
    return warp_sum(value);
  }

 private:
  float* slots_;
};

}  // namespace fastinf::cuda
