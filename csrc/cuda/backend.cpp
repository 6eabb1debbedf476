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

void submit(const KernelCall& call, const Context& context) {
  const Grid& grid = call.shape.grid;
  if (grid.x > INT32_MAX || grid.y > UINT16_MAX || grid.z > UINT16_MAX) {
    throw std::length_error(std::string(call.name) +
                            ": the input needs more blocks than a grid holds");
  }
  context.sink(call);
}

ScratchSize KernelBackend::scratch_size(const Op& op) const {
  if (const auto* args = std::get_if<LinearArgs>(&op)) return linear_scratch(*args, properties_);
  if (const auto* args = std::get_if<ExpertsArgs>(&op)) return experts_scratch(*args, properties_);
  if (const auto* args = std::get_if<SampleArgs>(&op)) return sample_scratch(*args, properties_);
  if (const auto* args = std::get_if<DeltaRuleArgs>(&op)) return delta_rule_scratch(*args);
  if (const auto* args = std::get_if<LoraArgs>(&op)) return lora_scratch(*args);
  if (const auto* args = std::get_if<AttentionArgs>(&op)) {
    const AttentionPlan plan = plan_attention(*args, properties_);
    if (plan.kernel == AttentionKernel::kDecode) return decode_attention_scratch(*args, plan);
    // Keys are split only in a cache, and rope_append needs scratch only without one.
    return plan.splits.most > 1 ? flash_attention_scratch(*args, plan) : rope_append_scratch(*args);
  }
  return {};
}

void KernelBackend::for_each_kernel(const Op& op, const Launch& launch,
                                    const KernelSink& sink) const {
  const Context context{launch, properties_, sink};
  std::visit(Overloaded{
                 [&](const NormArgs& args) { launch_norm(args, context); },
                 [&](const LinearArgs& args) { launch_linear(args, context); },
                 [&](const EpilogueArgs& args) { launch_epilogue(args, context); },
                 [&](const AttentionArgs& args) { run_attention(args, context); },
                 [&](const RotaryTableArgs& args) { launch_rotary_table(args, context); },
                 [&](const EmbedArgs& args) { launch_embed(args, context); },
                 [&](const AdvanceArgs& args) { launch_advance(args, context); },
                 [](const QuantizeArgs&) { throw std::invalid_argument("quantize needs a CPU"); },
                 [&](const DequantizeArgs& args) { launch_dequantize(args, context); },
                 [&](const ScaleArgs& args) { launch_scale(args, context); },
                 [&](const DeltaRuleArgs& args) { launch_delta_rule(args, context); },
                 [&](const ExpertsArgs& args) { launch_experts(args, context); },
                 [&](const SampleArgs& args) { launch_sample(args, context); },
                 [&](const LogprobsArgs& args) { launch_logprobs(args, context); },
                 [&](const LoraArgs& args) { launch_lora(args, context); },
                 [&](const GatherArgs& args) { launch_gather(args, context); },
             },
             op);
}

std::vector<KernelId> KernelBackend::kernels(std::span<const Step> steps) const {
  std::vector<KernelId> found;
  for (const auto& [op, launch] : steps) {
    for_each_kernel(op, launch, [&](const KernelCall& call) {
      found.emplace_back(call.name, reinterpret_cast<uintptr_t>(call.entry));
    });
  }
  return found;
}

bool KernelBackend::prefers_blas(DType dtype, Encoding encoding, int64_t tokens,
                                 int64_t weight_rows, int64_t depth) const {
  return cuda::prefers_blas(dtype, encoding, tokens, weight_rows, depth, properties_);
}

bool KernelBackend::prefers_sdpa(DType dtype, int64_t rows, int head_dim) const {
  return cuda::prefers_sdpa(dtype, rows, head_dim, properties_);
}

}  // namespace fastinf::cuda
