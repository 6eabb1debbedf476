// mov, selp and cvta, and logic on predicates.
#include "ptx/interpreter/lanewise.h"

namespace ptx {
namespace {

template <typename F>
void combine_predicates(Warp& w, const Instruction& i, u32 lanes) {
  w.set_predicate(i.operands[0], F{}(*w.at(i.operands[1]), *w.at(i.operands[i.count - 1])), lanes);
}

bool decode_predicate(Decoder& d) {
  for (const auto& list : d.statement.operands) d.add(list, 0);
  const auto finish = [&]<typename F>(F) { return d.finish(combine_predicates<F>); };
  if (d.is("and")) return finish(std::bit_and());
  if (d.is("or")) return finish(std::bit_or());
  if (d.is("xor")) return finish(std::bit_xor());
  if (d.is("not")) return finish([](u32 a, u32) { return ~a; });
  return d.is("mov") && finish([](u32 a, u32) { return a; });
}

template <typename Whole>
void split(Warp& w, const Instruction& i, u32 lanes) {
  for (const u32 lane : Lanes{lanes}) {
    const Whole value = w.at<Whole>(i.operands[2])[lane];
    w.at(i.operands[0])[lane] = value;
    w.at(i.operands[1])[lane] = value >> 4 * sizeof(Whole);
  }
}

// mov between a register and a list of its halves, lowest first.
bool split_or_join(Decoder& d, Type type) {
  if (d[1].size() == 2 && type.bits == 32)
    return map(d, [](u16 a, u16 b) { return a | u32{b} << 16; });
  if (d[1].size() == 2 && type.bits == 64)
    return map(d, [](u32 a, u32 b) { return a | u64{b} << 32; });
  if (d[0].size() != 2 || type.bits < 32) return false;
  d.add(d[0], 4);
  d.add(d[1], type.bits / 8);
  return d.finish(type.bits == 64 ? split<u64> : split<u32>);
}

template <typename T>
bool copy_or_select(Decoder& d) {
  if (d.is("mov")) return map(d, [](T a) { return a; });
  return map(d, [](T a, T b, bool p) { return p ? a : b; });
}

// To a generic address or, with `.to`, from one.
bool convert_address(Decoder& d) {
  u64 window = 0;
  if (d.take("param")) window = kParamWindow;
  if (!d.take_prefix("shared").empty()) window = kSharedWindow;
  d.take("global");
  return map(d, [](u64 a, u64 b) { return a + b; }, {d.take("to") ? -window : window});
}

}  // namespace

bool decode_move(Decoder& d, Type type) {
  if (d.is("cvta")) return convert_address(d);
  if (type.kind == Type::kPredicate) return decode_predicate(d);
  if (d.is("mov") && d[0].size() + d[1].size() > 2) return split_or_join(d, type);
  if (!d.is("mov") && !d.is("selp")) return false;
  return type.bits == 64 ? copy_or_select<u64>(d) : copy_or_select<u32>(d);
}

}  // namespace ptx
