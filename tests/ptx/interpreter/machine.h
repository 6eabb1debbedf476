// The state of a running block and of its warps.
#pragma once

#include <algorithm>
#include <cstring>

#include "ptx/interpreter/kernel.h"

namespace ptx {

// The lanes of a mask, as a range.
struct Lanes {
  u32 mask;

  Lanes begin() const { return *this; }
  Lanes end() const { return {0}; }
  u32 operator*() const { return std::countr_zero(mask); }
  void operator++() { mask &= mask - 1; }
  bool operator==(const Lanes&) const = default;
};

enum class Access {
  kRead,
  kReadOnly,  // ld.global.nc, for what no running kernel writes
  kWrite,
  kAtomic,
  kCopyStarts,  // a cp.async claims its target
  kCopyLands,
  kUnwatched,  // by Hopper's asynchronous proxy, which has rules of its own
};

class AccessCounter;
class GlobalMarks;

struct Allocation {
  u64 base = 0, size = 0;
  GlobalMarks* marks = nullptr;  // null while no launch that may still run has written to it
};

struct Mbarrier {
  struct Copy {
    u32 target;
    std::vector<std::byte> data;
  };

  int expected, pending;  // arrivals
  int bytes = 0;
  u32 phase = 0;
  std::vector<Copy> copies = {};  // in flight
};

// What races.cpp knows of a block. Its clock ticks at each barrier and proxy fence.
struct BlockHistory {
  u64 serial = 0, first_serial = 0;     // of this block, and of the launch's first
  u32 now = 0, synced = 0, fenced = 0;  // the time, and that of the last barrier and proxy fence
  bool acquired = false;                // by an atomic, what other blocks wrote
  std::vector<u32> writers, readers;    // a mark for each byte of shared memory

  u32 tick();
};

struct Block {
  struct Barrier {
    u32 arrived = 0, expected = 0;  // warps; 0 expects all that have not exited
  };

  const Kernel& kernel;
  const Launch& launch;
  AccessCounter* counter;  // or null
  Dim index{};
  std::vector<Warp> warps{};
  std::vector<std::byte> shared{};
  std::array<Barrier, 16> barriers{};
  std::map<u32, Mbarrier> mbarriers{};
  std::vector<Allocation> allocations{};  // those that the launch has used
  u64 executed = 0, events = 0;           // an event is anything that may end another warp's wait
  BlockHistory history{};
};

struct Warp {
  // Lanes that are at the same instruction.
  struct Path {
    u32 pc, lanes;
    bool blocked = false;  // until more lanes join it
  };
  struct Copy {
    u32 lane, group, target, size;
    std::byte data[16];
  };
  struct Read {
    u32 group, address;
    std::byte data[16];
  };
  struct BulkStore {
    u32 group, source;
    TensorMap map;
    std::array<int, 5> corner;
  };

  Block& block;
  std::byte* registers;
  u32 index, alive = 0;
  std::vector<Path> paths{};
  const Instruction* current = nullptr;
  int barrier = -1;  // the one that it waits at
  bool yield = false;
  const Mbarrier* waiting_at = nullptr;
  Allocation last{};  // the latest that it used

  std::vector<Copy> copies{};  // cp.async, in flight
  u32 copy_groups[32]{};       // how many each lane has committed
  std::vector<Read> reads{};   // wgmma's, in flight
  std::vector<BulkStore> stores{};
  u32 read_groups = 0, store_groups = 0;
  u32 waited = 0;  // the lanes that are past griddepcontrol.wait
  u32 synced = 0;  // the time of the last bar.warp.sync

  template <typename T = u32>
  T* at(u32 operand) const {
    return reinterpret_cast<T*>(registers + operand);
  }
  void set_predicate(u32 operand, u32 value, u32 lanes) {
    *at(operand) = (*at(operand) & ~lanes) | (value & lanes);
  }
  u64 address(u32 operand, bool wide, int64_t offset, u32 lane) const {
    return wide ? at<u64>(operand)[lane] + offset : u32(at(operand)[lane] + offset);
  }

  // Throws a Fault that names the current instruction, its line of source and the thread.
  [[noreturn, gnu::cold]] void fail(u32 lane, std::string_view why) const;

  // The host's address for an access. These check bounds, alignment to `size`, and races.
  std::byte* shared(u32 lane, u64 address, u32 size, Access access);
  std::byte* global(u32 lane, u64 address, u32 size, Access access);
};

// An instruction's text and its line of source.
std::string describe(const Kernel& kernel, size_t instruction);

}  // namespace ptx
