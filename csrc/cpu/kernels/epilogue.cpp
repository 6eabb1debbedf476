// Bias, activation, gate and residual: for our own fp32 products, and for those of torch's BLAS.
#include "cpu/kernels/functions.h"
#include "cpu/kernels/linear.h"
#include "cpu/threads.h"

namespace fastinf::cpu::FASTINF_ISA {
namespace {

template <Activation kActivation>
FASTINF_INLINE Vec activate(Vec x) {
  switch (kActivation) {
    case Activation::kNone:
      break;
    case Activation::kRelu:
      return max(Vec{}, x);
    case Activation::kGelu:
      return x * normal_cdf(x);
    case Activation::kGeluTanh:  // (1 + tanh u) / 2 is sigmoid 2u
      return x * sigmoid(x * polynomial(x * x, 0.0713548163f, 1.59576912f));
    case Activation::kQuickGelu:
      return x * sigmoid(1.702f * x);
    case Activation::kSilu:
      return x * sigmoid(x);
  }
  return x;
}

template <typename T, Activation kActivation>
FASTINF_FLATTEN [[gnu::noinline]] void finish_rows(Matrix output, int64_t features,
                                                   const Epilogue& epilogue,
                                                   const Products& products) {
  const int64_t first = products.first_feature, whole = products.features / kLanes * kLanes;
  const Matrix biases{const_cast<void*>(epilogue.bias), epilogue.bias_stride};
  const bool gated = epilogue.gated;
  const auto for_rows = [&](int64_t begin, int64_t end, int lanes) {
    for (int64_t row = 0; row < products.tokens; ++row) {
      T* out = row_of<T>(output, products.first_token + row);
      const T* bias = row_of<T>(biases, products.first_token + row);
      const T* residual = row_of<T>(epilogue.residual, products.first_token + row);
      const float* values = products.values + row * products.stride;
      const float* multiplied = products.multiplied + row * products.stride;
      for (int64_t i = begin; i < end; i += kLanes) {
        Vec y = load(values + i);
        if (bias) y += load(bias + first + i, lanes);
        y = activate<kActivation>(y);
        if (gated) {
          const Vec factor = load(multiplied + i);
          y *= bias ? factor + load(bias + features + first + i, lanes) : factor;
        }
        if (residual) y += load(residual + first + i, lanes);
        store(out + first + i, y, lanes);
      }
    }
  };
  // The ragged ends make calls, which would cost the other vectors their constants' registers.
  for_rows(0, whole, kLanes);
  if (whole < products.features) for_rows(whole, whole + 1, products.features - whole);
}

template <typename T>
void finish_rows(Matrix output, int64_t features, const Epilogue& epilogue,
                 const Products& products) {
  constexpr int kActivations = static_cast<int>(Activation::kSilu) + 1;
  with_count<kActivations>(static_cast<int>(epilogue.activation) + 1, [&]<int kNumber>() {
    finish_rows<T, static_cast<Activation>(kNumber - 1)>(output, features, epilogue, products);
  });
}

}  // namespace

void finish(const LinearArgs& args, const Products& products) {
  with_dtype(args.dtype, [&]<typename T>() {
    finish_rows<T>(args.out, args.features, args.epilogue, products);
  });
}

void epilogue(const EpilogueArgs& args) {
  constexpr int64_t kPiece = 512;
  with_dtype(args.dtype, [&]<typename T>() {
    parallel_rows(args.tokens, args.features, [&](int64_t token) {
      const T* row = row_of<T>(args.products, token);
      alignas(kCacheLine) float values[kPiece], multiplied[kPiece];
      for (int64_t first = 0; first < args.features; first += kPiece) {
        const int64_t count = min(kPiece, args.features - first);
        widen_row(values, row + first, count);
        if (args.epilogue.gated) widen_row(multiplied, row + args.features + first, count);
        finish_rows<T>(args.out, args.features, args.epilogue,
                       {token, 1, first, count, values, multiplied, 0});
      }
    });
  });
}

}  // namespace fastinf::cpu::FASTINF_ISA
