// The way to memory, which every instruction takes.
#pragma once

#include "ptx/interpreter/counters.h"
#include "ptx/interpreter/decoder.h"
#include "ptx/interpreter/races.h"

namespace ptx {

// Makes `w.last` the allocation that holds the access, or fails.
void find_allocation(Warp& w, u32 lane, u64 address, u32 size);

[[gnu::always_inline]] inline std::byte* Warp::shared(u32 lane, u64 address, u32 size,
                                                      Access access) {
  const u64 offset = address - kSharedBase;
  if (offset >= block.shared.size() || offset + size > block.shared.size()) {
    fail(lane, "a shared address is out of bounds");
  }
  if (address & (size - 1)) fail(lane, "a shared address is misaligned");
  if (access != Access::kUnwatched) watch_shared(*this, lane, offset, size, access);
  if (block.counter && access < Access::kCopyLands)
    block.counter->shared(*this, lane, offset, size);
  return &block.shared[offset];
}

[[gnu::always_inline]] inline std::byte* Warp::global(u32 lane, u64 address, u32 size,
                                                      Access access) {
  if (address - last.base >= last.size || address - last.base + size > last.size) {
    find_allocation(*this, lane, address, size);
  }
  if (address & (size - 1)) fail(lane, "a global address is misaligned");
  const bool writes = access >= Access::kWrite;
  if (last.marks || writes) watch_global(*this, lane, address, size, access);
  if (block.counter) block.counter->global(*this, address, size, writes);
  return reinterpret_cast<std::byte*>(address);
}

// The flags of an instruction whose first operand is an address in any state space.
enum AddressFlags {
  kWideAddress = 1,
  kInGlobal = 2,
  kInShared = 4,
  kInParam = 8,
  kFirstOwnFlag = 16,
};

// Takes the state space, and appends the statement's operand `index` as that address.
void decode_address(Decoder& d, size_t index);

[[gnu::always_inline]] inline std::byte* resolve(Warp& w, const Instruction& i, u32 lane, u32 size,
                                                 Access access) {
  const u64 address = w.address(i.operands[0], i.flags & kWideAddress, i.offset, lane);
  if (i.flags & kInGlobal) return w.global(lane, address, size, access);
  if (i.flags & kInShared) return w.shared(lane, address, size, access);
  if (i.flags & kInParam) {
    const auto parameters = w.block.launch.parameters;
    if (address >= parameters.size() || address + size > parameters.size() || address % size) {
      w.fail(lane, "a bad address of a parameter");
    }
    return const_cast<std::byte*>(&parameters[address]);
  }
  if (address >> 32 == kSharedWindow >> 32) return w.shared(lane, u32(address), size, access);
  return w.global(lane, address, size, access);
}

}  // namespace ptx
