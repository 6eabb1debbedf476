#pragma once

#include "ops/norm.h"
#include "ops/weight.h"

namespace fastinf {

enum class Activation { kNone, kRelu, kGelu, kGeluTanh, kQuickGelu, kSilu };

// What turns the fp32 products y of one token into its `features` outputs, with one rounding:
//   plain: out[n] = activation(y[n] + bias[n]) + residual[n]
//   gated: out[n] = activation(y[n] + bias[n]) * (y[m] + bias[m]) + residual[n], m = features + n
struct Epilogue {
  const void* bias = nullptr;  // optional
  Activation activation = Activation::kNone;
  bool gated = false;
  Matrix residual;          // optional; may be the very same matrix as the output
  int64_t bias_stride = 0;  // unless it is 0, each token has a bias of its own, as from lora.h
};

// out = epilogue(norm(x) @ weight^T), with `weight` as [features or 2 * features, depth].
// A back end may round a quantised weight, and its group's scale, to the dtype. With such a weight,
// the CPU may also round norm(x) to integers with shared scales: 8 bits in each group, or for 8-bit
// codes perhaps 16 bits.
struct LinearArgs {
  DType dtype;
  int64_t tokens, features, depth;
  Matrix out, x;
  Weight weight;
  Norm norm;
  Epilogue epilogue;
};

// out = epilogue(products), for products that torch's BLAS made. Unless the epilogue is gated,
// `out` may be the very same matrix as `products`.
struct EpilogueArgs {
  DType dtype;
  int64_t tokens, features;
  Matrix out, products;
  Epilogue epilogue;
};

}  // namespace fastinf
