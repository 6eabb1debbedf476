// Transcendental functions to a few fp32 ulps. NaN gives NaN. The polynomials are minimax fits.
#pragma once

#include "cpu/kernels/vec.h"

namespace fastinf::cpu::FASTINF_ISA {

// The coefficients start at the highest power.
template <typename... Floats>
FASTINF_INLINE Vec polynomial(Vec x, float first, Floats... others) {
  Vec sum = splat(first);
  ((sum = fma(sum, x, splat(others))), ...);
  return sum;
}

// e^x for x <= 0, which is all that a stable formula needs. Subnormal results become zero.
FASTINF_INLINE Vec exp_negative(Vec x) {
  // x = n ln 2 + r. Adding 1.5 * 2^23 leaves the integer n + 127 in the low bits.
  constexpr float kShift = 0x1.8p23f + 127;
  const Vec shifted = fma(x, splat(1.44269504f), splat(kShift));
  const Vec n = shifted - kShift;
  const Vec r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
  const Vec exp_r = polynomial(r, 0.00138145743f, 0.00836873986f, 0.041668389f, 0.166665211f,
                               0.49999994f, 1.f, 1.f);
  return x < -87.f ? Vec{} : exp_r * as<Vec>(as<Bits>(shifted) << 23);
}

FASTINF_INLINE float exp_negative(float x) { return exp_negative(splat(x))[0]; }

FASTINF_INLINE Vec sigmoid(Vec x) {
  const Vec e = exp_negative(-abs(x));
  return (x < 0 ? e : splat(1)) / (1 + e);
}

FASTINF_INLINE Vec tanh(Vec x) {
  const Vec square = x * x;
  const Vec series = polynomial(square, -0.0057049091f, 0.0206390209f, -0.0537396967f, 0.133314416f,
                                -0.333332807f);
  const Vec e = exp_negative(-2 * abs(x));
  const Vec far = (1 - e) / (1 + e);
  return abs(x) < 0.625f ? fma(series * square, x, x) : x < 0 ? -far : far;
}

// (1 + erf(x / sqrt 2)) / 2, by way of the tail, which keeps its precision for negative x.
FASTINF_INLINE Vec normal_cdf(Vec x) {
  const Vec t = 1 / fma(abs(x), splat(0.3125f), splat(1));
  const Vec ratio = t * polynomial(t, 0.0285133086f, -0.105593607f, 0.0847168565f, 0.0504581705f,
                                   0.0740667358f, 0.119918175f, 0.123134457f, 0.124785915f);
  const Vec tail = ratio * exp_negative(-0.5f * x * x);
  return x < 0 ? tail : 1 - tail;
}

}  // namespace fastinf::cpu::FASTINF_ISA
