// Low-rank adapters, with a choice of adapter for each token. The result is the bias of the linear
// op that follows, so any weight and any epilogue can be adapted.
#pragma once

#include "ops/norm.h"

namespace fastinf {

inline constexpr int kLoraRankStep = 4;

// One pair of matrices, which adds scale * b @ a to some rows of a weight. Kernels trust it.
struct LoraTerm {
  const void *a, *b;  // contiguous [rank, depth] and [rows, rank]
  int32_t first_row, rows;
  int32_t first_rank;  // its place among the adapter's ranks: a multiple of kLoraRankStep
  int32_t rank;        // 0 for an unused entry
  float scale;
  int32_t is_float32;  // otherwise the two have the op's dtype
};

// out[t] = round(bias + the sum of scale * b @ (a @ norm(x[t]))), over the terms of t's adapter.
// The tables lie in device memory, so a recording serves any mix of adapters.
struct LoraArgs {
  DType dtype;
  int64_t tokens, rows, depth;
  Matrix out, x;
  Norm norm;
  const void* bias;       // optional, [rows]
  const LoraTerm* terms;  // [adapters, terms_each]
  int terms_each;
  int ranks;                // at least any term's first_rank + rank; a multiple of kLoraRankStep
  const int64_t* adapters;  // [tokens], trusted; adapter 0 for all where absent
};

}  // namespace fastinf
