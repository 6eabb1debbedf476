// What a weight-streaming block asks L2 for while it waits for the previous kernel.
#pragma once

#include "cuda/linear/epilogue.cuh"
#include "cuda/primitives/threads.cuh"

namespace fastinf::cuda {

template <typename T>
inline constexpr int kPerCacheLine = 128 / sizeof(T);

// Columns [begin, end) of a band's rows.
template <typename T, int kBandRows>
FASTINF_DEVICE void prefetch_band(const LinearArgs& args, int band, int begin, int end) {
  const T* row = band_row<T, kBandRows>(args, band, thread_id() % kBandRows);
  const int step = thread_count() / kBandRows * kPerCacheLine<T>;
  end = std::min(end, static_cast<int>(args.depth));
#pragma unroll 1
  for (int k = begin + thread_id() / kBandRows * kPerCacheLine<T>; k < end; k += step) {
    ptx::prefetch_l2(row + k);
  }
}

// The norm's parameters are as cold as the weights, and all blocks need them straight away.
template <typename T>
FASTINF_DEVICE void prefetch_norm(const LinearArgs& args) {
  const int k = thread_id() * kPerCacheLine<T>;
  if (blockIdx.x > 0 || k >= args.depth) return;
  if (args.norm.weight) ptx::prefetch_l2(static_cast<const T*>(args.norm.weight) + k);
  if (args.norm.bias) ptx::prefetch_l2(static_cast<const T*>(args.norm.bias) + k);
}

}  // namespace fastinf::cuda
