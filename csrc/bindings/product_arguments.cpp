// The ops of arguments.h that multiply by weights, or prepare those products' operands.
#include <algorithm>

#include "bindings/arguments.h"

namespace fastinf::arguments {
namespace {

ClampedGate read_clamped_gate(Reader& reader, Handle value, DType dtype, int experts,
                              int64_t inner) {
  if (value.is_none()) return {};
  const auto [bias, alpha, limit] = value.cast<std::tuple<pybind11::object, float, float>>();
  return {matrix(reader, "the gate's bias", bias, dtype, experts, 2 * inner), alpha, limit};
}

}  // namespace

std::optional<Op> linear(Reader& reader, Handle out, Handle x, Handle weight, Handle norm,
                         Handle bias, Handle activation, bool gated, Handle residual) {
  const auto [input, dtype, tokens, depth] = leading(reader, "x", x);
  const auto [weights, rows] = read_weight(reader, "weight", weight, dtype, kAny, depth);
  const int64_t features = output_features(reader, rows, gated);
  LinearArgs args{
      .dtype = dtype,
      .tokens = tokens,
      .features = features,
      .depth = depth,
      .out = matrix(reader, "out", out, dtype, tokens, features),
      .x = input,
      .weight = weights,
      .norm = read_norm(reader, norm, dtype, depth),
      .epilogue = read_epilogue(reader, bias, activation, gated, residual, dtype, tokens, features),
  };
  if (tokens == 0 || features == 0) return {};
  if (depth == 0) args.norm = {}, args.weight = {};
  return args;
}

std::optional<Op> epilogue(Reader& reader, Handle out, Handle products, Handle bias,
                           Handle activation, bool gated, Handle residual) {
  const auto [input, dtype, tokens, columns] = leading(reader, "products", products);
  const int64_t features = output_features(reader, columns, gated);
  const EpilogueArgs args{
      .dtype = dtype,
      .tokens = tokens,
      .features = features,
      .out = matrix(reader, "out", out, dtype, tokens, features),
      .products = input,
      .epilogue = read_epilogue(reader, bias, activation, gated, residual, dtype, tokens, features),
  };
  if (tokens == 0 || features == 0) return {};
  return args;
}

std::optional<Op> lora(Reader& reader, Handle out, Handle x, Handle norm, Handle bias, Handle terms,
                       int ranks, Handle adapters) {
  const auto [input, dtype, tokens, depth] = leading(reader, "x", x);
  const Tensor output = reader.read("out", out).expect(dtype, {tokens, kAny});
  const Tensor table = reader.read("terms", terms)
                           .expect(Element::kInt64, {kAny, kAny, sizeof(LoraTerm) / 8})
                           .expect_contiguous();
  if (table.size(0) == 0) table.reject("has no adapter");
  if (ranks < 1 || ranks > kMaxExtent || ranks % kLoraRankStep != 0) {
    reader.reject("ranks is " + std::to_string(ranks) + ", expected a positive multiple of " +
                  std::to_string(kLoraRankStep));
  }
  const int rows = extent(output, 1);
  const LoraArgs args{
      .dtype = dtype,
      .tokens = tokens,
      .rows = rows,
      .depth = depth,
      .out = {output.data(), output.stride(0)},
      .x = input,
      .norm = depth == 0 ? Norm{} : read_norm(reader, norm, dtype, depth),
      .bias = optional_vector(reader, "bias", bias, dtype, rows),
      .terms = static_cast<const LoraTerm*>(table.data()),
      .terms_each = extent(table, 1),
      .ranks = ranks,
      .adapters = optional_vector<int64_t>(reader, "adapters", adapters, Element::kInt64, tokens),
  };
  if (tokens == 0 || rows == 0) return {};
  return args;
}

std::optional<Op> gather(Reader& reader, Handle out, Handle x, Handle order) {
  const auto [input, dtype, rows, width] = leading(reader, "x", x);
  const GatherArgs args{dtype, rows,
                        width, matrix(reader, "out", out, dtype, rows, width),
                        input, dense<int32_t>(reader, "order", order, Element::kInt32, {width})};
  if (rows == 0 || width == 0) return {};
  return args;
}

std::optional<Op> quantize(Reader& reader, Handle out, Handle x) {
  const auto [input, dtype, rows, depth] = leading(reader, "x", x);
  const Weight codes = read_weight(reader, "out", out, dtype, rows, depth).weight;
  if (codes.encoding != Encoding::kInt8 && codes.encoding != Encoding::kInt4) {
    reader.reject("out is not quantised as int8 or int4");
  }
  if (rows == 0 || depth == 0) return {};
  return QuantizeArgs{dtype, rows, depth, codes, input};
}

std::optional<Op> dequantize(Reader& reader, Handle out, Handle weight) {
  const auto [output, dtype, rows, depth] = leading(reader, "out", out);
  const Weight codes = read_weight(reader, "weight", weight, dtype, rows, depth).weight;
  if (codes.encoding == Encoding::kPlain) reader.reject("weight is not quantised");
  if (rows == 0 || depth == 0) return {};
  return DequantizeArgs{dtype, rows, depth, output, codes};
}

std::optional<Op> experts(Reader& reader, Handle out, Handle x, Handle logits, Handle into,
                          Handle down, int top_k, bool renormalize, Handle activation,
                          Handle clamped_gate, Handle down_bias, Handle scales, Handle shared,
                          Handle shared_gate, Handle residual) {
  const auto [input, dtype, tokens, hidden] = leading(reader, "x", x);
  const Tensor scores = reader.read("logits", logits).expect(dtype, {tokens, kAny});
  const int experts = extent(scores, 1);
  if (experts > kMaxExperts || top_k < 1 || top_k > std::min(experts, kMaxTopK)) {
    reader.reject("cannot choose " + std::to_string(top_k) + " of " + std::to_string(experts) +
                  " experts: the limits are " + std::to_string(kMaxTopK) + " of " +
                  std::to_string(kMaxExperts));
  }
  if (tokens * top_k > kMaxExtent) reader.reject("tokens times top_k is over the limit of 2^30");
  const auto [gate_up, rows] = read_weight(reader, "into", into, dtype, kAny, hidden);
  if (rows == 0 || rows % (2 * experts) != 0) {
    reader.reject("into has " + std::to_string(rows) + " rows, expected a positive multiple of " +
                  std::to_string(2 * experts));
  }
  if (shared.is_none() != shared_gate.is_none()) reader.reject("shared needs its shared_gate");
  const int64_t inner = rows / (2 * experts);
  const ExpertsArgs args{
      .dtype = dtype,
      .tokens = tokens,
      .hidden = hidden,
      .inner = inner,
      .experts = experts,
      .top_k = top_k,
      .renormalize = renormalize,
      .activation = read_activation(reader, activation),
      .out = matrix(reader, "out", out, dtype, tokens, hidden),
      .x = input,
      .logits = {scores.data(), scores.stride(0)},
      .into = gate_up,
      .down = read_weight(reader, "down", down, dtype, experts * hidden, inner).weight,
      .clamped_gate = read_clamped_gate(reader, clamped_gate, dtype, experts, inner),
      .down_bias = optional_matrix(reader, "down_bias", down_bias, dtype, experts, hidden),
      .scales = optional_vector(reader, "scales", scales, dtype, experts),
      .shared = optional_matrix(reader, "shared", shared, dtype, tokens, hidden),
      .shared_gate = optional_matrix(reader, "shared_gate", shared_gate, dtype, tokens, 1),
      .residual = optional_matrix(reader, "residual", residual, dtype, tokens, hidden),
  };
  if (tokens == 0 || hidden == 0) return {};
  return args;
}

}  // namespace fastinf::arguments
