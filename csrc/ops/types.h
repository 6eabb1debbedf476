// The vocabulary of the argument structs. Strides count elements. An absent operand is null.
#pragma once

#include <cstdint>

namespace fastinf {

enum class DType { kFloat32, kFloat16, kBFloat16 };

// Storage only: each back end brings its own conversions.
struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

constexpr int64_t size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

// Calls `body.operator()<T>()` with the storage type of `dtype`.
template <typename Body>
decltype(auto) with_dtype(DType dtype, Body&& body) {
  if (dtype == DType::kFloat16) return body.template operator()<Float16>();
  if (dtype == DType::kBFloat16) return body.template operator()<BFloat16>();
  return body.template operator()<float>();
}

// Rows of adjacent elements, aligned to one element and no more.
struct Matrix {
  void* data = nullptr;
  int64_t stride = 0;
};

}  // namespace fastinf
