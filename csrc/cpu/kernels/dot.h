// The register tile of the GEMV and of decode attention.
//
// The depth lies across the lanes, so both operands are read as they are stored.
#pragma once

#include "cpu/kernels/vec.h"

namespace fastinf::cpu::FASTINF_ISA {

// totals[t][s] = add(totals[t][s], token(t), weight(s)). The smaller side stays in registers; the
// other passes by.
template <typename Total, int kTokens, int kStreams, typename Token, typename Weight, typename Add>
FASTINF_INLINE void dot_step(Total (&totals)[kTokens][kStreams], const Token& token,
                             const Weight& weight, const Add& add) {
  constexpr bool kHoldsWeights = kStreams <= kTokens;
  constexpr int kHeld = min(kStreams, kTokens), kPassing = max(kStreams, kTokens);
  decltype(token(0)) held[kHeld];
  FASTINF_UNROLL
  for (int h = 0; h < kHeld; ++h) held[h] = in_register(kHoldsWeights ? weight(h) : token(h));
  FASTINF_UNROLL
  for (int p = 0; p < kPassing; ++p) {
    auto passing = kHoldsWeights ? token(p) : weight(p);
    if constexpr (kHeld > 1) passing = in_register(passing);
    FASTINF_UNROLL
    for (int h = 0; h < kHeld; ++h) {
      Total& total = kHoldsWeights ? totals[p][h] : totals[h][p];
      total = add(total, held[h], passing);
    }
  }
}

template <int kTokens, int kStreams, typename Token, typename Weight>
FASTINF_INLINE void dot_step(Vec (&totals)[kTokens][kStreams], const Token& token,
                             const Weight& weight) {
  dot_step(totals, token, weight, [](Vec total, Vec a, Vec b) { return fma(a, b, total); });
}

}  // namespace fastinf::cpu::FASTINF_ISA
