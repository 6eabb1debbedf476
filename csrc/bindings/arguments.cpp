#include "bindings/arguments.h"

#include <algorithm>
#include <cmath>

namespace fastinf::arguments {
namespace {

// The logits of an op with `count` results. Unless its rows are `indexed`, it has one for each.
Leading read_logits(Reader& reader, Handle value, int count, bool indexed) {
  const Leading logits = leading(reader, "logits", value);
  if (logits.columns < 1 || logits.columns > kMaxVocabulary) {
    reader.reject("logits has " + std::to_string(logits.columns) + " columns, expected 1 to 2^24");
  }
  if (indexed ? logits.rows == 0 && count > 0 : logits.rows != count) {
    reader.reject("logits has " + std::to_string(logits.rows) + " rows, expected " +
                  (indexed ? "at least 1" : std::to_string(count)));
  }
  return logits;
}

// A weight of [heads, head_dim] gives each head a norm of its own.
HeadNorm read_head_norm(Reader& reader, Handle value, DType dtype, int64_t heads, int head_dim) {
  const bool is_norm = pybind11::isinstance<pybind11::tuple>(value) && pybind11::len(value) == 4;
  const pybind11::object weight =
      is_norm ? value[pybind11::int_(1)] : pybind11::object(pybind11::none());
  if (weight.is_none() || reader.read("the norm's weight", weight).dims() != 2) {
    return {read_norm(reader, value, dtype, {head_dim})};
  }
  return {read_norm(reader, value, dtype, {heads, head_dim}), head_dim};
}

QueryScale read_query_scale(Reader& reader, Handle value, Handle positions, int tokens) {
  if (value.is_none()) return {};
  const auto [beta, period] = value.cast<std::pair<float, int>>();
  if (!std::isfinite(beta) || period < 1) {
    reader.reject("a query scale needs a finite beta and a period >= 1");
  }
  return {dense<int64_t>(reader, "positions", positions, Element::kInt64, {tokens}), beta, period};
}

RelativeBias read_bias(Reader& reader, Handle value, DType dtype, int kv_heads, int group) {
  if (value.is_none()) return {};
  if (group > 1) reader.reject("a relative bias needs as many KV heads as heads");
  const auto [weight, buckets] = value.cast<std::pair<pybind11::object, pybind11::object>>();
  const Tensor ids = reader.read("the bias's buckets", buckets).expect(Element::kInt32, {kAny});
  if (ids.size(0) % 2 == 0) ids.reject("has an even length, expected 2 * reach + 1");
  return {matrix(reader, "the bias's weight", weight, dtype, kAny, kv_heads),
          static_cast<const int32_t*>(ids.data()), extent(ids, 0) / 2};
}

}  // namespace

std::optional<Op> norm(Reader& reader, Handle out, Handle x, Handle norm, Handle input_bias,
                       Handle residual, Handle sum, Handle skip) {
  const auto [input, dtype, rows, width] = leading(reader, "x", x);
  if (norm.is_none()) reader.reject("the norm is None");
  const NormArgs args{
      .dtype = dtype,
      .rows = rows,
      .width = width,
      .out = matrix(reader, "out", out, dtype, rows, width),
      .x = input,
      .norm = read_norm(reader, norm, dtype, width),
      .input_bias = optional_vector(reader, "input_bias", input_bias, dtype, width),
      .residual = optional_matrix(reader, "residual", residual, dtype, rows, width),
      .sum = optional_matrix(reader, "sum", sum, dtype, rows, width),
      .skip = optional_matrix(reader, "skip", skip, dtype, rows, width),
  };
  if (rows == 0 || width == 0) return {};
  return args;
}

std::optional<Op> scale(Reader& reader, Handle out, Handle x, Handle by, float factor,
                        Handle addend) {
  const auto [input, dtype, rows, width] = leading(reader, "x", x);
  const ScaleArgs args{
      .dtype = dtype,
      .rows = rows,
      .width = width,
      .out = matrix(reader, "out", out, dtype, rows, width),
      .x = input,
      .by = optional_matrix(reader, "by", by, dtype, rows, width),
      .factor = factor,
      .addend = optional_matrix(reader, "addend", addend, dtype, rows, width),
  };
  if (rows == 0 || width == 0) return {};
  return args;
}

std::optional<Op> attention(Reader& reader, Handle out, Handle q, Handle k, Handle v,
                            Handle keys_out, Handle sequences, int max_rows, Handle cache,
                            bool cache_aligned, bool cache_int8, Handle pages, bool per_token,
                            Handle q_norm, Handle k_norm, Handle v_norm, Handle rotary,
                            bool interleaved, Handle query_scale, Handle positions, bool causal,
                            int window, float scale, float soft_cap, Handle slopes, Handle bias,
                            Handle sinks, Handle gate) {
  const Tensor queries = reader.read("q", q);
  const DType dtype = queries.float_dtype();
  queries.expect(dtype, {kAny, kAny, kAny, kAny});
  const int tokens = extent(queries, 0), kv_heads = extent(queries, 1), group = extent(queries, 2);
  const int head_dim = extent(queries, 3);
  const int64_t heads = int64_t{kv_heads} * group;
  if (head_dim > kMaxHeadDim) {
    queries.reject("has a head size of " + std::to_string(head_dim) + ", and the limit is " +
                   std::to_string(kMaxHeadDim));
  }
  if (window < 0) reader.reject("window is " + std::to_string(window) + ", expected >= 0");
  if (!std::isfinite(scale)) reader.reject("scale is not finite");
  if (!std::isfinite(soft_cap) || soft_cap < 0) {
    reader.reject("soft_cap is " + std::to_string(soft_cap) + ", expected a finite value >= 0");
  }

  const bool appends = !(k.is_none() && v.is_none() && keys_out.is_none() && !cache.is_none());
  const auto read_heads = [&](const char* name, Handle value) {
    if (!appends) return Heads{};
    const Tensor tensor = reader.read(name, value).expect(dtype, {tokens, kv_heads, head_dim});
    return Heads{tensor.data(), tensor.stride(0), tensor.stride(1), 0};
  };
  const Tensor table =
      reader.read("sequences", sequences).expect(Element::kInt32, {kAny, 4}).expect_contiguous();

  AttentionArgs args{
      .dtype = dtype,
      .tokens = tokens,
      .kv_heads = kv_heads,
      .group = group,
      .head_dim = head_dim,
      .out = matrix(reader, "out", out, dtype, tokens, heads * head_dim),
      .q = {queries.data(), queries.stride(0), queries.stride(1), queries.stride(2)},
      .k = read_heads("k", k),
      .v = read_heads("v", v),
      .keys_out = optional_matrix(reader, "keys_out", keys_out, dtype, tokens,
                                  int64_t{kv_heads} * head_dim),
      .sequences = static_cast<const Sequence*>(table.data()),
      .sequence_count = extent(table, 0),
      .max_rows = max_rows,
      .cache = optional_vector<KvLayer>(reader, "cache", cache, Element::kInt64, 6),
      .cache_aligned = cache_aligned,
      .cache_int8 = cache_int8,
      .pages = nullptr,
      .pages_stride = 0,
      .per_token = per_token,
      .q_norm = read_head_norm(reader, q_norm, dtype, heads, head_dim),
      .k_norm = read_head_norm(reader, k_norm, dtype, kv_heads, head_dim),
      .v_norm = read_head_norm(reader, v_norm, dtype, kv_heads, head_dim),
      .rotary = {},
      .query_scale = read_query_scale(reader, query_scale, positions, tokens),
      .causal = causal,
      .window = window,
      .scale = scale,
      .soft_cap = soft_cap,
      .slopes = optional_vector<float>(reader, "slopes", slopes, Element::kFloat32, heads),
      .bias = read_bias(reader, bias, dtype, kv_heads, group),
      .sinks = optional_vector(reader, "sinks", sinks, dtype, heads),
      .gate = {},
  };
  if (!gate.is_none()) {
    const Tensor gates =
        reader.read("gate", gate).expect(dtype, {tokens, kv_heads, group, head_dim});
    args.gate = {gates.data(), gates.stride(0), gates.stride(1), gates.stride(2)};
  }
  if (cache_int8 && (cache.is_none() || per_token || !keys_out.is_none())) {
    reader.reject("cache_int8 needs a cache, and neither per_token nor keys_out");
  }
  if (per_token && pages.is_none()) reader.reject("per_token needs a page table");
  if (!pages.is_none()) {
    if (cache.is_none()) reader.reject("there is a page table but no cache");
    const Tensor ids = reader.read("pages", pages).expect(Element::kInt32, {table.size(0), kAny});
    args.pages = static_cast<const int32_t*>(ids.data());
    args.pages_stride = ids.stride(0);
  }
  if (!rotary.is_none()) {
    const Tensor angles =
        reader.read("rotary", rotary).expect(Element::kFloat32, {tokens, 2, kAny});
    angles.expect_contiguous();
    if (2 * angles.size(2) > head_dim) {
      angles.reject("turns " + std::to_string(2 * angles.size(2)) + " elements of a head of " +
                    std::to_string(head_dim));
    }
    args.rotary = {static_cast<const float*>(angles.data()), extent(angles, 2), interleaved};
  }
  if (tokens == 0 || heads == 0 || head_dim == 0 || table.size(0) == 0 || max_rows <= 0) return {};
  return args;
}

std::optional<Op> rotary_table(Reader& reader, Handle table, Handle positions, Handle frequencies,
                               float scale, Handle axes) {
  const Tensor angles =
      reader.read("table", table).expect(Element::kFloat32, {kAny, 2, kAny}).expect_contiguous();
  const int tokens = extent(angles, 0), pairs = extent(angles, 2);
  const RotaryTableArgs args{
      .tokens = tokens,
      .pairs = pairs,
      .table = static_cast<float*>(angles.data()),
      .positions =
          axes.is_none()
              ? dense<int64_t>(reader, "positions", positions, Element::kInt64, {tokens})
              : dense<int64_t>(reader, "positions", positions, Element::kInt64, {kAny, tokens}),
      .axes = optional_vector<int32_t>(reader, "axes", axes, Element::kInt32, pairs),
      .frequencies = dense<float>(reader, "frequencies", frequencies, Element::kFloat32, {pairs}),
      .scale = scale,
  };
  if (tokens == 0 || pairs == 0) return {};
  return args;
}

std::optional<Op> embed(Reader& reader, Handle out, Handle words, Handle word_ids, float scale,
                        Handle types, Handle type_ids, Handle positions, Handle position_ids) {
  const auto [output, dtype, tokens, width] = leading(reader, "out", out);
  EmbedArgs args{dtype, tokens, width, output, {}, {}, {}, scale};
  args.words = lookup(reader, "words", words, "word_ids", word_ids, dtype, tokens, width);
  if (!types.is_none()) {
    args.types = lookup(reader, "types", types, "type_ids", type_ids, dtype, tokens, width);
  }
  if (!positions.is_none()) {
    args.positions =
        lookup(reader, "positions", positions, "position_ids", position_ids, dtype, tokens, width);
  }
  if (tokens == 0 || width == 0) return {};
  return args;
}

std::optional<Op> advance(Reader& reader, Handle scores, Handle tokens, Handle positions,
                          Handle sequences, Handle lengths, Handle history, int step,
                          Handle stop_ids, int64_t pad_id) {
  const Tensor written = reader.read("history", history).expect(Element::kInt64, {kAny, kAny});
  const int batch = extent(written, 0);
  if (step < 0 || step >= written.size(1)) {
    written.reject("has no column " + std::to_string(step));
  }
  const Tensor stops = reader.read("stop_ids", stop_ids).expect(Element::kInt64, {kAny});
  AdvanceArgs args{
      .dtype = DType::kFloat32,
      .batch = batch,
      .vocabulary = 0,
      .scores = {},
      .tokens = dense<int64_t>(reader, "tokens", tokens, Element::kInt64, {batch}),
      .positions = dense<int64_t>(reader, "positions", positions, Element::kInt64, {batch}),
      .sequences = dense<Sequence>(reader, "sequences", sequences, Element::kInt32, {batch, 4}),
      .lengths = dense<int32_t>(reader, "lengths", lengths, Element::kInt32, {batch}),
      .history = static_cast<int64_t*>(written.data()),
      .history_stride = written.stride(0),
      .step = step,
      .stop_ids = static_cast<const int64_t*>(stops.data()),
      .stop_count = extent(stops, 0),
      .pad_id = pad_id,
  };
  if (!scores.is_none()) {
    const Leading input = leading(reader, "scores", scores);
    if (input.rows != batch || input.columns == 0) {
      reader.reject("scores needs " + std::to_string(batch) + " rows of at least one value");
    }
    args.dtype = input.dtype;
    args.vocabulary = input.columns;
    args.scores = input.matrix;
  }
  if (batch == 0) return {};
  return args;
}

std::optional<Op> delta_rule(Reader& reader, Handle out, Handle x, Handle q_conv, Handle k_conv,
                             Handle v_conv, Handle a_log, Handle dt_bias, Handle norm_weight,
                             float eps, Handle sequences, int max_rows, Handle states,
                             Handle slots) {
  const auto [input, dtype, tokens, columns] = leading(reader, "x", x);
  const Tensor keys = reader.read("k_conv", k_conv).expect(dtype, {kAny, kAny, kAny});
  const int key_heads = extent(keys, 0), key_dim = extent(keys, 1), width = extent(keys, 2);
  const Tensor values = reader.read("v_conv", v_conv).expect(dtype, {kAny, kAny, width});
  const int heads = extent(values, 0), value_dim = extent(values, 1);
  if (key_heads == 0 || heads == 0 || heads % key_heads != 0) {
    reader.reject(std::to_string(heads) + " value heads do not divide among " +
                  std::to_string(key_heads) + " key heads");
  }
  if (std::min(key_dim, value_dim) < 1 || std::max(key_dim, value_dim) > kMaxStateDim ||
      value_dim % kValueDimStep != 0) {
    reader.reject("a state is " + std::to_string(key_dim) + " by " + std::to_string(value_dim) +
                  ", expected sizes from 1 to " + std::to_string(kMaxStateDim) +
                  ", the second a multiple of " + std::to_string(kValueDimStep));
  }
  if (width < 1 || width > kMaxConvWidth) {
    keys.reject("has " + std::to_string(width) + " taps, expected 1 to " +
                std::to_string(kMaxConvWidth));
  }
  if (!(eps >= 0)) reader.reject("eps is " + std::to_string(eps) + ", expected >= 0");
  const int64_t key_size = int64_t{key_heads} * key_dim, value_size = int64_t{heads} * value_dim;
  if (const int64_t expected = 2 * (key_size + value_size + heads); columns != expected) {
    reader.reject("x has " + std::to_string(columns) + " columns, expected " +
                  std::to_string(expected) + " for q, k, v, z, b and a");
  }
  const Tensor table =
      reader.read("sequences", sequences).expect(Element::kInt32, {kAny, 4}).expect_contiguous();

  const auto from = [whole = input, bytes = size_of(dtype)](int64_t column) {
    return Matrix{static_cast<char*>(whole.data) + column * bytes, whole.stride};
  };
  const DeltaRuleArgs args{
      .dtype = dtype,
      .tokens = static_cast<int>(tokens),
      .key_heads = key_heads,
      .group = heads / key_heads,
      .key_dim = key_dim,
      .value_dim = value_dim,
      .conv_width = width,
      .out = matrix(reader, "out", out, dtype, tokens, value_size),
      .q = {input, dense<void>(reader, "q_conv", q_conv, dtype, {key_heads, key_dim, width})},
      .k = {from(key_size), keys.expect_contiguous().data()},
      .v = {from(2 * key_size), values.expect_contiguous().data()},
      .z = from(2 * key_size + value_size),
      .a = from(columns - heads),
      .b = from(columns - 2 * heads),
      .a_log = dense<void>(reader, "a_log", a_log, dtype, {heads}),
      .dt_bias = dense<void>(reader, "dt_bias", dt_bias, dtype, {heads}),
      .norm_weight = dense<void>(reader, "norm_weight", norm_weight, dtype, {value_dim}),
      .eps = eps,
      .sequences = static_cast<const Sequence*>(table.data()),
      .sequence_count = extent(table, 0),
      .max_rows = max_rows,
      .states = optional_vector<StateLayer>(reader, "states", states, Element::kInt64, 2),
      .slots = optional_vector<int32_t>(reader, "slots", slots, Element::kInt32, table.size(0)),
  };
  if (tokens == 0 || table.size(0) == 0 || max_rows <= 0) return {};
  return args;
}

std::optional<Op> sample(Reader& reader, Handle tokens, Handle logits, Handle draws, Handle edits,
                         Handle masks, Handle noise, int ties) {
  const Tensor picked = reader.read("tokens", tokens).expect(Element::kInt64, {kAny});
  const int count = extent(picked, 0);
  const Leading input = read_logits(reader, logits, count, !draws.is_none());
  if (ties < 0 || ties > static_cast<int>(Ties::kReport)) {
    reader.reject("ties is " + std::to_string(ties) + ", expected 0 to 2");
  }
  SampleArgs args{
      .dtype = input.dtype,
      .count = count,
      .vocabulary = static_cast<int>(input.columns),
      .tokens = static_cast<int64_t*>(picked.data()),
      .logits = input.matrix,
      .draws = nullptr,
      .edits = nullptr,
      .masks = {},
      .noise = optional_matrix(reader, "noise", noise, DType::kFloat32, count, input.columns),
      .ties = static_cast<Ties>(ties),
  };
  if (!draws.is_none()) {
    args.draws = dense<Draw>(reader, "draws", draws, Element::kInt64, {count, sizeof(Draw) / 8});
  }
  if (!edits.is_none()) {
    args.edits =
        dense<ScoreEdit>(reader, "edits", edits, Element::kInt32, {kAny, sizeof(ScoreEdit) / 4});
  }
  if (!masks.is_none()) {
    const Tensor words =
        reader.read("masks", masks).expect(Element::kInt32, {kAny, (input.columns + 31) / 32});
    args.masks = {words.data(), words.stride(0)};
  }
  if (count == 0) return {};
  return args;
}

std::optional<Op> logprobs(Reader& reader, Handle out, Handle top_ids, Handle logits, Handle rows,
                           Handle tokens) {
  const Tensor ids =
      reader.read("top_ids", top_ids).expect(Element::kInt64, {kAny, kAny}).expect_contiguous();
  const int count = extent(ids, 0), top = extent(ids, 1);
  const Leading input = read_logits(reader, logits, count, !rows.is_none());
  if (top > input.columns) {
    ids.reject("has " + std::to_string(top) + " columns, but the vocabulary has only " +
               std::to_string(input.columns));
  }
  const LogprobsArgs args{
      .dtype = input.dtype,
      .count = count,
      .vocabulary = static_cast<int>(input.columns),
      .top = top,
      .out = dense<float>(reader, "out", out, Element::kFloat32, {count, 1 + top}),
      .top_ids = static_cast<int64_t*>(ids.data()),
      .logits = input.matrix,
      .rows = optional_vector<int64_t>(reader, "rows", rows, Element::kInt64, count),
      .tokens = dense<int64_t>(reader, "tokens", tokens, Element::kInt64, {count}),
  };
  if (count == 0) return {};
  return args;
}

}  // namespace fastinf::arguments
