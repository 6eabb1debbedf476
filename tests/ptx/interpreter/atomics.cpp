// atom and red, on integers. Blocks run one at a time, so nothing can come between the two steps.
#include "ptx/interpreter/access.h"

namespace ptx {
namespace {

// Operands: the address, the old value and the argument.
template <typename T, typename Combine>
void update(Warp& w, const Instruction& i, u32 lanes) {
  for (const u32 lane : Lanes{lanes}) {
    T* target = reinterpret_cast<T*>(resolve(w, i, lane, sizeof(T), Access::kAtomic));
    const T before = *target;
    *target = Combine{}(before, w.at<T>(i.operands[2])[lane]);
    w.at<T>(i.operands[1])[lane] = before;
  }
}

template <typename T>
bool decode_update(Decoder& d) {
  const auto finish = [&]<typename Combine>(Combine) { return d.finish(update<T, Combine>); };
  if (d.take("add")) return finish(std::plus<T>());
  if (d.take("or")) return finish(std::bit_or<T>());
  if (d.take("min")) return finish([](T a, T b) { return std::min(a, b); });
  return d.take("max") && finish([](T a, T b) { return std::max(a, b); });
}

}  // namespace

bool decode_atomic(Decoder& d) {
  const bool returns = d.is("atom");
  if (!returns && !d.is("red")) return false;
  d.ignore({"relaxed", "acq_rel", "cta", "gpu"});
  const Type type = d.take_type();
  if (!type.is_integer() || type.bits < 32) throw Fault("an atomic of this type");
  decode_address(d, returns ? 1 : 0);
  d.add(returns ? d[0].at(0) : Operand{Operand::kSink}, type.bits / 8);
  d.add(d[d.size() - 1], type.bits / 8);
  const bool sign = type.kind == Type::kSigned;
  if (type.bits == 64) return sign ? decode_update<int64_t>(d) : decode_update<u64>(d);
  return sign ? decode_update<int32_t>(d) : decode_update<u32>(d);
}

}  // namespace ptx
