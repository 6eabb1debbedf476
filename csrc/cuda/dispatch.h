// Which kernel runs, and in what shape: pure functions of the arguments and the device.
#pragma once

#include <algorithm>

#include "cuda/context.h"
#include "cuda/linear/skinny_gemm.h"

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
constexpr int quantized_gemv_threads(Encoding encoding) {
  return encoding == Encoding::kInt8 || encoding == Encoding::kInt4 ? 512 : 384;
}

struct LinearPlan {
  LinearKernel kernel;
  bool separate_norm;    // the norm is a launch of its own, into scratch
  int block_tokens = 1;  // tokens for each block
  int block_rows = 0;    // weight rows for each block; kGemv and kSimple have their own
  int split_depth = 0;   // the depth for each kSkinny block, or for each sweep of kQuantizedGemv
  int stages = 0;        // in a kSkinny block's ring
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
// The rows of the smallest flash block: one that shares out keys has all of a sequence's rows.
inline constexpr int kFlashSplitRows = 64;
constexpr int flash_split_rows(int padded_dim) {
  return kFlashSplitRows / (padded_dim == 512 ? 2 : 1);
}
// The shared memory of a flash block on heads of 512, which every GPU from sm_80 on has.
inline constexpr int kWidestFlashBytes = 96 * 1024;
// The widest head on which the tensor-core kernels take a relative bias.
inline constexpr int kMaxBiasedDim = 128;

// How blocks split a sequence's keys, as in flash-decoding. The host does not know the lengths, so
// the grid has the `most` that any sequence may use, and each decides on the device.
struct KeySplits {
  int most = 1;
  int filling = 1;  // as many as fill the SMs: up to there, one for each `keys` keys
  int keys = 1;
  int long_keys = 1;  // beyond, one for each this many

  constexpr int used_by(int count) const {
    const int wanted = std::max(std::min(ceil_div(count, keys), filling), count / long_keys);
    return std::clamp(wanted, 1, int{most});
  }
};

// Whether scores are the products times a positive scale, and no more.
constexpr bool has_plain_scores(const AttentionArgs& args) {
  return args.scale > 0 && args.soft_cap == 0 && !args.slopes && !args.bias.buckets;
}

inline constexpr int kMaxInt8CacheDim = 256;  // the largest head that tensor cores take as codes

struct AttentionPlan {
  AttentionKernel kernel;
  int padded_dim;      // 64, 128, 256 or 512
  int warps = 0;       // for kDecode
  int tile_keys = 0;   // for kFlash
  KeySplits splits{};  // for both
};

AttentionPlan plan_attention(const AttentionArgs& args, const DeviceProperties& device);
bool prefers_sdpa(DType dtype, int64_t rows, int head_dim, const DeviceProperties& device);

}  // namespace fastinf::cuda
