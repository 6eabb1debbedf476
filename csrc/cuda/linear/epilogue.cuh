// What every linear kernel does with its fp32 products.
#pragma once

#include "cuda/primitives/number.cuh"
#include "ops/linear.h"

namespace fastinf::cuda {

FASTINF_DEVICE float sigmoid(float x) { return ptx::reciprocal(1 + ptx::exp2(-kLog2E * x)); }

template <int kSize>
FASTINF_DEVICE void activate(Activation activation, Floats<kSize>& values) {
  const auto map = [&](auto function) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = function(values[i]);
  };
  if (activation == Activation::kNone) return;
  if (activation == Activation::kRelu) return map([](float x) { return x < 0 ? 0.f : x; });
  if (activation == Activation::kGelu) {
    return map([](float x) { return 0.5f * x * (1 + erff(x * 0.70710678118654752f)); });
  }
  // The rest are x * sigmoid(a x + b x^3), as (1 + tanh(u)) / 2 is sigmoid(2 u).
  const bool tanh = activation == Activation::kGeluTanh;
  const float a = tanh ? 1.5957691216057308f : activation == Activation::kQuickGelu ? 1.702f : 1.f;
  const float b = tanh ? 1.5957691216057308f * 0.044715f : 0.f;
  map([=](float x) { return x * sigmoid(x * fmaf(b * x, x, a)); });
}

// The epilogue of `kSize` adjacent outputs. Constructing it starts its loads, so a kernel that is
// bound by latency does that early.
template <typename T, int kSize>
class Outputs {
 public:
  Outputs() = default;

  FASTINF_DEVICE Outputs(const Epilogue& epilogue, int64_t features, int64_t token, int feature)
      : bias_(load_optional<T, kSize>(epilogue.bias, token * epilogue.bias_stride + feature)),
        up_bias_(load_optional<T, kSize>(epilogue.gated ? epilogue.bias : nullptr,
                                         token * epilogue.bias_stride + features + feature)),
        residual_(load_optional<T, kSize>(epilogue.residual.data,
                                          token * epilogue.residual.stride + feature)) {}

  // `up` is the second half of a gated pair.
  FASTINF_DEVICE void store(const Epilogue& epilogue, T* out, Floats<kSize> products,
                            const Floats<kSize>& up) const {
#pragma unroll
    for (int i = 0; i < kSize; ++i) products[i] += bias_[i];
    activate(epilogue.activation, products);
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      products[i] = fmaf(products[i], epilogue.gated ? up[i] + up_bias_[i] : 1.f, residual_[i]);
    }
    Packed<T, kSize>::narrow(products).store(out);
  }

 private:
  Packed<T, kSize> bias_, up_bias_, residual_;
};

}  // namespace fastinf::cuda
