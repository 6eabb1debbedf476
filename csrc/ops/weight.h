// A matrix of weights: plain, or quantised row by row. Both back ends read the same bytes.
#pragma once

#include "ops/types.h"

namespace fastinf {

// Rows of codes are padded to whole groups, and start on a 16-byte boundary. Padding means nothing.
inline constexpr int kGroupColumns = 32;

// fastinf's quantiser makes kInt8 and kInt4. The rest hold the codes that other tools have chosen.
enum class Encoding {
  kPlain,        // elements of the op's dtype
  kInt8,         // weight = scale * code, with a code from -127 to 127 and a float for each row
  kInt4,         // weight = scale * code + offset, with a code from 0 to 15 and a `GroupScale`
  kInt8Grouped,  // weight = scale * code, with a code from -128 to 127 and a Float16 for each group
  kInt4Fp16,     // as kInt4, but the two numbers of a `GroupScale` are Float16
  kMxfp4,        // as kInt4, but with kMxfp4Levels[code] in the code's place
};

constexpr bool has_nibbles(Encoding encoding) {
  return encoding == Encoding::kInt4 || encoding == Encoding::kInt4Fp16 ||
         encoding == Encoding::kMxfp4;
}

// Code 0 stands for `offset`, so the zero point, -offset / scale, need not be a whole number.
struct alignas(4) GroupScale {
  BFloat16 scale, offset;
};

// Twice the E2M1 number that each code spells, plus 12, so that none is negative.
inline constexpr uint8_t kMxfp4Levels[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                             12, 11, 10, 9,  8,  6,  4,  0};

// A 32-bit word holds the int4 codes of eight adjacent columns. Even columns lie in its lower half
// and odd ones in its upper, so that one mask leaves two neighbours as a pair of 16-bit numbers.
constexpr int int4_shift(int column) { return column % 8 / 2 * 4 + column % 2 * 16; }

// For codes, `stride` counts bytes.
struct Weight : Matrix {
  Encoding encoding = Encoding::kPlain;
  // Contiguous: float [rows], GroupScale [rows, groups], or Float16 [rows, groups] with the groups
  // padded to an even number.
  const void* scales = nullptr;
};

inline constexpr float kMaxQuantizedMagnitude = 0x1p126f;  // above it, scale * code could overflow

// Chooses the kInt8 or kInt4 codes and scales of `x`, on the CPU only. A row with a value that is
// too large or not finite gets NaN as its first scale or offset, and nothing else.
struct QuantizeArgs {
  DType dtype;
  int64_t rows, depth;
  Weight out;
  Matrix x;
};

// out = round(weight), for a weight that is not plain.
struct DequantizeArgs {
  DType dtype;
  int64_t rows, depth;
  Matrix out;
  Weight weight;
};

}  // namespace fastinf
