// Instructions that work on each lane alone. Each is a function of scalars, whose signature gives
// the types of its operands: bool is a predicate. The compiler vectorises the loop over lanes.
#pragma once

#include <cfenv>
#include <cmath>
#include <utility>

#include "ptx/interpreter/decoder.h"

namespace ptx {

template <typename T>
using Cell = std::conditional_t<sizeof(T) == 8 || std::is_same_v<T, float>, T, u32>;
template <typename T>
constexpr int kCellBytes = std::is_same_v<T, bool> ? 0 : sizeof(Cell<T>);

inline constexpr auto kLaneBits = [] {
  std::array<u32, 32> bits{};
  for (int lane = 0; lane < 32; ++lane) bits[lane] = 1u << lane;
  return bits;
}();

template <typename T>
inline T read_cell(const std::byte* cells, int lane) {
  if constexpr (std::is_same_v<T, bool>)
    return *reinterpret_cast<const u32*>(cells) & kLaneBits[lane];
  else
    return T(reinterpret_cast<const Cell<T>*>(cells)[lane]);
}

// Writes the cells of `lanes`, and keeps the others.
template <typename C>
[[gnu::noinline]] void blend(C* __restrict to, const C* __restrict from, u32 lanes) {
  for (int lane = 0; lane < 32; ++lane) {
    const C mask = -C((lanes & kLaneBits[lane]) != 0);
    to[lane] = (from[lane] & mask) | (to[lane] & ~mask);
  }
}

template <typename F, typename D, typename... S, size_t... kIndex>
inline void apply(Warp& w, const Instruction& i, u32 lanes, std::index_sequence<kIndex...>) {
  const std::byte* sources[] = {w.registers + i.operands[1 + kIndex]...};
  if constexpr (std::is_same_v<D, bool>) {
    u32 bits = 0;
    for (int lane = 0; lane < 32; ++lane) {
      bits |= kLaneBits[lane] & -u32(F{}(read_cell<S>(sources[kIndex], lane)...));
    }
    w.set_predicate(i.operands[0], bits, lanes);
  } else {
    using Bits = std::conditional_t<sizeof(D) == 8, u64, u32>;
    alignas(64) Cell<D> results[32];
    for (int lane = 0; lane < 32; ++lane)
      results[lane] = F{}(read_cell<S>(sources[kIndex], lane)...);
    if (lanes == kAll) {
      // In the vectors that the loop stored, or the loads would stall.
      typedef u32 Vector [[gnu::vector_size(32)]];
      Vector* target = w.at<Vector>(i.operands[0]);
#pragma GCC unroll 8
      for (size_t n = 0; n < 32 * sizeof(Bits) / sizeof(Vector); ++n) {
        target[n] = reinterpret_cast<const Vector*>(results)[n];
      }
    } else {
      blend(w.at<Bits>(i.operands[0]), reinterpret_cast<const Bits*>(results), lanes);
    }
  }
}

template <int kMode>
void with_rounding(Warp& w, const Instruction& i, u32 lanes) {
  std::fesetround(kMode);
  i.inner(w, i, lanes);
  std::fesetround(FE_TONEAREST);
}

// Binds the statement's operands, and then `extra`, to cells of these sizes.
inline bool bind_operands(Decoder& d, Handler run, std::initializer_list<int> sizes,
                          std::initializer_list<u64> extra) {
  std::vector<Operand> operands;
  for (const auto& list : d.statement.operands)
    operands.insert(operands.end(), list.begin(), list.end());
  for (const u64 value : extra) operands.push_back({Operand::kImmediate, value});
  if (operands.size() != sizes.size()) throw Fault("this number of operands");
  for (size_t n = 0; n < sizes.size(); ++n) d.add(operands[n], sizes.begin()[n]);
  d.instruction.inner = run;
  if (d.take("rz")) return d.finish(with_rounding<FE_TOWARDZERO>);
  if (d.take("rm")) return d.finish(with_rounding<FE_DOWNWARD>);
  if (d.take("rp")) return d.finish(with_rounding<FE_UPWARD>);
  d.take("rn");
  return d.finish(run);
}

template <typename F, typename D, typename... S>
bool map_as(Decoder& d, D (F::*)(S...) const, std::initializer_list<u64> extra) {
  const Handler run = [](Warp& w, const Instruction& i, u32 lanes) {
    apply<F, D, S...>(w, i, lanes, std::index_sequence_for<S...>{});
  };
  return bind_operands(d, run, {kCellBytes<D>, kCellBytes<S>...}, extra);
}

// Finishes the statement as the function F. Its last arguments may be the constants in `extra`.
template <typename F>
bool map(Decoder& d, F, std::initializer_list<u64> extra = {}) {
  return map_as(d, &F::operator(), extra);
}

// setp. Those that end in u are also true if either operand is NaN.
template <typename T>
bool compare(Decoder& d) {
  if (d.take("eq")) return map(d, [](T a, T b) { return a == b; });
  if (d.take("lt") || d.take("lo")) return map(d, [](T a, T b) { return a < b; });
  if (d.take("le") || d.take("ls")) return map(d, [](T a, T b) { return a <= b; });
  if (d.take("gt") || d.take("hi")) return map(d, [](T a, T b) { return a > b; });
  if (d.take("ge") || d.take("hs")) return map(d, [](T a, T b) { return a >= b; });
  if (d.take(std::is_integral_v<T> ? "ne" : "neu")) return map(d, [](T a, T b) { return a != b; });
  if constexpr (std::is_same_v<T, float>) {
    if (d.take("ne")) return map(d, [](T a, T b) -> bool { return (a < b) | (a > b); });
    if (d.take("equ")) return map(d, [](T a, T b) { return !((a < b) | (a > b)); });
    if (d.take("ltu")) return map(d, [](T a, T b) { return !(a >= b); });
    if (d.take("leu")) return map(d, [](T a, T b) { return !(a > b); });
    if (d.take("gtu")) return map(d, [](T a, T b) { return !(a <= b); });
    if (d.take("geu")) return map(d, [](T a, T b) { return !(a < b); });
    if (d.take("num")) return map(d, [](T a, T b) -> bool { return (a == a) & (b == b); });
    if (d.take("nan")) return map(d, [](T a, T b) -> bool { return (a != a) | (b != b); });
  }
  return false;
}

}  // namespace ptx
