#include "cuda/backend.h"

#include "cuda/launchers.h"

namespace fastinf::cuda {
namespace {

template <typename... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <typename... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

void run_linear(LinearArgs args, const Context& context) {
  const LinearPlan plan = plan_linear(args, context.device);
  if (plan.separate_norm) {
    const Matrix normed{context.scratch, args.depth};
    launch_norm(
        {args.dtype, args.tokens, args.depth, normed, args.x, args.norm, nullptr, {}, {}, {}},
        context);
    args.x = normed;
    args.norm = {};
  }
  switch (plan.kernel) {
    case LinearKernel::kGemv:
      return launch_gemv(args, context);
    case LinearKernel::kSkinny:
      return launch_skinny_gemm(args, plan, context);
    case LinearKernel::kTiled:
      return launch_tiled_gemm(args, plan, context);
    case LinearKernel::kSimple:
      return launch_simple_linear(args, context);
  }
}

void run_attention(const AttentionArgs& args, const Context& context) {
  const AttentionPlan plan = plan_attention(args, context.device);
  switch (plan.kernel) {
    case AttentionKernel::kDecode:
      return launch_decode_attention(args, plan, context);
    case AttentionKernel::kNone:
      launch_rope_append(args, plan, context);
      return;
    case AttentionKernel::kFlash:
      return launch_flash_attention(launch_rope_append(args, plan, context), plan, context);
    case AttentionKernel::kSimple:
      return launch_simple_attention(launch_rope_append(args, plan, context), plan, context);
  }
}

}  // namespace

ScratchSize KernelBackend::scratch_size(const Op& op) const {
  if (const auto* args = std::get_if<LinearArgs>(&op)) {
    const LinearPlan plan = plan_linear(*args, properties_);
    if (plan.separate_norm) return {.bytes = args->tokens * args->depth * size_of(args->dtype)};
    return plan.kernel == LinearKernel::kSkinny ? skinny_gemm_scratch(*args, plan) : ScratchSize{};
  }
  if (const auto* args = std::get_if<AttentionArgs>(&op)) {
    const AttentionPlan plan = plan_attention(*args, properties_);
    return plan.kernel == AttentionKernel::kDecode ? decode_attention_scratch(*args, plan)
                                                   : rope_append_scratch(*args);
  }
  return {};
}

void KernelBackend::run(const Op& op, const Launch& launch) const {
  const Context context{launch, properties_};
  std::visit(Overloaded{
                 [&](const NormArgs& args) { launch_norm(args, context); },
                 [&](const LinearArgs& args) { run_linear(args, context); },
                 [&](const EpilogueArgs& args) { launch_epilogue(args, context); },
                 [&](const AttentionArgs& args) { run_attention(args, context); },
                 [&](const RotaryTableArgs& args) { launch_rotary_table(args, context); },
                 [&](const EmbedArgs& args) { launch_embed(args, context); },
                 [&](const AdvanceArgs& args) { launch_advance(args, context); },
                 [&](const DequantizeArgs&) { throw std::logic_error("dequantize"); },
                 [&](const ExpertsArgs&) { throw std::logic_error("experts"); },
             },
             op);
}

bool KernelBackend::prefers_blas(DType dtype, Encoding, int64_t tokens, int64_t weight_rows,
                                 int64_t depth) const {
  return cuda::prefers_blas(dtype, tokens, weight_rows, depth, properties_);
}

bool KernelBackend::prefers_sdpa(DType dtype, int64_t rows, int head_dim) const {
  return cuda::prefers_sdpa(dtype, rows, head_dim, properties_);
}

}  // namespace fastinf::cuda
