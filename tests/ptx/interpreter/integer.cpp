// Arithmetic and logic on integers.
#include "ptx/interpreter/lanewise.h"

namespace ptx {
namespace {

// Those that do not depend on the sign. 16-bit values ignore the top of their cells.
template <typename T>
bool bitwise(Decoder& d) {
  if (d.is("add")) return map(d, [](T a, T b) { return a + b; });
  if (d.is("sub")) return map(d, [](T a, T b) { return a - b; });
  if (d.is("neg")) return map(d, [](T a) { return -a; });
  if (d.is("not")) return map(d, [](T a) { return ~a; });
  if (d.is("and")) return map(d, [](T a, T b) { return a & b; });
  if (d.is("or")) return map(d, [](T a, T b) { return a | b; });
  if (d.is("xor")) return map(d, [](T a, T b) { return a ^ b; });
  if (d.is("shl"))
    return map(d,
               [](T a, u32 n) { return (a << (n & (8 * sizeof(T) - 1))) & -T(n < 8 * sizeof(T)); });
  if (d.is("mul") && d.take("lo")) return map(d, [](T a, T b) { return a * b; });
  if (d.is("mad") && d.take("lo")) return map(d, [](T a, T b, T c) { return a * b + c; });
  return false;
}

template <typename T, typename Wide>
bool integer(Decoder& d) {
  constexpr u32 kBits = 8 * sizeof(T);
  constexpr bool kSigned = std::is_signed_v<T>;
  if (d.is("setp")) return compare<T>(d);
  if (d.is("min")) return map(d, [](T a, T b) { return a < b ? a : b; });
  if (d.is("max")) return map(d, [](T a, T b) { return a > b ? a : b; });
  if (d.is("abs")) return map(d, [](T a) -> T { return a > 0 ? a : -a; });
  if (d.is("shr")) {
    return map(d, [](T a, u32 n) -> T {
      return (a >> std::min(n, kBits - 1)) & -T(kSigned || n < kBits);
    });
  }
  // Dividing by zero gives an unspecified value, and no fault.
  if (d.is("div"))
    return map(d, [](T a, T b) -> T { return !b ? -1 : kSigned && b == T(-1) ? -a : a / b; });
  if (d.is("rem"))
    return map(d, [](T a, T b) -> T { return !b ? -1 : kSigned && b == T(-1) ? 0 : a % b; });
  if (d.is("mul") && d.take("hi"))
    return map(d, [](T a, T b) -> T { return Wide(a) * b >> kBits; });
  if constexpr (kBits < 64) {
    if (d.is("mul") && d.take("wide")) return map(d, [](T a, T b) -> Wide { return Wide(a) * b; });
    if (d.is("mad") && d.take("wide"))
      return map(d, [](T a, T b, Wide c) -> Wide { return Wide(a) * b + c; });
  }
  if (d.is("bfe")) {
    return map(d, [](T a, u32 from, u32 length) -> T {
      from &= 255, length &= 255;
      const bool sign = kSigned && length && (a >> std::min(from + length - 1, kBits - 1) & 1);
      const u32 inside = from < kBits ? std::min(length, kBits - from) : 0;
      const u64 mask = inside == 64 ? ~u64{0} : (u64{1} << inside) - 1;
      return (u64(a) >> (from & 63) & mask) | (sign ? ~mask : 0);
    });
  }
  return bitwise<std::conditional_t<kBits == 64, u64, u32>>(d);
}

// Those that only .b32 has.
bool word(Decoder& d) {
  if (d.is("popc")) return map(d, [](u32 a) { return std::popcount(a); });
  if (d.is("clz")) return map(d, [](u32 a) { return std::countl_zero(a); });
  if (d.is("lop3")) {
    return map(d, [](u32 a, u32 b, u32 c, u32 table) {
      u32 result = 0;
#pragma GCC unroll 8
      for (int n = 0; n < 8; ++n) {
        result |= -(table >> n & 1) & (n & 4 ? a : ~a) & (n & 2 ? b : ~b) & (n & 1 ? c : ~c);
      }
      return result;
    });
  }
  if (d.is("prmt")) {  // the top bit of a digit spreads the byte's sign
    return map(d, [](u32 a, u32 b, u32 selector) {
      u32 result = 0;
#pragma GCC unroll 4
      for (int n = 0; n < 4; ++n) {
        const u32 digit = selector >> 4 * n, byte = (digit & 4 ? b : a) >> 8 * (digit & 3) & 255;
        result |= (digit & 8 ? (byte >> 7) * 255 : byte) << 8 * n;
      }
      return result;
    });
  }
  if (d.is("bfi")) {
    return map(d, [](u32 field, u32 base, u32 from, u32 length) -> u32 {
      from = std::min(from & 255, 32u);
      const u64 mask = ((u64{1} << std::min(length & 255, 32u)) - 1) << from;
      return (base & ~mask) | (u64{field} << from & mask);
    });
  }
  if (d.is("shf") && d.take("wrap")) {
    if (d.take("l"))
      return map(d,
                 [](u32 a, u32 b, u32 n) -> u32 { return (u64{b} << 32 | a) << (n & 31) >> 32; });
    if (d.take("r"))
      return map(d, [](u32 a, u32 b, u32 n) -> u32 { return (u64{b} << 32 | a) >> (n & 31); });
  }
  return integer<u32, u64>(d);
}

}  // namespace

bool decode_integer(Decoder& d, Type type) {
  const bool sign = type.kind == Type::kSigned;
  if (type.bits == 16) return sign ? integer<int16_t, int32_t>(d) : integer<u16, u32>(d);
  if (type.bits == 32) return sign ? integer<int32_t, int64_t>(d) : word(d);
  return sign ? integer<int64_t, __int128>(d) : integer<u64, unsigned __int128>(d);
}

}  // namespace ptx
