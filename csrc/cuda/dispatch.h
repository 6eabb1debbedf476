// Which kernel runs, and in what shape: pure functions of the arguments and the device.
#pragma once

#include "cuda/context.h"

namespace fastinf::cuda {

template <typename Int>
constexpr Int ceil_div(Int value, std::type_identity_t<Int> divisor) {
  return (value + divisor - 1) / divisor;
}

// Whether every row can be moved in whole 16-byte chunks.
bool is_chunked(const NormArgs& args);
bool is_chunked(const Matrix& out, const Epilogue& epilogue, DType dtype, int64_t features);

// The same for heads, each of whose chunks must also have a whole chunk as its rotary partner.
bool rotates_in_chunks(const AttentionArgs& args);

int norm_threads(const NormArgs& args, int elements_per_load, int loads_per_thread,
                 const DeviceProperties& device);

enum class LinearKernel { kGemv, kSkinny, kTiled, kSimple };

struct LinearPlan {
  LinearKernel kernel;
  bool separate_norm;  // the norm is a launch of its own, into scratch
  // For kSkinny and kTiled:
  int block_rows = 0;    // weight rows for each block
  int block_tokens = 0;  // tokens for each block
  int split_depth = 0;   // for kSkinny: the depth for each block
};

LinearPlan plan_linear(const LinearArgs& args, const DeviceProperties& device);
bool prefers_blas(DType dtype, int64_t tokens, int64_t weight_rows, int64_t depth,
                  const DeviceProperties& device);

enum class AttentionKernel { kDecode, kFlash, kSimple, kNone };

inline constexpr int kDecodeBlockHeads = 8;

struct AttentionPlan {
  AttentionKernel kernel;
  int padded_dim;  // 64, 128 or 256
  // For kDecode:
  int warps = 0;
  int splits = 0;      // the most blocks that share one sequence's keys
  int split_keys = 0;  // a sequence uses one more of them for each this many keys
};

AttentionPlan plan_attention(const AttentionArgs& args, const DeviceProperties& device);
bool prefers_sdpa(DType dtype, int64_t rows, int head_dim, const DeviceProperties& device);

}  // namespace fastinf::cuda
