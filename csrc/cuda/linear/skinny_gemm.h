// The sizes of a skinny GEMM's block, on which dispatch and the kernel must agree.
#pragma once

#include <algorithm>

#include "ops/weight.h"

namespace fastinf::cuda {

// The weight rows of one warp, in both GEMMs.
inline constexpr int kBandRows = 32;

inline constexpr int kSkinnyWarps = 8, kSkinnyMaxRows = kSkinnyWarps * kBandRows;
inline constexpr int kSkinnyMaxTokens = 64, kSkinnyMaxStages = 6;

// The most tokens whose norm a block can take on and still keep up with memory.
constexpr int skinny_norm_tokens(Encoding encoding) {
  return encoding == Encoding::kMxfp4 ? 0 : has_nibbles(encoding) ? 8 : 16;
}

// The blocks that an SM's registers hold: two, but for the kernels that would then spill.
constexpr int skinny_resident_blocks(int arch, Encoding encoding, int tokens) {
  return tokens > 32 && (encoding != Encoding::kPlain || arch < 80 || arch >= 100) ? 1 : 2;
}

// The columns that a warp takes in one stage: 64 bytes of each row.
constexpr int skinny_slice_depth(Encoding encoding) {
  return encoding == Encoding::kPlain ? 32 : has_nibbles(encoding) ? 128 : 64;
}

// A stage's weights, with their scales.
constexpr int skinny_weight_bytes(Encoding encoding) {
  const bool grouped = encoding != Encoding::kPlain && encoding != Encoding::kInt8;
  return kSkinnyWarps * kBandRows * (grouped ? 80 : 64);
}

// Those and its inputs, in a block of `rows` weight rows.
constexpr int skinny_stage_bytes(Encoding encoding, int tokens, int rows) {
  const int depth = kSkinnyMaxRows / rows * skinny_slice_depth(encoding);
  return skinny_weight_bytes(encoding) + tokens * depth * 2;
}

// The norm's statistics and a flag come first. The warps' sums take the ring's place at the end.
inline constexpr int kSkinnyHeaderBytes = 256;

constexpr int skinny_shared_bytes(Encoding encoding, int tokens, int rows, int stages) {
  const int sums = kSkinnyWarps * tokens * (kBandRows + 4) * sizeof(float);
  return kSkinnyHeaderBytes + std::max(stages * skinny_stage_bytes(encoding, tokens, rows), sums);
}

}  // namespace fastinf::cuda
