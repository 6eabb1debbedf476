// The linear op: the kernels for a few tokens and for many, and the epilogue that ends them all.
//
// A kernel first packs the normalised tokens into scratch, and then multiplies. gemv.h and gemm.h
// say how that work is cut up. plain.cpp, bfloat16.cpp, int8.cpp, int8_bytes.h and int4.cpp each
// hold one arithmetic, as a type with
//   words(columns)   the 32-bit words that so many columns of a token take: a multiple of 16
//   kEncodes         whether those are anything but fp32, and if so `encode`, which makes them
// and with the register tiles that those two headers ask for.
#pragma once

#include "cpu/kernels/norm.h"
#include "cpu/kernels/weights.h"
#include "ops/backend.h"

namespace fastinf::cpu::FASTINF_ISA {

// Tokens are packed and multiplied at most this many at a time, so that the scratch stays in cache.
inline constexpr int64_t kMaxPackedTokens = 512;
inline constexpr int kMaxGemvTokens = 16;

// A product's tasks: `m_blocks` of tokens times `n_blocks` of features. No sum depends on this.
struct Partition {
  int m_blocks;
  int features;  // in each of the `n_blocks`
  int64_t n_blocks;
};

struct LinearKernel {
  int pack_tokens;  // for each call of `pack`
  int64_t (*scratch_bytes)(const LinearArgs&);
  void (*pack)(const LinearArgs&, void* scratch, int index);
  Partition (*partition)(const LinearArgs&, int threads);
  void (*multiply)(const LinearArgs&, const void* scratch, const Partition&, int64_t task);
};

struct LinearKernels {
  int max_gemv_tokens;  // with more, the GEMM's panels are full enough to win
  LinearKernel gemv, gemm;
};

#if FASTINF_BFLOAT_DOTS
extern const LinearKernels kBfloat16Kernels;
#endif

const LinearKernels& plain_kernels(DType dtype);
const LinearKernels& int8_kernels(Encoding encoding);
const LinearKernels& int4_kernels(Encoding encoding);

// A range of tokens, and which matrix multiplies them where the weight is a stack of experts.
struct Segment {
  int64_t first_token, tokens, matrix;
};

// The scratch bytes for segments of up to `args.tokens` each, with about `together` tokens packed
// at a time.
int64_t segments_scratch(LinearArgs args, int64_t together);

// As many segments as fit the scratch share one parallel loop to pack and one to multiply.
void multiply_segments(const LinearArgs& args, const Segment* segments, int count, void* scratch,
                       int64_t scratch_bytes);

ScratchSize linear_scratch(const LinearArgs& args);
void linear(const LinearArgs& args, const Launch& launch);

inline int sides_of(const LinearArgs& args) { return args.epilogue.gated ? 2 : 1; }

// Writes some columns of a normalised token as the words of `Arithmetic`.
template <typename Arithmetic, int kMaxColumns, typename T>
FASTINF_INLINE void pack_columns(float* words, const T* token, const Norm& norm,
                                 Statistics statistics, int64_t first, int64_t columns) {
  if constexpr (Arithmetic::kEncodes) {
    alignas(kCacheLine) float values[kMaxColumns];
    normalise_columns(values, token, norm, statistics, first, columns);
    for (int i = round_up(columns, kLanes); i % Arithmetic::kStep != 0; i += kLanes) {
      store(values + i, Vec{});
    }
    Arithmetic::encode(words, values, columns);
  } else {
    normalise_columns(words, token, norm, statistics, first, columns);
  }
}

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
