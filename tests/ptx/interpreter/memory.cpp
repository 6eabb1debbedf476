// Loads and stores. The address is the first operand, and the values follow it.
#include "ptx/interpreter/access.h"

namespace ptx {
namespace {

enum Flags { kWideCells = kFirstOwnFlag, kNonCoherent = 2 * kFirstOwnFlag };

template <typename T, int kCount>
void load(Warp& w, const Instruction& i, u32 lanes) {
  const Access access = i.flags & kNonCoherent ? Access::kReadOnly : Access::kRead;
  for (const u32 lane : Lanes{lanes}) {
    T values[kCount];
    std::memcpy(values, resolve(w, i, lane, sizeof values, access), sizeof values);
    for (int n = 0; n < kCount; ++n) {
      if (i.flags & kWideCells)
        w.at<u64>(i.operands[1 + n])[lane] = values[n];
      else
        w.at(i.operands[1 + n])[lane] = values[n];
    }
  }
}

// A parameter at a constant address is loaded once for the whole warp.
void broadcast(Warp& w, const Instruction& i, u32 lanes) {
  if (lanes != kAll) return i.inner(w, i, lanes);
  i.inner(w, i, 1);
  for (int n = 1; n < i.count; ++n) {
    if (i.flags & kWideCells)
      std::fill_n(w.at<u64>(i.operands[n]), 32, +*w.at<u64>(i.operands[n]));
    else
      std::fill_n(w.at(i.operands[n]), 32, +*w.at(i.operands[n]));
  }
}

template <typename T, int kCount>
void store(Warp& w, const Instruction& i, u32 lanes) {
  for (const u32 lane : Lanes{lanes}) {
    T values[kCount];
    for (int n = 0; n < kCount; ++n) {
      values[n] =
          i.flags & kWideCells ? w.at<u64>(i.operands[1 + n])[lane] : w.at(i.operands[1 + n])[lane];
    }
    std::memcpy(resolve(w, i, lane, sizeof values, Access::kWrite), values, sizeof values);
  }
}

template <typename T>
Handler handler_for(bool loads, size_t count) {
  using U = std::make_unsigned_t<T>;
  if (count == 1) return loads ? load<T, 1> : store<U, 1>;
  if (count == 2) return loads ? load<T, 2> : store<U, 2>;
  if (count == 4) return loads ? load<T, 4> : store<U, 4>;
  throw Fault("a vector of this length");
}

// A signed load extends its sign.
Handler handler_for(Type type, bool loads, size_t count) {
  const bool sign = type.kind == Type::kSigned;
  if (type.bits == 8) return (sign ? handler_for<int8_t> : handler_for<u8>)(loads, count);
  if (type.bits == 16) return (sign ? handler_for<int16_t> : handler_for<u16>)(loads, count);
  if (type.bits == 32) return (sign ? handler_for<int32_t> : handler_for<u32>)(loads, count);
  return handler_for<u64>(loads, count);
}

bool decode_transfer(Decoder& d) {
  const bool loads = d.is("ld");
  const auto &values = d[loads ? 0 : 1], &address = d[loads ? 1 : 0];
  d.ignore({"volatile", "v2", "v4", "L1::", "L2::", "ca", "cg", "cs"});
  const Type type = d.take_type();
  const bool wide = type.bits == 64 || values[0].bytes == 8;
  Instruction& i = d.instruction;
  decode_address(d, loads ? 1 : 0);
  i.flags |= wide * kWideCells | d.take("nc") * kNonCoherent;
  d.add(values, wide ? 8 : 4);
  i.inner = handler_for(type, loads, values.size());
  const bool uniform = i.flags & kInParam && address[0].kind == Operand::kImmediate;
  return d.finish(uniform ? broadcast : i.inner);
}

}  // namespace

void find_allocation(Warp& w, u32 lane, u64 address, u32 size) {
  auto& known = w.block.allocations;
  auto found = std::ranges::find_if(known, [&](auto& a) { return address - a.base < a.size; });
  if (found == known.end()) {
    const auto span = w.block.launch.find_allocation(address);
    if (span.empty()) w.fail(lane, "a global address is in no allocation");
    found = known.insert(found, {u64(span.data()), span.size()});
    found->marks = find_marks(*found);
  }
  w.last = *found;
  if (address - w.last.base + size > w.last.size) {
    w.fail(lane, "a global access passes its allocation's end");
  }
}

void decode_address(Decoder& d, size_t index) {
  const bool shared = !d.take_prefix("shared").empty(), param = !d.take_prefix("param").empty();
  d.instruction.flags = d.add_address(index) * kWideAddress | d.take("global") * kInGlobal |
                        shared * kInShared | param * kInParam;
  d.instruction.offset = d.statement.offsets[index];
}

bool decode_memory(Decoder& d) {
  if (d.is("ld") || d.is("st")) return decode_transfer(d);
  if (!d.is("prefetch")) return false;
  d.ignore({"global", "L2", "tensormap", "param"});
  return d.finish(do_nothing);
}

}  // namespace ptx
