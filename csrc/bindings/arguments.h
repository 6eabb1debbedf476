// Python arguments to checked argument structs, one function for each op.
#pragma once

#include <optional>

#include "bindings/operands.h"

namespace fastinf {

// Each gives nothing where the output is empty. python/fastinf/_C.pyi has the Python types.
namespace arguments {

std::optional<Op> norm(Reader& reader, Handle out, Handle x, Handle norm, Handle input_bias,
                       Handle residual, Handle sum, Handle skip);

std::optional<Op> linear(Reader& reader, Handle out, Handle x, Handle weight, Handle norm,
                         Handle bias, Handle activation, bool gated, Handle residual);

std::optional<Op> epilogue(Reader& reader, Handle out, Handle products, Handle bias,
                           Handle activation, bool gated, Handle residual);

std::optional<Op> lora(Reader& reader, Handle out, Handle x, Handle norm, Handle bias, Handle terms,
                       int ranks, Handle adapters);

std::optional<Op> gather(Reader& reader, Handle out, Handle x, Handle order);

std::optional<Op> scale(Reader& reader, Handle out, Handle x, Handle by, float factor,
                        Handle addend);

std::optional<Op> attention(Reader& reader, Handle out, Handle q, Handle k, Handle v,
                            Handle keys_out, Handle sequences, int max_rows, Handle cache,
                            bool cache_aligned, bool cache_int8, Handle pages, bool per_token,
                            Handle q_norm, Handle k_norm, Handle v_norm, Handle rotary,
                            bool interleaved, Handle query_scale, Handle positions, bool causal,
                            int window, float scale, float soft_cap, Handle slopes, Handle bias,
                            Handle sinks, Handle gate);

std::optional<Op> rotary_table(Reader& reader, Handle table, Handle positions, Handle frequencies,
                               float scale, Handle axes);

std::optional<Op> embed(Reader& reader, Handle out, Handle words, Handle word_ids, float scale,
                        Handle types, Handle type_ids, Handle positions, Handle position_ids);

std::optional<Op> advance(Reader& reader, Handle scores, Handle tokens, Handle positions,
                          Handle sequences, Handle lengths, Handle history, int step,
                          Handle stop_ids, int64_t pad_id);

std::optional<Op> delta_rule(Reader& reader, Handle out, Handle x, Handle q_conv, Handle k_conv,
                             Handle v_conv, Handle a_log, Handle dt_bias, Handle norm_weight,
                             float eps, Handle sequences, int max_rows, Handle states,
                             Handle slots);

std::optional<Op> quantize(Reader& reader, Handle out, Handle x);
std::optional<Op> dequantize(Reader& reader, Handle out, Handle weight);

std::optional<Op> experts(Reader& reader, Handle out, Handle x, Handle logits, Handle into,
                          Handle down, int top_k, bool renormalize, Handle activation,
                          Handle clamped_gate, Handle down_bias, Handle scales, Handle shared,
                          Handle shared_gate, Handle residual);

std::optional<Op> sample(Reader& reader, Handle tokens, Handle logits, Handle draws, Handle edits,
                         Handle masks, Handle noise, int ties);

std::optional<Op> logprobs(Reader& reader, Handle out, Handle top_ids, Handle logits, Handle rows,
                           Handle tokens);

}  // namespace arguments
}  // namespace fastinf
