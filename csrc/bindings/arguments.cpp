#include "bindings/arguments.h"

#include <cmath>
#include <utility>

namespace py = pybind11;

namespace fastinf::arguments {
namespace {

constexpr int64_t kAny = Tensor::kAny;

// Kernels count along one dimension in 32 bits, with room to round up to a tile.
constexpr int64_t kMaxExtent = int64_t{1} << 30;

int extent(const Tensor& tensor, int dim) {
  if (tensor.size(dim) > kMaxExtent) {
    tensor.reject("has " + std::to_string(tensor.size(dim)) + " elements in dimension " +
                  std::to_string(dim) + ", and the limit is 2^30");
  }
  return static_cast<int>(tensor.size(dim));
}

// The input that gives an op its dtype and sizes.
struct Leading {
  Matrix matrix;
  DType dtype;
  int64_t rows, columns;
};

Leading leading(Reader& reader, const char* name, Handle value) {
  const Tensor tensor = reader.read(name, value);
  const DType dtype = tensor.float_dtype();
  tensor.expect(dtype, {kAny, kAny});
  return {{tensor.data(), tensor.stride(0)}, dtype, extent(tensor, 0), extent(tensor, 1)};
}

Matrix matrix(Reader& reader, const char* name, Handle value, DType dtype, int64_t rows,
              int64_t columns) {
  const Tensor tensor = reader.read(name, value).expect(dtype, {rows, columns});
  return {tensor.data(), tensor.stride(0)};
}

Matrix optional_matrix(Reader& reader, const char* name, Handle value, DType dtype, int64_t rows,
                       int64_t columns) {
  return value.is_none() ? Matrix{} : matrix(reader, name, value, dtype, rows, columns);
}

template <typename T, typename Type>
T* dense(Reader& reader, const char* name, Handle value, Type type,
         std::initializer_list<int64_t> shape) {
  return static_cast<T*>(reader.read(name, value).expect(type, shape).expect_contiguous().data());
}

template <typename T = void, typename Type>
const T* optional_vector(Reader& reader, const char* name, Handle value, Type type, int64_t size) {
  return value.is_none() ? nullptr : dense<T>(reader, name, value, type, {size});
}

template <typename Enum>
Enum choice(const Reader& reader, const char* name, Handle value,
            std::initializer_list<std::pair<std::string_view, Enum>> options) {
  if (py::isinstance<py::str>(value)) {
    const auto text = value.cast<std::string_view>();
    for (const auto& [label, option] : options) {
      if (label == text) return option;
    }
  }
  std::string labels;
  for (const auto& option : options) labels.append(labels.empty() ? "" : ", ").append(option.first);
  reader.reject(std::string(name) + " is " + std::string(py::repr(value)) + ", expected one of " +
                labels);
}

// `value` is None or an ops.Norm, which is a tuple.
Norm read_norm(Reader& reader, Handle value, DType dtype, int64_t width) {
  if (value.is_none()) return {};
  if (!py::isinstance<py::tuple>(value) || py::len(value) != 4) {
    throw py::type_error("a norm must be a fastinf.ops.Norm, found " +
                         std::string(Py_TYPE(value.ptr())->tp_name));
  }
  const auto fields = py::reinterpret_borrow<py::tuple>(value);
  const Norm norm{
      .kind = choice<NormKind>(reader, "the norm's kind", fields[0],
                               {{"layer", NormKind::kLayer},
                                {"rms", NormKind::kRms},
                                {"rms_offset", NormKind::kRmsOffset}}),
      .eps = py::float_(fields[3]),
      .weight = optional_vector(reader, "the norm's weight", fields[1], dtype, width),
      .bias = optional_vector(reader, "the norm's bias", fields[2], dtype, width),
  };
  if (!(norm.eps >= 0)) reader.reject("eps is " + std::to_string(norm.eps) + ", expected >= 0");
  if (norm.bias && norm.kind != NormKind::kLayer) reader.reject("only a layer norm has a bias");
  return norm;
}

struct SizedWeight {
  Weight weight;
  int64_t rows;
};

// `value` is a tensor, or a tuple of codes, scales and the depth.
SizedWeight read_weight(Reader& reader, const char* name, Handle value, DType dtype, int64_t rows,
                        int64_t depth) {
  if (!py::isinstance<py::tuple>(value) || py::len(value) != 3) {
    const Tensor plain = reader.read(name, value).expect(dtype, {rows, depth});
    return {{{plain.data(), plain.stride(0)}}, extent(plain, 0)};
  }
  const auto fields = py::reinterpret_borrow<py::tuple>(value);
  const Tensor codes = reader.read(name, fields[0]);
  if (!py::int_(depth).equal(fields[2])) {
    codes.reject("has " + std::string(py::repr(fields[2])) + " columns, expected " +
                 std::to_string(depth));
  }
  const bool int4 = codes.element() == Element::kUInt8;
  const int64_t groups = (depth + kGroupColumns - 1) / kGroupColumns;
  codes.expect(int4 ? Element::kUInt8 : Element::kInt8,
               {rows, groups * kGroupColumns / (int4 ? 2 : 1)});
  rows = extent(codes, 0);
  const void* scales =
      int4 ? dense<void>(reader, "scales", fields[1], Element::kBFloat16, {rows, groups, 2})
           : dense<void>(reader, "scales", fields[1], Element::kFloat32, {rows});
  const bool aligned = (reinterpret_cast<uintptr_t>(codes.data()) | codes.stride(0)) % 16 == 0 &&
                       reinterpret_cast<uintptr_t>(scales) % 4 == 0;
  if (!aligned && rows > 0 && depth > 0) {
    codes.reject("needs rows of codes that start on 16-byte boundaries, and scales on 4-byte ones");
  }
  return {{{codes.data(), codes.stride(0)}, int4 ? Encoding::kInt4 : Encoding::kInt8, scales},
          rows};
}

Activation read_activation(const Reader& reader, Handle value) {
  if (value.is_none()) return Activation::kNone;
  return choice<Activation>(reader, "activation", value,
                            {{"relu", Activation::kRelu},
                             {"gelu", Activation::kGelu},
                             {"gelu_tanh", Activation::kGeluTanh},
                             {"quick_gelu", Activation::kQuickGelu},
                             {"silu", Activation::kSilu}});
}

int64_t output_features(const Reader& reader, int64_t products, bool gated) {
  if (gated && products % 2 != 0) {
    reader.reject("a gated pair needs an even number of weight rows, found " +
                  std::to_string(products));
  }
  return gated ? products / 2 : products;
}

Epilogue read_epilogue(Reader& reader, Handle bias, Handle activation, bool gated, Handle residual,
                       DType dtype, int64_t tokens, int64_t features) {
  return {
      .bias = optional_vector(reader, "bias", bias, dtype, gated ? 2 * features : features),
      .activation = read_activation(reader, activation),
      .gated = gated,
      .residual = optional_matrix(reader, "residual", residual, dtype, tokens, features),
  };
}

Lookup lookup(Reader& reader, const char* name, Handle table, const char* ids_name, Handle ids,
              DType dtype, int64_t tokens, int64_t width) {
  const auto [weight, rows] =
      read_weight(reader, name, table, dtype, ids.is_none() ? tokens : kAny, width);
  if (weight.encoding == Encoding::kInt4) reader.reject(std::string(name) + " cannot be int4");
  return {weight, rows, optional_vector<int64_t>(reader, ids_name, ids, Element::kInt64, tokens)};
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

std::optional<Op> attention(Reader& reader, Handle out, Handle q, Handle k, Handle v,
                            Handle keys_out, Handle sequences, int max_rows, Handle cache,
                            bool cache_aligned, Handle pages, Handle q_norm, Handle k_norm,
                            Handle rotary, bool interleaved, bool causal, int window, float scale,
                            float soft_cap, Handle slopes) {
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

  const auto read_heads = [&](const char* name, Handle value) {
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
      .pages = nullptr,
      .pages_stride = 0,
      .q_norm = read_norm(reader, q_norm, dtype, head_dim),
      .k_norm = read_norm(reader, k_norm, dtype, head_dim),
      .rotary = {},
      .causal = causal,
      .window = window,
      .scale = scale,
      .soft_cap = soft_cap,
      .slopes = optional_vector<float>(reader, "slopes", slopes, Element::kFloat32, heads),
  };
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
                               float scale) {
  const Tensor angles =
      reader.read("table", table).expect(Element::kFloat32, {kAny, 2, kAny}).expect_contiguous();
  const int tokens = extent(angles, 0), pairs = extent(angles, 2);
  const RotaryTableArgs args{
      .tokens = tokens,
      .pairs = pairs,
      .table = static_cast<float*>(angles.data()),
      .positions = dense<int64_t>(reader, "positions", positions, Element::kInt64, {tokens}),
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

std::optional<Op> dequantize(Reader& reader, Handle out, Handle weight) {
  const auto [output, dtype, rows, depth] = leading(reader, "out", out);
  const Weight codes = read_weight(reader, "weight", weight, dtype, rows, depth).weight;
  if (codes.encoding == Encoding::kPlain) reader.reject("weight is not quantised");
  if (rows == 0 || depth == 0) return {};
  return DequantizeArgs{dtype, rows, depth, output, codes};
}

std::optional<Op> experts(Reader& reader, Handle out, Handle x, Handle logits, Handle into,
                          Handle down, int top_k, bool renormalize, Handle activation,
                          Handle shared, Handle shared_gate, Handle residual) {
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
      .shared = optional_matrix(reader, "shared", shared, dtype, tokens, hidden),
      .shared_gate = optional_matrix(reader, "shared_gate", shared_gate, dtype, tokens, 1),
      .residual = optional_matrix(reader, "residual", residual, dtype, tokens, hidden),
  };
  if (tokens == 0 || hidden == 0) return {};
  return args;
}

}  // namespace fastinf::arguments
