// The linear layer for any depth, alignment, dtype and encoding, on CUDA cores.
//
// A warp takes one feature for kTokens tokens, and its lanes share out the depth.
#include "cuda/launchers.h"
#include "cuda/linear/epilogue.cuh"
#include "cuda/linear/operands.cuh"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/threads.cuh"

namespace fastinf::cuda {
namespace {

constexpr int kWarps = 4, kTokens = kSimpleTokens;

template <typename T, Encoding kEncoding>
__global__ void __launch_bounds__(kWarps* kWarpSize, 1) simple_linear_kernel(const Product args) {
  const int feature = blockIdx.x / args.tile_count * kWarps + warp_id();
  ptx::launch_dependents();
  ptx::wait_for_previous_kernel();
  const TokenTile tile = take_tile<kTokens>(args, blockIdx.x % args.tile_count);
  if (feature >= args.features || tile.begin == tile.end) return;

  const int depth = static_cast<int>(args.depth), row = tile.first_row + feature;
  const WeightRow<T, kEncoding> weights(args.weight, depth, row);
  const WeightRow<T, kEncoding> partners(args.weight, depth,
                                         args.epilogue.gated ? row + args.features : row);
  const T* inputs[kTokens];
#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
    inputs[t] = row_of<T>(args.x, input_row(args, tile, tile.begin + t));
  }
  float products[kTokens] = {}, ups[kTokens] = {};
#pragma unroll 4
  for (int k = lane_id(); k < depth; k += kWarpSize) {
    const float weight = weights[k], partner = partners[k];
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      const float x = to_float(inputs[t][k]);
      products[t] = fmaf(weight, x, products[t]);
      ups[t] = fmaf(partner, x, ups[t]);
    }
  }

  constexpr int kLanes = kWarpSize / kTokens;
  const float product = warp_sums(products), up = warp_sums(ups);
  const int token = tile.begin + lane_id() / kLanes;
  if (lane_id() % kLanes > 0 || token >= tile.end) return;
  Outputs<T, 1>(args.epilogue, args.features, token, feature)
      .store(args.epilogue, row_of<T>(args.out, token) + feature, {product}, {up});
}

}  // namespace

void launch_simple_linear(const Product& args, const Context& context) {
  const LaunchShape shape{{ceil_div(args.features, kWarps) * args.tile_count}, kWarps * kWarpSize};
  with_dtype(args.dtype, [&]<typename T> {
    with_encoding(args.weight, [&]<Encoding kEncoding> {
      launch("simple_linear", simple_linear_kernel<T, kEncoding>, shape, context, args);
    });
  });
}

}  // namespace fastinf::cuda
