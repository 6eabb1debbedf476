// cvt.
#include "ptx/interpreter/lanewise.h"

namespace ptx {
namespace {

// Between integers. D and S are the types of their cells.
template <typename D, typename S>
bool resize(Decoder& d, Type to, Type from) {
  const auto mask = [](Type t) { return ~u64{0} >> (64 - t.bits); };
  const auto sign = [](Type t) { return u64{t.kind == Type::kSigned} << (t.bits - 1); };
  // Keep the narrower type's bits, and extend them as its sign says.
  const Type narrow = to.bits <= from.bits ? to : from;
  if (to.bits > from.bits && to.bits < 32 && to.kind != from.kind) return false;
  return map(d, [](S a, D mask, D sign) -> D { return ((D(a) & mask) ^ sign) - sign; },
             {mask(narrow), sign(narrow)});
}

}  // namespace

bool decode_conversion(Decoder& d) {
  if (!d.is("cvt")) return false;
  const Type to = d.take_type(), from = d.take_type();
  if (to.is_integer() && from.is_integer()) {
    const bool wide = d[1][0].bytes == 8 || from.bits == 64;
    if (d[0][0].bytes == 8)
      return wide ? resize<u64, u64>(d, to, from) : resize<u64, u32>(d, to, from);
    return wide ? resize<u32, u64>(d, to, from) : resize<u32, u32>(d, to, from);
  }
  if (to.is(Type::kFloat, 32)) {
    if (from.kind == Type::kHalf) return map(d, [](u32 a) { return canonical(from_f16(a)); });
    if (from.kind == Type::kBfloat) return map(d, [](u32 a) { return from_bf16(a); });
    if (from.is(Type::kFloat, 64)) return map(d, [](double a) { return float(a); });
    if (from.is(Type::kSigned, 16)) return map(d, [](int16_t a) { return float(a); });
    if (from.is(Type::kUnsigned, 16)) return map(d, [](u16 a) { return float(a); });
    if (from.is(Type::kSigned, 32)) return map(d, [](int32_t a) { return float(a); });
    if (from.is(Type::kUnsigned, 32)) return map(d, [](u32 a) { return float(a); });
    if (from.is(Type::kSigned, 64)) return map(d, [](int64_t a) { return float(a); });
    if (from.is(Type::kUnsigned, 64)) return map(d, [](u64 a) { return float(a); });
    if (d.take("rni")) return map(d, [](float a) { return canonical(std::nearbyint(a)); });
    if (d.take("rzi")) return map(d, [](float a) { return canonical(std::trunc(a)); });
    if (d.take("sat")) return map(d, [](float a) { return a > 1 ? 1.0f : a > 0 ? a : 0.0f; });
  }
  if (to.is(Type::kFloat, 64) && from.is(Type::kFloat, 32))
    return map(d, [](float a) { return double(a); });
  if (to.is(Type::kFloat, 64) && from.is(Type::kFloat, 64) && d.take("rni"))
    return map(d, [](double a) { return std::nearbyint(a); });
  if (!from.is(Type::kFloat, 32)) return false;
  if (to.is(Type::kSigned, 32) && d.take("rzi")) {  // it saturates, and NaN gives 0
    return map(d, [](float a) -> int32_t {
      return a != a ? 0 : std::clamp<double>(a, INT32_MIN, INT32_MAX);
    });
  }
  if (!d.take("rn")) return false;
  // The first source of a pair goes to the upper half.
  if (to.kind == Type::kHalf && to.pair)
    return map(d, [](float a, float b) { return to_f16(a) << 16 | to_f16(b); });
  if (to.kind == Type::kBfloat && to.pair)
    return map(d, [](float a, float b) { return to_bf16(a) << 16 | to_bf16(b); });
  if (to.kind == Type::kHalf) return map(d, [](float a) { return to_f16(a); });
  return to.kind == Type::kBfloat && map(d, [](float a) { return to_bf16(a); });
}

}  // namespace ptx
