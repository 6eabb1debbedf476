#include "cuda/dispatch.h"

#include <algorithm>

namespace fastinf::cuda {
namespace {

// Without tensor cores the GEMV runs once for each token, and they share the weights through L2.
constexpr int kCudaCoreTokens = 4;
// With codes it does so for longer, as cuBLAS would need the weights written out and read back.
constexpr int kQuantizedCudaCoreTokens = 16;
// That takes as long as cuBLAS gains over the tiled GEMM on about this many tokens.
constexpr int kDequantizeTokens = 512;
// Up to here a product is bound by its weights' bytes, and one skinny block takes all the tokens.
constexpr int kStreamingTokens = 64;
// Up to here the tiled GEMM has too few tiles for the SMs.
constexpr int kSkinnyTokens = 128;
// What a skinny block's warps cover in one round of loads.
constexpr int kSkinnySplitDepth = 1024;
// Multiply-adds that take an SM about as long as the host takes for a launch.
constexpr int64_t kLaunchBoundProducts = 10'000'000;
// Fewer keys than this are quicker to walk than a merge across blocks is.
constexpr int kDecodeSplitKeys = 512;
// One block merges all of a sequence's splits.
constexpr int kMaxDecodeSplits = 64;
constexpr int kSdpaRows = 4096;

bool aligned(const void* address) { return reinterpret_cast<uintptr_t>(address) % 16 == 0; }
bool aligned(int64_t elements, DType dtype) { return elements * size_of(dtype) % 16 == 0; }

bool aligned(const Matrix& matrix, DType dtype) {
  return aligned(matrix.data) && aligned(matrix.stride, dtype);
}

bool aligned(const Heads& heads, DType dtype) {
  return aligned(heads.data) &&
         aligned(heads.token_stride | heads.kv_head_stride | heads.group_stride, dtype);
}

bool aligned(const Norm& norm) { return aligned(norm.weight) && aligned(norm.bias); }

bool heads_are_chunked(const AttentionArgs& args) {
  const DType dtype = args.dtype;
  return aligned(args.head_dim, dtype) && aligned(args.out, dtype) && aligned(args.q, dtype) &&
         aligned(args.k, dtype) && aligned(args.v, dtype) && aligned(args.keys_out, dtype) &&
         (!args.cache || args.cache_aligned);
}

bool has_tensor_cores(DType dtype, const DeviceProperties& device) {
  return dtype == DType::kFloat16 || (dtype == DType::kBFloat16 && device.arch >= 80);
}

int cuda_core_tokens(Encoding encoding) {
  return encoding == Encoding::kPlain ? kCudaCoreTokens : kQuantizedCudaCoreTokens;
}

bool is_quantized(const LinearArgs& args) { return args.weight.encoding != Encoding::kPlain; }

bool operands_are_chunked(const LinearArgs& args) {
  return args.depth > 0 && aligned(args.depth, args.dtype) && aligned(args.x, args.dtype) &&
         aligned(args.weight, args.dtype);
}

int64_t rows_of(const LinearArgs& args) {
  return args.epilogue.gated ? 2 * args.features : args.features;
}

int64_t square_tiles(const LinearArgs& args, int side) {
  return ceil_div(args.tokens, side) * ceil_div(rows_of(args), side);
}

// The smallest block of tokens that holds `tokens`, or else `most`.
int block_tokens_for(int64_t tokens, int most) {
  int block = 8;
  while (block < std::min<int64_t>(tokens, most)) block *= 2;
  return block;
}

LinearPlan plan_gemv(const LinearArgs& args, const DeviceProperties& device) {
  if (!is_quantized(args)) return {LinearKernel::kGemv, false};
  const int64_t sweeps = ceil_div(args.depth, kQuantizedGemvThreads * kGroupColumns);
  const int threads = static_cast<int>(ceil_div(args.depth, sweeps * 32 * kGroupColumns) * 32);

  // More rows make the inputs cheaper, so blocks get as many as still fill the SMs, once. Each
  // feature needs a thread at the end.
  const int64_t resident = kQuantizedGemvThreads / threads * device.sm_count;
  const int64_t row_blocks = std::max<int64_t>(resident / args.tokens, 1);
  const int64_t rows = std::min<int64_t>(ceil_div(rows_of(args), 8 * row_blocks) * 8,
                                         args.epilogue.gated ? 2 * threads : threads);
  return {LinearKernel::kQuantizedGemv, false, 1, static_cast<int>(rows), threads * kGroupColumns};
}

LinearPlan plan_skinny(const LinearArgs& args, const DeviceProperties& device) {
  const bool codes = is_quantized(args);
  const int tokens = block_tokens_for(args.tokens, codes ? kQuantizedSkinnySide : kStreamingTokens);
  const auto blocks = [&](int features) {
    return ceil_div(args.features, features) * ceil_div(args.tokens, tokens);
  };
  // Every block reads all its tokens, so twice the rows halve that traffic, if the SMs stay full.
  const int rows = codes || args.epilogue.gated || blocks(32) >= 2 * device.sm_count ? 32 : 16;

  const int features = codes && !args.epilogue.gated ? 32 : 16;
  const int64_t splits = std::max<int64_t>(device.sm_count / blocks(features), 1);
  const int64_t split_depth = ceil_div(args.depth, splits * kSkinnySplitDepth) * kSkinnySplitDepth;
  const bool fuses_norm = args.tokens <= (codes ? kQuantizedNormTokens : kStreamingTokens);
  return {LinearKernel::kSkinny, !fuses_norm, tokens, rows, static_cast<int>(split_depth)};
}

LinearPlan plan_tensor_cores(const LinearArgs& args, const DeviceProperties& device) {
  // Skinny blocks decode the codes anew for each 32 tokens, so tiles win once they fill the SMs.
  const bool tiled =
      args.tokens > kSkinnyTokens || (is_quantized(args) && args.tokens > kQuantizedSkinnySide &&
                                      square_tiles(args, 64) >= device.sm_count);
  if (!tiled) return plan_skinny(args, device);
  const int side = args.tokens > 64 && square_tiles(args, 128) >= device.sm_count ? 128 : 64;
  return {LinearKernel::kTiled, true, side, side};
}

LinearPlan choose_linear(const LinearArgs& args, const DeviceProperties& device) {
  if (operands_are_chunked(args)) {
    if (args.tokens > 1 && has_tensor_cores(args.dtype, device)) {
      return plan_tensor_cores(args, device);
    }
    if (args.tokens <= cuda_core_tokens(args.weight.encoding)) return plan_gemv(args, device);
  }
  return {LinearKernel::kSimple, true, kSimpleTokens};
}

// An expert gets `average` tokens. Tiles have room for twice that, so that few need a second one,
// until arithmetic bounds the product and empty room costs more than a second read of the weights.
int expert_tile_tokens(const ExpertsArgs& args, const DeviceProperties& device) {
  const int64_t average = ceil_div(args.tokens * args.top_k, args.experts);
  if (args.tokens == 1) return 1;
  if (!has_tensor_cores(args.dtype, device)) return average <= kCudaCoreTokens ? 1 : kSimpleTokens;
  return block_tokens_for(std::min(2 * average, args.tokens), average > 64 ? 128 : 64);
}

}  // namespace

bool is_chunked(const NormArgs& args) {
  const auto matrices = {args.out, args.x, args.residual, args.sum, args.skip};
  return aligned(args.width, args.dtype) && aligned(args.norm) && aligned(args.input_bias) &&
         std::ranges::all_of(matrices, [&](const Matrix& m) { return aligned(m, args.dtype); });
}

bool is_chunked(const Matrix& out, const Epilogue& epilogue, DType dtype, int64_t features) {
  return aligned(features, dtype) && aligned(out, dtype) && aligned(epilogue.bias) &&
         aligned(epilogue.residual, dtype);
}

bool rotates_in_chunks(const AttentionArgs& args) {
  return heads_are_chunked(args) && aligned(args.q_norm) && aligned(args.k_norm) &&
         aligned(args.rotary.table) && aligned(args.rotary.pairs, args.dtype) &&
         !args.rotary.interleaved;
}

// Few rows are bound by latency and want many threads; many rows want many loads for each thread.
int norm_threads(const NormArgs& args, int elements_per_load, int loads_per_thread,
                 const DeviceProperties& device) {
  const int each = elements_per_load * (args.rows > device.sm_count ? loads_per_thread : 1);
  return static_cast<int>(std::min<int64_t>(ceil_div(args.width, 32 * each) * 32, 512));
}

LinearPlan plan_linear(const LinearArgs& args, const DeviceProperties& device) {
  LinearPlan plan = choose_linear(args, device);
  plan.separate_norm =
      args.norm.kind != NormKind::kNone && (plan.separate_norm || !aligned(args.norm));
  return plan;
}

// cuBLAS wins once arithmetic bounds a product, unless that is over in the time that the host takes
// for the extra launches.
bool prefers_blas(DType dtype, Encoding encoding, int64_t tokens, int64_t weight_rows,
                  int64_t depth, const DeviceProperties& device) {
  if (!aligned(depth, dtype)) return tokens > kCudaCoreTokens;
  if (!has_tensor_cores(dtype, device)) return tokens > cuda_core_tokens(encoding);
  return tokens > (encoding == Encoding::kPlain ? kStreamingTokens : kDequantizeTokens) &&
         weight_rows * depth > kLaunchBoundProducts * device.sm_count / tokens;
}

ExpertsPlan plan_experts(const ExpertsArgs& args, const LinearArgs& into, const LinearArgs& down,
                         const DeviceProperties& device) {
  const bool chunked = operands_are_chunked(into) && operands_are_chunked(down);
  const int tile = chunked ? expert_tile_tokens(args, device) : kSimpleTokens;
  const auto plan = [&](const LinearArgs& product) -> LinearPlan {
    if (tile == 1) return plan_gemv(product, device);
    if (tile == kSimpleTokens) return {LinearKernel::kSimple, false, tile};
    if (tile > kRoutedSkinnyTokens) return {LinearKernel::kTiled, false, tile, tile};
    return {LinearKernel::kSkinny, false, tile, 32, static_cast<int>(product.depth)};
  };
  // Only an expert's last tile has room left, and it holds at least one token.
  const int64_t slots = into.tokens, chosen = std::min<int64_t>(args.experts, slots);
  const int64_t tiles =
      std::min(chosen + (slots - chosen) / tile, chosen * ceil_div(args.tokens, tile));
  return {plan(into), plan(down), static_cast<int>(tiles)};
}

AttentionPlan plan_attention(const AttentionArgs& args, const DeviceProperties& device) {
  const int padded_dim = args.head_dim <= 64 ? 64 : args.head_dim <= 128 ? 128 : 256;
  if (args.keys_out.data) return {AttentionKernel::kNone, padded_dim};
  if (!heads_are_chunked(args) || !has_tensor_cores(args.dtype, device))
    return {AttentionKernel::kSimple, padded_dim};
  if (args.max_rows > 1) return {AttentionKernel::kFlash, padded_dim};

  // Lengths are not known here, so the grid has the splits that fill the SMs once, and each
  // sequence decides on the device how many of them it uses.
  const int64_t blocks =
      int64_t{args.sequence_count} * args.kv_heads * ceil_div(args.group, kDecodeBlockHeads);
  const int warps = padded_dim == 256 ? 4 : 8;
  const int resident_warps = padded_dim == 64 ? 16 : 8;  // as an SM's registers allow
  const int64_t splits =
      std::clamp<int64_t>(resident_warps / warps * device.sm_count / blocks, 1, kMaxDecodeSplits);
  return {AttentionKernel::kDecode, padded_dim, warps, args.cache ? static_cast<int>(splits) : 1,
          kDecodeSplitKeys};
}

// From sm_90 on, cuDNN has tensor-core instructions that are faster than mma.sync. It also takes
// time to plan each new length, which only a long sequence earns back.
bool prefers_sdpa(DType dtype, int64_t rows, int head_dim, const DeviceProperties& device) {
  return device.arch >= 90 && dtype != DType::kFloat32 && aligned(head_dim, dtype) &&
         rows >= kSdpaRows;
}

}  // namespace fastinf::cuda
