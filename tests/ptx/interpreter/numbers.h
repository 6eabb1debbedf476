// Conversions between floating types, without branches so that loops over lanes are vectorised.
#pragma once

#include <bit>
#include <cstdint>

namespace ptx {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;

inline float as_float(u32 bits) { return std::bit_cast<float>(bits); }
inline u32 as_bits(float value) { return std::bit_cast<u32>(value); }

// Every NaN that a GPU computes is the canonical one, with all of its payload set.
inline float canonical(float x) { return x != x ? as_float(0x7fffffff) : x; }
inline double canonical(double x) { return x; }

inline float from_bf16(u32 bits) { return as_float(bits << 16); }
inline float from_f16(u32 bits) {
  const u32 wide = (bits & 0x7fff) << 13, normal = wide + (112 << 23);
  const u32 subnormal = as_bits(as_float(normal + (1 << 23)) - 0x1p-14f);
  const u32 magnitude = wide >= 31 << 23 ? wide | 0x7f800000 : wide < 1 << 23 ? subnormal : normal;
  return as_float(magnitude | (bits & 0x8000) << 16);
}

// Both round to nearest even.
inline u32 to_bf16(float x) {
  return x != x ? 0x7fff : (as_bits(x) + 0x7fff + (as_bits(x) >> 16 & 1)) >> 16;
}
inline u32 to_f16(float x) {
  const u32 wide = as_bits(x) & 0x7fffffff;
  const u32 normal = (wide - (112 << 23) + 0xfff + (wide >> 13 & 1)) >> 13;
  const u32 subnormal = as_bits(as_float(wide) + 0.5f) - as_bits(0.5f);
  const u32 magnitude = wide >= 0x477ff000 ? 0x7c00 : wide < 113 << 23 ? subnormal : normal;
  return x != x ? 0x7fff : magnitude | (as_bits(x) >> 16 & 0x8000);
}

}  // namespace ptx
