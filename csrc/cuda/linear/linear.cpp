// The linear op: its norm, where that is a launch of its own, and the kernel that dispatch picks.
#include "cuda/launchers.h"

namespace fastinf::cuda {
namespace {

Product product_of(const LinearArgs& args, const LinearPlan& plan) {
  return {args, static_cast<int>(ceil_div(args.tokens, plan.block_tokens))};
}

// The normalised tokens lie at the start of scratch.
int64_t normed_bytes(const LinearArgs& args, const LinearPlan& plan) {
  return plan.separate_norm ? args.tokens * args.depth * size_of(args.dtype) : 0;
}

}  // namespace

void launch_product(const Product& args, const LinearPlan& plan, const Context& context) {
  switch (plan.kernel) {
    case LinearKernel::kGemv:
      return launch_gemv(args, context);
    case LinearKernel::kQuantizedGemv:
      return launch_quantized_gemv(args, plan, context);
    case LinearKernel::kSkinny:
      return launch_skinny_gemm(args, plan, context);
    case LinearKernel::kTiled:
      return launch_tiled_gemm(args, plan, context);
    case LinearKernel::kSimple:
      return launch_simple_linear(args, context);
  }
}

ScratchSize linear_scratch(const LinearArgs& args, const DeviceProperties& device) {
  const LinearPlan plan = plan_linear(args, device);
  ScratchSize size;
  if (plan.kernel == LinearKernel::kSkinny)
    size = skinny_gemm_scratch(product_of(args, plan), plan);
  size.bytes += normed_bytes(args, plan);
  return size;
}

void launch_linear(LinearArgs args, Context context) {
  const LinearPlan plan = plan_linear(args, context.device);
  if (plan.separate_norm) {
    const Matrix normed{context.scratch, args.depth};
    launch_norm(
        {args.dtype, args.tokens, args.depth, normed, args.x, args.norm, nullptr, {}, {}, {}},
        context);
    args.x = normed;
    args.norm = {};
    context.scratch = static_cast<char*>(context.scratch) + normed_bytes(args, plan);
  }
  launch_product(product_of(args, plan), plan, context);
}

}  // namespace fastinf::cuda
