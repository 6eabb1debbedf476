// Conversions and special functions, with the GPU's treatment of NaN and subnormals.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>

namespace fastinf::emulator {

#ifdef __aarch64__
using Half = __fp16;
#else
using Half = _Float16;
#endif

inline constexpr uint16_t kCanonicalNan = 0x7fff;

// Free of branches, so that loops over it vectorise.
inline float widen_f16(uint32_t bits) {
  const uint32_t magnitude = bits & 0x7fff;
  const uint32_t normal = (magnitude << 13) + (112 << 23) + (magnitude >= 0x7c00) * (112 << 23);
  const auto subnormal = std::bit_cast<uint32_t>(static_cast<int>(magnitude) * 0x1p-24f);
  const uint32_t is_subnormal = -static_cast<uint32_t>(magnitude < 0x400);
  return std::bit_cast<float>((subnormal & is_subnormal) | (normal & ~is_subnormal) |
                              (bits & 0x8000) << 16);
}

inline float widen_bf16(uint32_t bits) { return std::bit_cast<float>(bits << 16); }

inline uint16_t round_to_f16(float value) {
  if (std::isnan(value)) return kCanonicalNan;
  const Half rounded = value;
  return __builtin_bit_cast(uint16_t, rounded);
}

inline uint16_t round_to_bf16(float value) {
  if (std::isnan(value)) return kCanonicalNan;
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// For 16-bit operands, whose product is exact. Rounded to odd, the sum still shows which side of a
// tie it lies on, so that rounding it again to 16 bits is as if it had been rounded once.
inline float fma_to_odd(double a, double b, double c) {
  const double product = a * b, sum = product + c, part = sum - product;
  const float near = static_cast<float>(sum);
  const double rest = (sum - near) + ((product - (sum - part)) + (c - part));
  if (rest == 0 || !std::isfinite(near) || std::bit_cast<uint32_t>(near) % 2) return near;
  return std::nextafter(near, rest > 0 ? INFINITY : -INFINITY);
}

template <auto kWiden, auto kRound>
uint32_t fma_halves(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](int shift) {
    const auto widen = [&](uint32_t pair) { return kWiden(pair >> shift & 0xffff); };
    return uint32_t{kRound(fma_to_odd(widen(a), widen(b), widen(c)))} << shift;
  };
  return half(0) | half(16);
}

inline float flush_subnormal(float value) {
  return std::abs(value) < std::numeric_limits<float>::min() ? std::copysign(0.0f, value) : value;
}

inline void sincos_pi(float x, float& sine, float& cosine) {
  const double angle = std::numbers::pi * std::remainder(static_cast<double>(x), 2.0);
  sine = std::sin(angle);
  cosine = std::cos(angle);
}

}  // namespace fastinf::emulator
