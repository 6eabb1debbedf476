// Products of narrow integers that lie side by side in the 32-bit lanes of a vector.
#pragma once

#include "cpu/kernels/storage.h"

namespace fastinf::cpu::FASTINF_ISA {

using Pairs = int16_t __attribute__((vector_size(4 * kLanes)));

// Rows of codes are kept as words of type float, which are only ever moved.
template <typename Vector>
FASTINF_INLINE Vector load_as(const void* from) {
  Vector value;
  __builtin_memcpy(&value, from, sizeof(value));
  return value;
}

template <typename Vector>
FASTINF_INLINE void store_as(void* to, Vector value) {
  __builtin_memcpy(to, &value, sizeof(value));
}

FASTINF_INLINE Ints splat_word(const float* from) { return Ints{} + load_as<int32_t>(from); }

// To nearest, ties to even, for magnitudes under 2^22.
FASTINF_INLINE Ints round_to_ints(Vec x) {
  constexpr float kShift = 0x1.8p23f;
  return as<Ints>(as<Bits>(x + kShift) - as<uint32_t>(kShift));
}

// The bits of |x|, which order as the values do, with NaN above infinity.
FASTINF_INLINE Ints magnitude_bits(Vec x) { return as<Ints>(abs(x)); }

// Two int8 for each lane.
FASTINF_INLINE Pairs load_pairs(const void* from) {
#if FASTINF_AVX512
  return as<Pairs>(_mm512_cvtepi8_epi16(load_as<__m256i>(from)));
#elif FASTINF_AVX2
  return as<Pairs>(_mm256_cvtepi8_epi16(load_as<__m128i>(from)));
#elif FASTINF_NEON
  return vmovl_s8(load_as<int8x8_t>(from));
#elif FASTINF_SSE2
  const __m128i bytes = _mm_cvtsi64_si128(load_as<int64_t>(from));
  return as<Pairs>(_mm_unpacklo_epi8(bytes, bytes)) >> 8;
#else
  using TwoBytes = int8_t __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(load_as<TwoBytes>(from), Pairs);
#endif
}

// Each lane is the sum of its two products.
FASTINF_INLINE Ints dot_pairs(Pairs a, Pairs b) {
#if FASTINF_AVX512
  return as<Ints>(_mm512_madd_epi16(as<__m512i>(a), as<__m512i>(b)));
#elif FASTINF_AVX2
  return as<Ints>(_mm256_madd_epi16(as<__m256i>(a), as<__m256i>(b)));
#elif FASTINF_NEON
  return vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
#elif FASTINF_SSE2
  return as<Ints>(_mm_madd_epi16(as<__m128i>(a), as<__m128i>(b)));
#else
  const auto low = [](Pairs x) { return as<Ints>(as<Bits>(x) << 16) >> 16; };
  return low(a) * low(b) + (as<Ints>(a) >> 16) * (as<Ints>(b) >> 16);
#endif
}

// sum + dot_pairs(a, b), but a product may go to any lane.
FASTINF_INLINE Ints add_dot(Ints sum, Pairs a, Pairs b) {
#if FASTINF_NEON
  return vmlal_high_s16(vmlal_s16(sum, vget_low_s16(a), vget_low_s16(b)), a, b);
#elif FASTINF_AVX512 && FASTINF_BYTE_DOTS
  return in_register(
      as<Ints>(_mm512_dpwssd_epi32(as<__m512i>(sum), as<__m512i>(a), as<__m512i>(b))));
#elif FASTINF_AVX2 && FASTINF_BYTE_DOTS
  return in_register(
      as<Ints>(_mm256_dpwssd_avx_epi32(as<__m256i>(sum), as<__m256i>(a), as<__m256i>(b))));
#else
  return in_register(sum + dot_pairs(a, b));
#endif
}

// sum + dot_pairs(a, b), where every lane of `a` is the pair at `word`.
FASTINF_INLINE Ints add_dot(Ints sum, const float* word, Pairs b) {
#if FASTINF_NEON
  const int16x4_t a = load_as<int16x4_t>(word);
  sum = vmlal_lane_s16(sum, vmovn_s32(as<Ints>(b)), a, 0);
  return vmlal_lane_s16(sum, vshrn_n_s32(as<Ints>(b), 16), a, 1);
#else
  return add_dot(sum, as<Pairs>(splat_word(word)), b);
#endif
}

// Each half of a lane is the sum of its two products: of bytes from 0 to 127 with signed bytes.
FASTINF_INLINE Pairs dot_bytes(Ints nibbles, Ints bytes) {
#if FASTINF_AVX512
  return as<Pairs>(_mm512_maddubs_epi16(as<__m512i>(nibbles), as<__m512i>(bytes)));
#elif FASTINF_AVX2
  return as<Pairs>(_mm256_maddubs_epi16(as<__m256i>(nibbles), as<__m256i>(bytes)));
#elif FASTINF_NEON
  const int8x16_t a = as<int8x16_t>(nibbles), b = as<int8x16_t>(bytes);
  return vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
#else
  using Unsigned = uint16_t __attribute__((vector_size(4 * kLanes)));
  const Pairs a = as<Pairs>(nibbles), even = as<Pairs>(as<Unsigned>(bytes) << 8) >> 8;
  return (a & 255) * even + (a >> 8) * (as<Pairs>(bytes) >> 8);
#endif
}

FASTINF_INLINE Ints add_halves(Pairs x) {
#if FASTINF_NEON
  return vpaddlq_s16(x);
#else
  return dot_pairs(x, Pairs{} + 1);
#endif
}

// Replaces each byte, which is below 16, with that entry of the table.
FASTINF_INLINE Ints look_up_bytes(const uint8_t (&table)[16], Ints bytes) {
#if FASTINF_AVX512
  const __m512i tables = _mm512_maskz_broadcast_i32x4(0xffff, load_as<__m128i>(table));
  return as<Ints>(_mm512_shuffle_epi8(tables, as<__m512i>(bytes)));
#elif FASTINF_AVX2
  const __m256i tables = _mm256_broadcastsi128_si256(load_as<__m128i>(table));
  return as<Ints>(_mm256_shuffle_epi8(tables, as<__m256i>(bytes)));
#elif FASTINF_NEON
  return as<Ints>(vqtbl1q_u8(load_as<uint8x16_t>(table), as<uint8x16_t>(bytes)));
#else
  uint8_t entries[sizeof(bytes)];
  store_as(entries, bytes);
  for (uint8_t& entry : entries) entry = table[entry];
  return load_as<Ints>(entries);
#endif
}

// Reads a pair of float16 for every four lanes, which get it twice.
FASTINF_INLINE Vec load_float16_pairs(const char* from) {
#if FASTINF_AVX512
  const __m256i wide = _mm256_cvtepu32_epi64(load_as<__m128i>(from));
  const auto twice = _mm256_shuffle_epi32(wide, 0xa0);
#elif FASTINF_AVX2
  const __m128i words = _mm_cvtsi64_si128(load_as<int64_t>(from));
  const auto twice = _mm_unpacklo_epi32(words, words);
#else
  const auto twice = [&]<int... I>(std::integer_sequence<int, I...>) {
    return Shorts{load_as<uint16_t>(from + I / 4 * 4 + I % 2 * 2)...};
  }(LaneSequence{});
#endif
  return Format<Float16>::widen(as<Shorts>(twice));
}

// Reads a pair of bfloat16 for every four lanes, and gives each of them the one at `kIndex`.
template <int kIndex>
FASTINF_INLINE Vec load_spread(const char* from) {
  // The bytes that a lane takes: two zeros, then its number.
  [[maybe_unused]] constexpr Ints kBytes =
      0x01008080 + (kLaneIndex / 4 * 4 + 2 * kIndex) * 0x01010000;
#if FASTINF_AVX512
  const __m512i words = _mm512_maskz_broadcast_i32x4(0xffff, load_as<__m128i>(from));
  return as<Vec>(_mm512_shuffle_epi8(words, as<__m512i>(kBytes)));
#elif FASTINF_AVX2
  const __m256i words = _mm256_set1_epi64x(load_as<int64_t>(from));
  return as<Vec>(_mm256_shuffle_epi8(words, as<__m256i>(kBytes)));
#else
  const Bits words = [&]<int... I>(std::integer_sequence<int, I...>) {
    return Bits{load_as<uint32_t>(from + I / 4 * 4)...};
  }(LaneSequence{});
  return as<Vec>(kIndex == 0 ? words << 16 : words & 0xffff0000);
#endif
}

}  // namespace fastinf::cpu::FASTINF_ISA
