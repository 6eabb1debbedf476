// The linear op: a kernel for a few tokens, one for many, and the epilogue that ends both.
#pragma once

#include "cpu/kernels/storage.h"
#include "ops/backend.h"

namespace fastinf::cpu::FASTINF_ISA {

// With more tokens than this, the GEMM's panels are full enough to win.
inline constexpr int kMaxGemvTokens = kLanes == 16 ? 16 : 3 * kLanes / 2;

ScratchSize gemv_scratch(const LinearArgs& args);
void gemv(const LinearArgs& args, void* scratch);

ScratchSize gemm_scratch(const LinearArgs& args);
void gemm(const LinearArgs& args, void* scratch);

// The fp32 products of some tokens and features. Rows are readable to the end of their last vector.
struct Products {
  int64_t first_token, tokens, first_feature, features;
  const float* values;      // [tokens, stride]
  const float* multiplied;  // the same for the second half of a gated pair
  int64_t stride;
};

// Applies the epilogue, and writes that part of the output.
void finish(const LinearArgs& args, const Products& products);

void epilogue(const EpilogueArgs& args);

}  // namespace fastinf::cpu::FASTINF_ISA
