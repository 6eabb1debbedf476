// What mma and wgmma share.
//
// Every fragment is made of 8 x 8 tiles, in which lane l holds row l / 4, and columns 2 * (l % 4)
// and the next. For A the tiles go down and then across. For B a "row" is a column.
#pragma once

#ifdef __F16C__
#include <immintrin.h>
#endif

#include "ptx/interpreter/machine.h"

namespace ptx {

using Row = float[16];  // along k

inline void need_whole_warp(const Warp& w, u32 lanes) {
  if (lanes != kAll) w.fail(*Lanes{lanes}, "part of the warp is missing");
}

inline void widen_eight(const void* from, bool bf16, float* __restrict to) {
  const u16* bits = static_cast<const u16*>(from);
  if (bf16) {
    for (int n = 0; n < 8; ++n) to[n] = from_bf16(bits[n]);
    return;
  }
#ifdef __F16C__
  _mm256_storeu_ps(to, _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(from))));
#else
  for (int n = 0; n < 8; ++n) to[n] = from_f16(bits[n]);
#endif
}

// Widens the 16 rows of A from its registers.
void read_a(const Warp& w, const u32* operands, int depth, bool bf16, Row* a);

// d = a * b + c for 16 rows and 8 columns. `d` and `c` are four operands each, and a null `c` is 0.
void multiply(Warp& w, const u32* d, const Row* a, const Row* b, const u32* c, int depth);

}  // namespace ptx
