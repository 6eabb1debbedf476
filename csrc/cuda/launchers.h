// The host-side entry to each kernel file.
#pragma once

#include <stdexcept>
#include <string>

#include "cuda/dispatch.h"
#include "cuda/experts/routing.h"

namespace fastinf::cuda {

void launch_norm(const NormArgs& args, const Context& context);

ScratchSize linear_scratch(const LinearArgs& args, const DeviceProperties& device);
void launch_linear(LinearArgs args, Context context);
void launch_product(const Product& args, const LinearPlan& plan, const Context& context);
void launch_gemv(const Product& args, const Context& context);
void launch_quantized_gemv(const Product& args, const LinearPlan& plan, const Context& context);
ScratchSize skinny_gemm_scratch(const Product& args, const LinearPlan& plan);
void launch_skinny_gemm(const Product& args, const LinearPlan& plan, const Context& context);
void launch_tiled_gemm(const Product& args, const LinearPlan& plan, const Context& context);
void launch_simple_linear(const Product& args, const Context& context);
void launch_epilogue(const EpilogueArgs& args, const Context& context);
void launch_dequantize(const DequantizeArgs& args, const Context& context);

ScratchSize experts_scratch(const ExpertsArgs& args, const DeviceProperties& device);
void launch_experts(const ExpertsArgs& args, const Context& context);
void launch_route(const ExpertsArgs& args, const Routing& routing, const Context& context);
void launch_clamped_gate(const ExpertsArgs& args, const Choice* choices, const Matrix& products,
                         const Matrix& out, const Context& context);
void launch_combine(const ExpertsArgs& args, const Choice* choices, const Matrix& results,
                    const Context& context);

ScratchSize lora_scratch(const LoraArgs& args);
void launch_lora(LoraArgs args, const Context& context);

void launch_scale(const ScaleArgs& args, const Context& context);
void launch_gather(const GatherArgs& args, const Context& context);

ScratchSize delta_rule_scratch(const DeltaRuleArgs& args);
void launch_delta_rule(const DeltaRuleArgs& args, const Context& context);
void launch_causal_conv(const DeltaRuleArgs& args, const Matrix& out, const Context& context);

ScratchSize decode_attention_scratch(const AttentionArgs& args, const AttentionPlan& plan);
void launch_decode_attention(const AttentionArgs& args, const AttentionPlan& plan,
                             const Context& context);

// Returns the arguments for the flash or simple kernel that follows, which only attends.
ScratchSize rope_append_scratch(const AttentionArgs& args);
AttentionArgs launch_rope_append(const AttentionArgs& args, const AttentionPlan& plan,
                                 const Context& context);
ScratchSize flash_attention_scratch(const AttentionArgs& args, const AttentionPlan& plan);
void launch_flash_attention(const AttentionArgs& args, const AttentionPlan& plan,
                            const Context& context);
void launch_simple_attention(const AttentionArgs& args, const AttentionPlan& plan,
                             const Context& context);
void launch_rotary_table(const RotaryTableArgs& args, const Context& context);

void launch_embed(const EmbedArgs& args, const Context& context);
void launch_advance(const AdvanceArgs& args, const Context& context);

ScratchSize sample_scratch(const SampleArgs& args, const DeviceProperties& device);
void launch_sample(const SampleArgs& args, const Context& context);
void launch_logprobs(const LogprobsArgs& args, const Context& context);

// Calls `body.operator()<T>()` with a type that tensor cores take.
template <typename Body>
void with_half_dtype(DType dtype, Body&& body) {
  if (dtype == DType::kFloat16) return body.template operator()<Float16>();
  body.template operator()<BFloat16>();
}

// Calls `body.operator()<encoding>()`, for a weight that is not plain.
template <typename Body>
void with_codes(const Weight& weight, Body&& body) {
  using enum Encoding;
  if (weight.encoding == kInt8) return body.template operator()<kInt8>();
  if (weight.encoding == kInt8Grouped) return body.template operator()<kInt8Grouped>();
  if (weight.encoding == kInt4Fp16) return body.template operator()<kInt4Fp16>();
  if (weight.encoding == kMxfp4) return body.template operator()<kMxfp4>();
  body.template operator()<kInt4>();
}

// The same for any weight.
template <typename Body>
void with_encoding(const Weight& weight, Body&& body) {
  if (weight.encoding == Encoding::kPlain) return body.template operator()<Encoding::kPlain>();
  with_codes(weight, body);
}

// Calls `body.operator()<value>()`, where `value` is one of `kOptions`.
template <int... kOptions, typename Body>
void with_constant(int value, Body&& body) {
  if (!((value == kOptions && (body.template operator()<kOptions>(), true)) || ...)) {
    throw std::logic_error("no kernel is built for a tile of " + std::to_string(value));
  }
}

}  // namespace fastinf::cuda
