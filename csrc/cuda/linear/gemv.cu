// One token times the weights, on CUDA cores, at the speed of memory.
//
// A block takes a band of kRows weight rows, and its threads share out the depth, eight 16-byte
// loads each at a time. The first eight are issued before the wait for the previous kernel, so the
// register files of the whole GPU fill with weights while that kernel ends. Each block redoes the
// norm, which costs less than a launch.
#include "cuda/launchers.h"
#include "cuda/linear/epilogue.cuh"
#include "cuda/linear/operands.cuh"
#include "cuda/normalize.cuh"
#include "cuda/primitives/launch.cuh"

namespace fastinf::cuda {
namespace {

constexpr int kMaxThreads = 256;
constexpr int kLoads = 8;
constexpr int kRoundBytes = kMaxThreads * kLoads * sizeof(Chunk);
// A band has as many rows as one round of loads covers. Only the smallest ever needs more rounds.
constexpr int kMinRows = 2;

// Three, but for the kernels that would spill.
constexpr int resident_blocks(int arch, int element_bytes, int rows) {
  return rows == kMinRows && (element_bytes == 4 || (arch >= 100 && arch < 120)) ? 2 : 3;
}

template <typename T, int kRows>
__global__ void __launch_bounds__(kMaxThreads, resident_blocks(ptx::arch(), sizeof(T), kRows))
    gemv_kernel(const Product args) {
  constexpr int kSize = kPerChunk<T>, kPieces = kLoads / kRows;
  ptx::launch_dependents();
  const TokenTile tile = take_tile<1>(args, blockIdx.y);
  const int band = blockIdx.x, token = blockIdx.y;
  const int depth = static_cast<int>(args.depth);
  const int first = thread_id() * kSize, step = thread_count() * kSize;
  const T* x = row_of<T>(args.x, input_row(args, token));
  float* shared = static_cast<float*>(ptx::shared_memory());

  Packed<T> weights[kPieces][kRows] = {};
  const auto load_weights = [&](int k) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      auto source = band_row<T, Encoding::kPlain, kRows>(args, tile, band, row);
      source.skip(k);
#pragma unroll
      for (int p = 0; p < kPieces; ++p) {
        if (k + p * step < depth) weights[p][row] = {source.load(p * step).bits};
      }
    }
  };

  load_weights(first);
  if (blockIdx.x == 0) prefetch_norm<T>(args.norm, args.depth);
  ptx::wait_for_previous_kernel();

  const int each = band_features(args.epilogue, kRows);
  const int feature = band * each + thread_id();
  const bool writes = thread_id() < each && feature < args.features;
  Outputs<T, 1> output{};
  if (writes) output = {args.epilogue, args.features, token, feature};

  const bool normed = args.norm.kind != NormKind::kNone;
  const RowStats stats = block_stats(args.norm, x, depth, shared);

  float sums[kRows] = {};
  for (int k = first; k < depth; k += kPieces * step) {
    if (k != first) load_weights(k);
    Packed<T> inputs[kPieces] = {};
#pragma unroll
    for (int p = 0; p < kPieces; ++p) {
      if (k + p * step < depth) inputs[p] = Packed<T>::load(x + k + p * step);
    }
#pragma unroll
    for (int p = 0; p < kPieces; ++p) {
      if (k + p * step >= depth) break;
      if (normed) {
        inputs[p] = NormColumns<T>(args.norm, k + p * step).rounded(args.norm, inputs[p], stats);
      }
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          sums[row] = fmaf(weights[p][row][i], inputs[p][i], sums[row]);
        }
      }
    }
    if (kRows > kMinRows) break;
  }

  float* partials = shared + kBlockStatsFloats;  // [warps][kRows]
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    sums[row] = warp_sum(sums[row]);
    if (lane_id() == 0) partials[warp_id() * kRows + row] = sums[row];
  }
  ptx::sync_block();
  if (!writes) return;
  Floats<1> product{}, up{};
#pragma unroll
  for (int warp = 0; warp < kMaxThreads / kWarpSize; ++warp) {
    if (warp >= warp_count()) break;
    product[0] += partials[warp * kRows + thread_id()];
    if (args.epilogue.gated) up[0] += partials[warp * kRows + thread_id() + each];
  }
  output.store(args.epilogue, row_of<T>(args.out, token) + feature, product, up);
}

template <typename T, int kRows>
void launch_with(const Product& args, const Context& context) {
  const int64_t warp_depth = kWarpSize * kPerChunk<T> * (kLoads / kRows);
  const int warps = std::min<int64_t>(ceil_div(args.depth, warp_depth), kMaxThreads / kWarpSize);
  const LaunchShape shape{
      {ceil_div(args.features, band_features(args.epilogue, kRows)), args.tile_count},
      warps * kWarpSize,
      (kBlockStatsFloats + warps * kRows) * int{sizeof(float)}};
  launch("gemv", gemv_kernel<T, kRows>, shape, context, args);
}

}  // namespace

void launch_gemv(const Product& args, const Context& context) {
  int rows = kLoads;
  while (rows > kMinRows && args.depth * size_of(args.dtype) * rows > kRoundBytes) rows /= 2;
  with_dtype(args.dtype, [&]<typename T> {
    with_constant<2, 4, 8>(rows, [&]<int kRows> { launch_with<T, kRows>(args, context); });
  });
}

}  // namespace fastinf::cuda
