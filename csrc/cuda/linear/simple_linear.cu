// The linear layer for any depth, alignment and dtype, on CUDA cores.
//
// A warp takes one feature for kTokens tokens, and its lanes share out the depth.
#include "cuda/launchers.h"
#include "cuda/linear/epilogue.cuh"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/threads.cuh"

namespace fastinf::cuda {
namespace {

constexpr int kWarps = 4, kTokens = 4;

template <typename T>
__global__ void __launch_bounds__(kWarps* kWarpSize) simple_linear_kernel(const LinearArgs args) {
  const int tokens = static_cast<int>(args.tokens), token_blocks = ceil_div(tokens, kTokens);
  const int feature = blockIdx.x / token_blocks * kWarps + warp_id();
  const int first_token = blockIdx.x % token_blocks * kTokens;
  ptx::launch_dependents();
  ptx::wait_for_previous_kernel();
  if (feature >= args.features) return;

  const T* weights = row_of<T>(args.weight, feature);
  const T* partners =
      args.epilogue.gated ? row_of<T>(args.weight, args.features + feature) : weights;
  float products[kTokens] = {}, ups[kTokens] = {};
#pragma unroll 4
  for (int k = lane_id(); k < args.depth; k += kWarpSize) {
    const float weight = to_float(weights[k]), partner = to_float(partners[k]);
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      const float x = to_float(row_of<T>(args.x, std::min(first_token + t, tokens - 1))[k]);
      products[t] = fmaf(weight, x, products[t]);
      ups[t] = fmaf(partner, x, ups[t]);
    }
  }

  Floats<1> product{}, up{};
#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
    products[t] = warp_sum(products[t]);
    ups[t] = warp_sum(ups[t]);
    if (t == lane_id()) product[0] = products[t], up[0] = ups[t];
  }
  const int token = first_token + lane_id();
  if (lane_id() >= kTokens || token >= tokens) return;
  Outputs<T, 1>(args.epilogue, args.features, token, feature)
      .store(args.epilogue, row_of<T>(args.out, token) + feature, product, up);
}

}  // namespace

void launch_simple_linear(const LinearArgs& args, const Context& context) {
  const LaunchShape shape{{ceil_div(args.features, kWarps) * ceil_div(args.tokens, kTokens)},
                          kWarps * kWarpSize};
  with_dtype(args.dtype, [&]<typename T> {
    launch("simple_linear", simple_linear_kernel<T>, shape, context, args);
  });
}

}  // namespace fastinf::cuda
