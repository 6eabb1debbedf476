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

// The tokens from `begin` to `end`, and the row at which their weights start. It may be empty.
struct alignas(16) TokenTile {
  int32_t first_row, begin, end;
};

// What the linear kernels compute. Their tokens come in tiles of at most the plan's `block_tokens`:
// in order and all with the same weights, or as a table says that an earlier kernel wrote. For the
// GEMVs, tile i is token i either way.
struct Product : LinearArgs {
  int tile_count = 0;
  const TokenTile* tiles = nullptr;  // optional, [tile_count]; then there is no norm and no bias
  const int32_t* sources = nullptr;  // optional, with `tiles`: each token's row of x
};

enum class LinearKernel { kGemv, kQuantizedGemv, kSkinny, kTiled, kSimple };

inline constexpr int kSimpleTokens = 4;
// As many as an SM has registers for.
inline constexpr int kQuantizedGemvThreads = 512;
// With codes, a skinny block has this many rows and at most as many tokens. Beyond the tokens of
// one tensor-core instruction, a norm redone in each block would cost more than decoding does.
inline constexpr int kQuantizedSkinnySide = 32, kQuantizedNormTokens = 8;

// Larger skinny blocks have no registers to spare for a table of tiles.
inline constexpr int kRoutedSkinnyTokens = 32;

struct LinearPlan {
  LinearKernel kernel;
  bool separate_norm;    // the norm is a launch of its own, into scratch
  int block_tokens = 1;  // tokens for each block
  int block_rows = 0;    // weight rows for each block; kGemv and kSimple have their own
  int split_depth = 0;   // the depth for each kSkinny block, or for each sweep of kQuantizedGemv
};

LinearPlan plan_linear(const LinearArgs& args, const DeviceProperties& device);
bool prefers_blas(DType dtype, Encoding encoding, int64_t tokens, int64_t weight_rows,
                  int64_t depth, const DeviceProperties& device);

struct ExpertsPlan {
  LinearPlan into, down;  // with the same `block_tokens`
  int tile_count;         // enough for any routing
};

// The tokens of `into` and `down` are all the tokens' choices.
ExpertsPlan plan_experts(const ExpertsArgs& args, const LinearArgs& into, const LinearArgs& down,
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
