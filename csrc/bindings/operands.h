// Checked readers for the kinds of operand that ops have in common.
#pragma once

#include <vector>

#include "bindings/tensor.h"

namespace fastinf {

// Reads the tensors of one call, and holds their memory.
class Reader {
 public:
  Reader(const char* op, Device device) : op_(op), device_(device) {}

  Tensor read(const char* name, pybind11::handle tensor) {
    Tensor result(op_, name, tensor, device_);
    owners_.push_back(result.owner());
    return result;
  }

  [[noreturn]] void reject(const std::string& problem) const {
    throw pybind11::value_error(std::string(op_) + ": " + problem);
  }

  const std::vector<pybind11::object>& owners() const { return owners_; }

 private:
  const char* op_;
  Device device_;
  std::vector<pybind11::object> owners_;
};

namespace arguments {

using Handle = pybind11::handle;

inline constexpr int64_t kAny = Tensor::kAny;

// Kernels count along one dimension in 32 bits, with room to round up to a tile.
inline constexpr int64_t kMaxExtent = int64_t{1} << 30;

// The input that gives an op its dtype and sizes.
struct Leading {
  Matrix matrix;
  DType dtype;
  int64_t rows, columns;
};

struct SizedWeight {
  Weight weight;
  int64_t rows;
};

int extent(const Tensor& tensor, int dim);

Leading leading(Reader& reader, const char* name, Handle value);

Matrix matrix(Reader& reader, const char* name, Handle value, DType dtype, int64_t rows,
              int64_t columns);

Matrix optional_matrix(Reader& reader, const char* name, Handle value, DType dtype, int64_t rows,
                       int64_t columns);

// `value` is None or an ops.Norm, which is a tuple.
Norm read_norm(Reader& reader, Handle value, DType dtype, std::initializer_list<int64_t> shape);
inline Norm read_norm(Reader& reader, Handle value, DType dtype, int64_t width) {
  return read_norm(reader, value, dtype, {width});
}

// `value` is a tensor, or a tuple of codes, scales, the depth and the encoding's name.
SizedWeight read_weight(Reader& reader, const char* name, Handle value, DType dtype, int64_t rows,
                        int64_t depth);

Activation read_activation(const Reader& reader, Handle value);

int64_t output_features(const Reader& reader, int64_t products, bool gated);

Epilogue read_epilogue(Reader& reader, Handle bias, Handle activation, bool gated, Handle residual,
                       DType dtype, int64_t tokens, int64_t features);

Lookup lookup(Reader& reader, const char* name, Handle table, const char* ids_name, Handle ids,
              DType dtype, int64_t tokens, int64_t width);

template <typename T, typename Type>
T* dense(Reader& reader, const char* name, Handle value, Type type,
         std::initializer_list<int64_t> shape) {
  return static_cast<T*>(reader.read(name, value).expect(type, shape).expect_contiguous().data());
}

template <typename T = void, typename Type>
const T* optional_vector(Reader& reader, const char* name, Handle value, Type type, int64_t size) {
  return value.is_none() ? nullptr : dense<T>(reader, name, value, type, {size});
}

}  // namespace arguments
}  // namespace fastinf
