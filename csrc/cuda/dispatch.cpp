#include "cuda/dispatch.h"

#include <algorithm>
#include <bit>

namespace fastinf::cuda {
namespace {

// One block merges all of a sequence's splits.
constexpr int kMaxDecodeSplits = 64, kMaxFlashSplits = 16;
// The tokens in a page, by the engine's default. The true number is in the device's memory.
constexpr int kUsualPageTokens = 32;
// The side of the tiled GEMM's smaller tile. Experts' tiles of fewer tokens go to the skinny GEMM.
constexpr int kNarrowTile = 64;
// Shorter float32 sequences end on the simple kernel before the host could call SDPA.
constexpr int kFloat32SdpaRows = 64;
// The shared memory that the driver keeps for each block.
constexpr int kReservedSharedBytes = 1024;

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
         aligned(args.k, dtype) && aligned(args.v, dtype) && aligned(args.gate, dtype) &&
         aligned(args.keys_out, dtype) && (!args.cache || args.cache_aligned || args.cache_int8);
}

bool has_tensor_cores(DType dtype, const DeviceProperties& device) {
  return dtype == DType::kFloat16 || (dtype == DType::kBFloat16 && device.arch >= 80);
}

// Whether either of the GEMMs on tensor cores can run. Each is the other's substitute.
bool has_gemm(DType dtype, const DeviceProperties& device) {
  return has_tensor_cores(dtype, device) &&
         (device.enabled.skinny_gemm || device.enabled.tiled_gemm);
}

bool has_gemv(Encoding encoding, const DeviceProperties& device) {
  return encoding == Encoding::kPlain ? device.enabled.gemv : device.enabled.quantized_gemv;
}

const LinearTuning& tuning_of(Encoding encoding, const DeviceProperties& device) {
  const Tuning& all = device.tuning;
  return encoding == Encoding::kPlain ? all.plain : has_nibbles(encoding) ? all.int4 : all.int8;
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
  const int most_threads = quantized_gemv_threads(args.weight.encoding);
  const int64_t sweeps = ceil_div(args.depth, most_threads * kGroupColumns);
  const int threads = static_cast<int>(ceil_div(args.depth, sweeps * 32 * kGroupColumns) * 32);

  // More rows make the inputs cheaper, so blocks get as many as still fill the SMs, once. At the
  // end each feature needs a thread, and each row a float of shared memory for each warp.
  const int64_t resident = most_threads / threads * device.sm_count;
  const int64_t row_blocks = std::max<int64_t>(resident / args.tokens, 1);
  const int room = (kDefaultSharedBytes - 1024) / (threads / 32 * int{sizeof(float)}) / 8 * 8;
  const int64_t rows = std::min<int64_t>({ceil_div(rows_of(args), 8 * row_blocks) * 8,
                                          args.epilogue.gated ? 2 * threads : threads, room});
  return {LinearKernel::kQuantizedGemv, false, 1, static_cast<int>(rows), threads * kGroupColumns};
}

// For `tiles` tiles of `tokens` tokens, whose depth at most `most_splits` blocks may share.
LinearPlan plan_skinny(const LinearArgs& args, int tokens, int64_t tiles, int64_t most_splits,
                       const DeviceProperties& device) {
  const Encoding encoding = args.weight.encoding;
  const LinearTuning& tuning = tuning_of(encoding, device);
  const int target =
      device.sm_count * (tokens <= 16 ? tuning.few_tokens_blocks : tuning.many_tokens_blocks);
  const auto blocks = [&](int rows) { return ceil_div(rows_of(args), rows) * tiles; };
  const auto fill = [](int64_t count, int places) { return 4 * count >= 3 * places; };
  const auto fits = [&](int rows, int stages, int bytes) {
    return skinny_shared_bytes(encoding, tokens, rows, stages) <= bytes;
  };

  // Every block reads all its tokens, so twice the rows halve that traffic. Where it is heavy that
  // is worth splitting the depth for. Otherwise it is taken where it is free, and leaves a row at
  // least a whole cache line in each stage.
  const auto wants_more = [&](int rows) {
    if (rows >= rows_of(args)) return false;
    const int weights = skinny_weight_bytes(encoding);
    const int inputs = skinny_stage_bytes(encoding, tokens, rows) - weights;
    if (100 * inputs >= tuning.input_percent * weights) {
      return fill(blocks(2 * rows) * most_splits, device.sm_count);
    }
    return 2 * rows < kSkinnyMaxRows && fill(blocks(2 * rows), target);
  };
  int rows = kBandRows;
  while (rows < kSkinnyMaxRows && (wants_more(rows) || !fits(rows, 2, device.max_shared_bytes))) {
    rows *= 2;
  }

  const int64_t splits = std::clamp<int64_t>(target / blocks(rows), 1, most_splits);
  const int stage_depth = kSkinnyMaxRows / rows * skinny_slice_depth(encoding);
  const int steps = static_cast<int>(ceil_div(args.depth, splits * stage_depth));

  // Blocks that outnumber the SMs must fit two to one. Others keep to half an SM too, if three
  // stages do, so that the next kernel can start beside them. No ring is longer than the depth.
  const int half = (device.max_shared_bytes - kReservedSharedBytes) / 2;
  const bool shares =
      skinny_resident_blocks(device.arch, encoding, tokens) > 1 &&
      (blocks(rows) * splits > device.sm_count || (device.arch >= 90 && fits(rows, 3, half)));
  const int room = shares ? half : device.max_shared_bytes;
  int stages = device.arch >= 80 ? std::min(tuning.stages, steps + 1) : 2;
  while (stages > 2 && !fits(rows, stages, room)) --stages;

  const bool separate_norm =
      args.tokens > std::min(tuning.fused_norm_tokens, skinny_norm_tokens(encoding));
  return {LinearKernel::kSkinny, separate_norm, tokens, rows, steps * stage_depth, stages};
}

// The most tokens whose sums a skinny block has shared memory for.
int most_skinny_tokens(Encoding encoding, const DeviceProperties& device) {
  const int needed = skinny_shared_bytes(encoding, kSkinnyMaxTokens, kSkinnyMaxRows, 2);
  return needed <= device.max_shared_bytes ? kSkinnyMaxTokens : kSkinnyMaxTokens / 2;
}

LinearPlan plan_tensor_cores(const LinearArgs& args, const DeviceProperties& device) {
  const LinearTuning& tuning = tuning_of(args.weight.encoding, device);
  if (device.enabled.skinny_gemm &&
      (args.tokens <= tuning.skinny_tokens || !device.enabled.tiled_gemm)) {
    const int tokens =
        block_tokens_for(args.tokens, most_skinny_tokens(args.weight.encoding, device));
    const int64_t most_splits = std::max<int64_t>(args.depth / tuning.split_depth, 1);
    return plan_skinny(args, tokens, ceil_div(args.tokens, tokens), most_splits, device);
  }
  const int side = args.tokens > 64 && square_tiles(args, 128) >= device.sm_count ? 128 : 64;
  return {LinearKernel::kTiled, true, side, side};
}

LinearPlan choose_linear(const LinearArgs& args, const DeviceProperties& device) {
  if (operands_are_chunked(args)) {
    const LinearTuning& tuning = tuning_of(args.weight.encoding, device);
    const bool gemm = has_gemm(args.dtype, device);
    if (has_gemv(args.weight.encoding, device) &&
        args.tokens <= (gemm ? tuning.gemv_tokens : tuning.cuda_core_tokens)) {
      return plan_gemv(args, device);
    }
    if (gemm) return plan_tensor_cores(args, device);
  }
  return {LinearKernel::kSimple, true, kSimpleTokens};
}

// An expert gets `average` tokens. Tiles have room for twice that, so that few need a second one,
// until arithmetic bounds the product and empty room costs more than a second read of the weights.
int expert_tile_tokens(const ExpertsArgs& args, const DeviceProperties& device) {
  const int64_t average = ceil_div(args.tokens * args.top_k, args.experts);
  const bool gemv = has_gemv(args.into.encoding, device) && has_gemv(args.down.encoding, device);
  if (gemv && args.tokens == 1) return 1;
  if (!has_gemm(args.dtype, device)) {
    return gemv && average <= device.tuning.plain.cuda_core_tokens ? 1 : kSimpleTokens;
  }
  const int tile = block_tokens_for(std::min(2 * average, args.tokens), average > 64 ? 128 : 64);
  if (!device.enabled.skinny_gemm) return std::max(tile, kNarrowTile);
  return device.enabled.tiled_gemm ? tile : std::min(tile, kNarrowTile / 2);
}

// Splits that fill the SMs once. A wide page table means that some sequence is long, and then there
// are more for it; not always, for unused blocks delay the next launch.
AttentionPlan plan_decode(const AttentionArgs& args, int padded_dim,
                          const DeviceProperties& device) {
  const Tuning& tuning = device.tuning;
  const int warps = padded_dim == 256 ? 4 : 8;
  AttentionPlan plan{.kernel = AttentionKernel::kDecode, .padded_dim = padded_dim, .warps = warps};
  if (!args.cache) return plan;

  const int64_t blocks =
      int64_t{args.sequence_count} * args.kv_heads * ceil_div(args.group, kDecodeBlockHeads);
  const auto limited = [](int64_t splits) {
    return static_cast<int>(std::clamp<int64_t>(splits, 1, kMaxDecodeSplits));
  };
  const int resident_warps = padded_dim == 64 ? 16 : 8;  // as an SM's registers allow
  const int filling = limited(resident_warps / warps * device.sm_count / blocks);
  const int64_t table_keys = args.pages ? args.pages_stride * kUsualPageTokens : 0;
  const int for_longest = limited(std::min(table_keys / tuning.decode_long_split_keys,
                                           tuning.decode_max_blocks * device.sm_count / blocks));
  plan.splits = {std::max(filling, for_longest), filling, tuning.decode_split_keys,
                 tuning.decode_long_split_keys};
  return plan;
}

// A few rows make few blocks, however long their cache is. An SM holds two.
AttentionPlan plan_flash(const AttentionArgs& args, int padded_dim,
                         const DeviceProperties& device) {
  const Tuning& tuning = device.tuning;
  AttentionPlan plan{.kernel = AttentionKernel::kFlash, .padded_dim = padded_dim};
  if (args.cache &&
      args.max_rows <= std::min(tuning.flash_split_rows, flash_split_rows(padded_dim))) {
    const int64_t blocks = int64_t{args.sequence_count} * args.kv_heads * args.group;
    const int splits =
        static_cast<int>(std::clamp<int64_t>(2 * device.sm_count / blocks, 1, kMaxFlashSplits));
    plan.splits = {splits, splits, tuning.flash_split_keys, tuning.flash_split_keys};
  }
  const bool wide = tuning.flash_tile_keys == 64 && device.arch >= 80 && has_plain_scores(args) &&
                    plan.splits.most == 1 && padded_dim < 512 && !args.sinks && !args.gate.data &&
                    !args.cache_int8;
  plan.tile_keys = padded_dim == 64 || wide ? 64 : 32;
  return plan;
}

}  // namespace

