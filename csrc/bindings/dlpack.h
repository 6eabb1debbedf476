// The layouts that DLPack 1.3 fixes, as far as the bindings read them.
#pragma once

#include <cstdint>

namespace fastinf {

// The start of a "dltensor" capsule.
struct DLTensor {
  void* data;
  int32_t device_type, device_index;
  int32_t dims;
  uint8_t code, bits;
  uint16_t lanes;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t byte_offset;
};

// The "dlpack_exchange_api" capsule of a tensor class.
struct DLPackExchangeApi {
  uint32_t major, minor;
  const DLPackExchangeApi* previous;
  void *allocate, *from_object, *to_object;
  // Describes a tensor without owning it. If not zero, the result means that an exception is set.
  int (*view)(void* object, DLTensor* out);
};

}  // namespace fastinf
