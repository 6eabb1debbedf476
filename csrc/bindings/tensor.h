// A torch tensor as the bindings see it, read through DLPack so that nothing links libtorch.
#pragma once

#include <pybind11/pybind11.h>

#include <initializer_list>
#include <string>

#include "ops/backend.h"

namespace fastinf {

// DLPack's (code, bits), as code * 256 + bits.
enum class Element {
  kInt8 = 8,
  kInt32 = 32,
  kInt64 = 64,
  kUInt8 = 1 * 256 + 8,
  kFloat16 = 2 * 256 + 16,
  kFloat32 = 2 * 256 + 32,
  kBFloat16 = 4 * 256 + 16,
};

struct DLTensor;

// Keeps the tensor's memory alive. Each check throws an error that names the op and the argument.
class Tensor {
 public:
  static constexpr int64_t kAny = -1;

  Tensor(const char* op, const char* name, pybind11::handle tensor, Device device);

  void* data() const;
  int dims() const;
  int64_t size(int dim) const;
  int64_t stride(int dim) const;  // 0 for a dimension of at most one element
  Element element() const;
  DType float_dtype() const;
  const pybind11::object& owner() const { return capsule_; }

  // The last dimension must also have stride 1.
  const Tensor& expect(Element element, std::initializer_list<int64_t> shape) const;
  const Tensor& expect(DType dtype, std::initializer_list<int64_t> shape) const;
  const Tensor& expect_contiguous() const;

  [[noreturn]] void reject(const std::string& problem) const;

 private:
  bool empty() const;
  std::string subject() const;

  const char* op_;
  const char* name_;
  pybind11::object capsule_;
  const DLTensor* view_;
};

}  // namespace fastinf