bool is_chunked(const NormArgs& args) {
  const auto matrices = {args.out, args.x, args.residual, args.sum, args.skip};
  return aligned(args.width, args.dtype) && aligned(args.norm) && aligned(args.input_bias) &&
         std::ranges::all_of(matrices, [&](const Matrix& m) { return aligned(m, args.dtype); });
}

bool is_chunked(const Matrix& out, const Epilogue& epilogue, DType dtype, int64_t features) {
  return aligned(features, dtype) && aligned(out, dtype) && aligned(epilogue.bias) &&
         aligned(epilogue.bias_stride, dtype) && aligned(epilogue.residual, dtype);
}

bool rotates_in_chunks(const AttentionArgs& args) {
  return heads_are_chunked(args) && aligned(args.q_norm) && aligned(args.k_norm) &&
         aligned(args.v_norm) && aligned(args.rotary.table) &&
         aligned(args.rotary.pairs, args.dtype) && !args.rotary.interleaved && !args.cache_int8;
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
  const LinearTuning& tuning = tuning_of(encoding, device);
  if (!aligned(depth, dtype)) return tokens > kSimpleTokens;
  if (!has_gemm(dtype, device)) return tokens > tuning.cuda_core_tokens;
  const int64_t launch_bound = int64_t{1000} * device.tuning.blas_kiloproducts * device.sm_count;
  return tokens > tuning.blas_tokens && weight_rows * depth > launch_bound / tokens;
}

