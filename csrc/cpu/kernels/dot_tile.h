// The GEMM's register tile on dot products, where a word holds several columns.
//
// A step takes two words of each token and of each weight row. Arm's matrix instructions multiply
// two tokens by two rows, and want the two words of each side by side. So for them both operands
// are *zipped* as they are packed, and the sums are unzipped at the end of a KC block.
#pragma once

#include "cpu/kernels/dot_products.h"
#include "cpu/kernels/gemm.h"

namespace fastinf::cpu::FASTINF_ISA {

#if FASTINF_MATRIX_DOTS
inline constexpr bool kZips = true;
#else
inline constexpr bool kZips = false;
#endif

// The place of word k in a weight row of the GEMM's buffer.
constexpr int word_place(int k) { return kZips ? k / 2 * 4 + k % 2 : k; }

// Stores a vector of such a row's words, from a multiple of `kLanes` on.
FASTINF_INLINE void store_words(float* row, int k, Ints words) {
  if constexpr (!kZips) return store_as(row + k, words);
  using Doubles = int64_t __attribute__((vector_size(sizeof(Ints))));
  FASTINF_UNROLL
  for (int i = 0; i < kLanes / 2; ++i) store_as(row + 2 * k + 4 * i, as<Doubles>(words)[i]);
}

// Adds the products of the first two words of `weights`, [kNR, kWeightStride], and of `panel`.
template <typename Dot, int kHalves>
FASTINF_INLINE void multiply_two_words(typename Dot::Sum (&sums)[kNR][kHalves],
                                       const float* weights, const PanelRow* panel) {
  if constexpr (kZips) {
    FASTINF_UNROLL
    for (int r = 0; r < kNR; ++r) {
      const Ints rows = load_as<Ints>(weights + r / 2 * 2 * kWeightStride);
      FASTINF_UNROLL
      for (int h = 0; h < kHalves; ++h) {
        sums[r][h] = Dot::add_matrix(sums[r][h], as<Ints>(panel[r % 2][h]), rows);
      }
    }
  } else {
    multiply_word<Dot>(sums, weights, kWeightStride, panel[0]);
    multiply_word<Dot>(sums, weights + 1, kWeightStride, panel[1]);
  }
}

// For the sums at [r][h], the factor that both of the first two words of `panel` hold.
FASTINF_INLINE Vec token_factor(const PanelRow* panel, int r, int h) {
  return panel[kZips ? r % 2 : 0][h];
}

// For the sums at [r], the factor that the weight rows hold at `word`.
FASTINF_INLINE Vec row_factor(const float* word, int r) {
  const auto of = [&](int row) { return splat(word[row_place(row, kZips)]); };
  if constexpr (!kZips) return of(r);
  return kLaneIndex & 1 ? of(r | 1) : of(r & ~1);
}

// The sums of weight row r, with a token in each lane.
template <int kHalves>
FASTINF_INLINE Vec row_sums(const Vec (&sums)[kNR][kHalves], int r, int h) {
  if constexpr (!kZips) return sums[r][h];
  const Vec first = sums[r / 2 * 2][h], second = sums[r / 2 * 2 + 1][h];
  return r % 2 ? odd_lanes(first, second) : even_lanes(first, second);
}

}  // namespace fastinf::cpu::FASTINF_ISA
