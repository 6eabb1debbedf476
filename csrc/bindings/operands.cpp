#include "bindings/operands.h"

#include <string_view>
#include <utility>

namespace py = pybind11;

namespace fastinf::arguments {
namespace {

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

const void* read_scales(Reader& reader, Handle value, Encoding encoding, int64_t rows,
                        int64_t groups) {
  const auto read = [&](Element element, std::initializer_list<int64_t> shape) {
    return dense<void>(reader, "scales", value, element, shape);
  };
  if (encoding == Encoding::kInt8) return read(Element::kFloat32, {rows});
  if (!has_nibbles(encoding)) return read(Element::kFloat16, {rows, groups + groups % 2});
  return read(encoding == Encoding::kInt4Fp16 ? Element::kFloat16 : Element::kBFloat16,
              {rows, groups, 2});
}

}  // namespace

int extent(const Tensor& tensor, int dim) {
  if (tensor.size(dim) > kMaxExtent) {
    tensor.reject("has " + std::to_string(tensor.size(dim)) + " elements in dimension " +
                  std::to_string(dim) + ", and the limit is 2^30");
  }
  return static_cast<int>(tensor.size(dim));
}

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

Norm read_norm(Reader& reader, Handle value, DType dtype, std::initializer_list<int64_t> shape) {
  if (value.is_none()) return {};
  if (!py::isinstance<py::tuple>(value) || py::len(value) != 4) {
    throw py::type_error("a norm must be a fastinf.ops.Norm, found " +
                         std::string(Py_TYPE(value.ptr())->tp_name));
  }
  const auto fields = py::reinterpret_borrow<py::tuple>(value);
  const auto parameter = [&](const char* name, Handle tensor) {
    return tensor.is_none() ? nullptr : dense<void>(reader, name, tensor, dtype, shape);
  };
  const Norm norm{
      .kind = choice<NormKind>(reader, "the norm's kind", fields[0],
                               {{"layer", NormKind::kLayer},
                                {"rms", NormKind::kRms},
                                {"rms_fp32", NormKind::kRmsFp32},
                                {"rms_offset", NormKind::kRmsOffset}}),
      .eps = py::float_(fields[3]),
      .weight = parameter("the norm's weight", fields[1]),
      .bias = parameter("the norm's bias", fields[2]),
  };
  if (!(norm.eps >= 0)) reader.reject("eps is " + std::to_string(norm.eps) + ", expected >= 0");
  if (norm.bias && norm.kind != NormKind::kLayer) reader.reject("only a layer norm has a bias");
  return norm;
}

SizedWeight read_weight(Reader& reader, const char* name, Handle value, DType dtype, int64_t rows,
                        int64_t depth) {
  if (!py::isinstance<py::tuple>(value) || py::len(value) != 4) {
    const Tensor plain = reader.read(name, value).expect(dtype, {rows, depth});
    return {{{plain.data(), plain.stride(0)}}, extent(plain, 0)};
  }
  const auto fields = py::reinterpret_borrow<py::tuple>(value);
  const Tensor codes = reader.read(name, fields[0]);
  if (!py::int_(depth).equal(fields[2])) {
    codes.reject("has " + std::string(py::repr(fields[2])) + " columns, expected " +
                 std::to_string(depth));
  }
  const auto encoding = choice<Encoding>(reader, "the encoding", fields[3],
                                         {{"int8", Encoding::kInt8},
                                          {"int4", Encoding::kInt4},
                                          {"int8_grouped", Encoding::kInt8Grouped},
                                          {"int4_fp16", Encoding::kInt4Fp16},
                                          {"mxfp4", Encoding::kMxfp4}});
  const bool nibbles = has_nibbles(encoding);
  const int64_t groups = (depth + kGroupColumns - 1) / kGroupColumns;
  codes.expect(nibbles ? Element::kUInt8 : Element::kInt8,
               {rows, groups * kGroupColumns / (nibbles ? 2 : 1)});
  rows = extent(codes, 0);
  const void* scales = read_scales(reader, fields[1], encoding, rows, groups);
  const bool aligned = (reinterpret_cast<uintptr_t>(codes.data()) | codes.stride(0)) % 16 == 0 &&
                       reinterpret_cast<uintptr_t>(scales) % 4 == 0;
  if (!aligned && rows > 0 && depth > 0) {
    codes.reject("needs rows of codes that start on 16-byte boundaries, and scales on 4-byte ones");
  }
  return {{{codes.data(), codes.stride(0)}, encoding, scales}, rows};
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
  const int64_t rows = gated ? 2 * features : features;
  const Matrix biases =
      !bias.is_none() && reader.read("bias", bias).dims() == 2
          ? matrix(reader, "bias", bias, dtype, tokens, rows)
          : Matrix{const_cast<void*>(optional_vector(reader, "bias", bias, dtype, rows))};
  return {
      .bias = biases.data,
      .activation = read_activation(reader, activation),
      .gated = gated,
      .residual = optional_matrix(reader, "residual", residual, dtype, tokens, features),
      .bias_stride = biases.stride,
  };
}

Lookup lookup(Reader& reader, const char* name, Handle table, const char* ids_name, Handle ids,
              DType dtype, int64_t tokens, int64_t width) {
  const auto [weight, rows] =
      read_weight(reader, name, table, dtype, ids.is_none() ? tokens : kAny, width);
  return {weight, rows, optional_vector<int64_t>(reader, ids_name, ids, Element::kInt64, tokens)};
}

}  // namespace fastinf::arguments