ExpertsPlan plan_experts(const ExpertsArgs& args, const LinearArgs& into, const LinearArgs& down,
                         const DeviceProperties& device) {
  const bool chunked = operands_are_chunked(into) && operands_are_chunked(down);
  const int tile = chunked ? expert_tile_tokens(args, device) : kSimpleTokens;
  // Only an expert's last tile has room left, and it holds at least one token.
  const int64_t slots = into.tokens, chosen = std::min<int64_t>(args.experts, slots);
  const int64_t tiles =
      std::min(chosen + (slots - chosen) / tile, chosen * ceil_div(args.tokens, tile));
  const auto plan = [&](const LinearArgs& product) -> LinearPlan {
    if (tile == 1) return plan_gemv(product, device);
    if (tile == kSimpleTokens) return {LinearKernel::kSimple, false, tile};
    if (tile >= kNarrowTile) return {LinearKernel::kTiled, false, tile, tile};
    return plan_skinny(product, tile, tiles, 1, device);
  };
  return {plan(into), plan(down), static_cast<int>(tiles)};
}

AttentionPlan plan_attention(const AttentionArgs& args, const DeviceProperties& device) {
  const int padded_dim = static_cast<int>(std::bit_ceil<unsigned>(std::max(args.head_dim, 64)));
  if (args.keys_out.data) return {AttentionKernel::kNone, padded_dim};
  const int most = args.cache_int8 ? kMaxInt8CacheDim : kMaxHeadDim;
  const int widest = args.bias.buckets ? kMaxBiasedDim : device.arch < 80 ? most / 2 : most;
  if (heads_are_chunked(args) && has_tensor_cores(args.dtype, device) && padded_dim <= widest) {
    const Switches& enabled = device.enabled;
    if (enabled.decode_attention && args.max_rows <= 1)
      return plan_decode(args, padded_dim, device);
    if (enabled.flash_attention && !args.per_token) return plan_flash(args, padded_dim, device);
  }
  return {AttentionKernel::kSimple, padded_dim};
}

// In 16 bits, cuDNN takes time to plan each new length, which only a long sequence earns back. In
// float32 we have only the simple kernel. SDPA's fused kernels take grouped heads of up to 256.
bool prefers_sdpa(DType dtype, int64_t rows, int head_dim, const DeviceProperties& device) {
  const int fewest = dtype == DType::kFloat32 ? kFloat32SdpaRows : device.tuning.sdpa_rows;
  return aligned(head_dim, dtype) && head_dim <= 256 && rows >= fewest;
}

}  // namespace fastinf::cuda
