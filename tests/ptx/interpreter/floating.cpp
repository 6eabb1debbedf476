// Arithmetic on floating-point numbers.
#include "ptx/interpreter/lanewise.h"

namespace ptx {
namespace {

inline float flush(float x) { return std::abs(x) < 0x1p-126f ? std::copysign(0.0f, x) : x; }

// In a rough launch, moves each result by up to `immediate` units in the last place, unless it is
// a power of two.
void run_approximately(Warp& w, const Instruction& i, u32 lanes) {
  i.inner(w, i, lanes);
  if (!w.block.launch.rough) return;
  for (const u32 lane : Lanes{lanes}) {
    u32& bits = w.at(i.operands[0])[lane];
    const u32 noise = (bits * 0x9e3779b1 >> 16) % (2 * i.immediate + 1) - i.immediate;
    if (std::isnormal(as_float(bits)) && bits << 9) bits += noise;
  }
}

// `ulps` is the error that the ISA allows.
template <typename F>
bool approximate(Decoder& d, int ulps, F function) {
  map(d, function);
  d.instruction.immediate = ulps;
  return d.finish(run_approximately);
}

bool decode_approximation(Decoder& d) {
  if (d.take("ftz")) {
    if (d.is("ex2"))
      return approximate(d, 2, [](float a) { return canonical(flush(std::exp2(a))); });
    if (d.is("rcp"))
      return approximate(d, 1, [](float a) { return canonical(flush(1 / flush(a))); });
    return d.is("rsqrt") && approximate(d, 1, [](float a) {
             return canonical(float(1 / std::sqrt(double{flush(a)})));
           });
  }
  return d.is("ex2") && approximate(d, 2, [](float a) { return canonical(std::exp2(a)); });
}

template <typename T>
bool floating(Decoder& d) {
  if (d.is("add")) return map(d, [](T a, T b) { return canonical(a + b); });
  if (d.is("sub")) return map(d, [](T a, T b) { return canonical(a - b); });
  if (d.is("mul")) return map(d, [](T a, T b) { return canonical(a * b); });
  if (d.is("fma")) return map(d, [](T a, T b, T c) { return canonical(std::fma(a, b, c)); });
  if (d.is("div")) {
    d.ignore({"full"});
    return map(d, [](T a, T b) { return canonical(a / b); });
  }
  if (d.is("neg")) return map(d, [](T a) { return canonical(-a); });
  if (d.is("abs")) return map(d, [](T a) { return canonical(std::abs(a)); });
  if (d.is("copysign")) return map(d, [](T a, T b) { return std::copysign(b, a); });
  if constexpr (std::is_same_v<T, float>) {
    if (d.is("setp")) return compare<T>(d);
    // A NaN loses to a number, and -0 is less than +0.
    if (d.is("min")) {
      return map(d, [](T a, T b) {
        return canonical(a == b ? as_float(as_bits(a) | as_bits(b)) : (a < b) | (b != b) ? a : b);
      });
    }
    if (d.is("max")) {
      return map(d, [](T a, T b) {
        return canonical(a == b ? as_float(as_bits(a) & as_bits(b)) : (a > b) | (b != b) ? a : b);
      });
    }
    if (d.take("approx")) return decode_approximation(d);
    if (d.is("rcp")) return map(d, [](T a) { return canonical(1 / a); });
    if (d.is("sqrt")) return map(d, [](T a) { return canonical(std::sqrt(a)); });
  }
  return false;
}

// a * b + c rounded to odd, so that rounding it again to 16 bits is as if it were rounded once.
// The product of two 16-bit numbers is exact.
inline float fma_to_odd(float a, float b, float c) {
  const float product = a * b, sum = std::fma(a, b, c), part = sum - product;
  const float error = (product - (sum - part)) + (c - part);
  const u32 bits = as_bits(sum), too_large = (as_bits(error) ^ bits) >> 31;
  return as_float((std::abs(error) > 0) & (sum != 0) ? (bits - too_large) | 1 : bits);
}

template <float kWiden(u32), u32 kNarrow(float)>
bool fma_pair(Decoder& d) {
  return d.take("rn") && map(d, [](u32 a, u32 b, u32 c) {
           return kNarrow(fma_to_odd(kWiden(a), kWiden(b), kWiden(c))) |
                  kNarrow(fma_to_odd(kWiden(a >> 16), kWiden(b >> 16), kWiden(c >> 16))) << 16;
         });
}

}  // namespace

bool decode_floating(Decoder& d, Type type) {
  if (type.kind == Type::kFloat) return type.bits == 64 ? floating<double>(d) : floating<float>(d);
  if (!d.is("fma") || !type.pair) return false;
  return type.kind == Type::kHalf ? fma_pair<from_f16, to_f16>(d) : fma_pair<from_bf16, to_bf16>(d);
}

}  // namespace ptx
