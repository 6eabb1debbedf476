// Each byte bears a mark: who last used it, and when. An access races with a marked one unless
// both are one thread's, or a barrier that both threads passed stands between them.
#include "ptx/interpreter/races.h"

namespace ptx {

// For each byte of an allocation that has been written: a block's serial number above a mark. They
// come in pages, since a launch writes little of a large cache.
class GlobalMarks {
 public:
  GlobalMarks(u64 base, u64 size)
      : first_page_(base / kPageBytes),
        pages_(static_cast<Page**>(calloc(size / kPageBytes + 2, sizeof(Page*))), free) {
    if (!pages_) throw std::bad_alloc();
  }

  // The marks from this address to the end of its page. Null for a new page, unless `writes`.
  u64* at(u64 address, bool writes) {
    Page*& page = pages_[address / kPageBytes - first_page_];
    if (!page && writes) page = &storage_.emplace_back();
    return page ? &(*page)[address % kPageBytes] : nullptr;
  }

 private:
  static constexpr u64 kPageBytes = 512;
  using Page = std::array<u64, kPageBytes>;

  u64 first_page_;
  std::unique_ptr<Page*[], decltype(&free)> pages_;
  std::deque<Page> storage_;
};

namespace {

// A mark is a time above 12 bits of thread: warp << 6 | lane. Lane 63 stands for several lanes of
// a warp, and warp 63 for several warps. Lane 62 of warp 63 stands for atomics.
constexpr u32 kTimeShift = 12, kThreadBits = 0xfff, kWarpShift = 6;
constexpr u32 kSeveralLanes = 63, kSeveralWarps = 0xfff, kAtomics = 0xffe;
constexpr u32 kUntilItLands = 0x7fffffff;

u32 mark_of(const Warp& w, u32 lane) {
  return w.block.history.now << kTimeShift | w.index << kWarpShift | lane;
}

// Says whether a marked access may be simultaneous with one thread's next. It has no branches.
struct Simultaneous {
  Simultaneous(const Warp& w, u32 mine)
      : mine(mine),
        block_synced(w.block.history.synced << kTimeShift),
        warp_synced(w.synced << kTimeShift) {}

  bool in_another_warp(int mark) const { return ((mark ^ mine) & kThreadBits) >> kWarpShift; }
  bool operator()(int mark) const {
    const bool another_thread = (mark ^ mine) & kThreadBits;
    return (mark >= block_synced) & another_thread &
           (in_another_warp(mark) | (mark >= warp_synced));
  }

  int mine, block_synced, warp_synced;
};

// This thread's launches that may overlap: one that is not dependent, and those after it.
struct Chain {
  std::map<std::pair<u64, u64>, GlobalMarks> allocations;  // by base and size
  u64 blocks = 0;
};
thread_local Chain chain;

void start_marking(Warp& w) {
  const auto [base, size, none] = w.last;
  GlobalMarks* marks = &chain.allocations.try_emplace({base, size}, base, size).first->second;
  for (Allocation& allocation : w.block.allocations) {
    if (allocation.base == base) allocation.marks = marks;
  }
  for (Warp& other : w.block.warps) {
    if (other.last.base == base) other.last.marks = marks;
  }
}

bool may_overlap_earlier_kernels(const Warp& w, u32 lane) {
  return w.block.launch.dependent && !(w.waited >> lane & 1);
}

void check_against_writer(const Warp& w, u32 lane, Access access, u64 mark) {
  const BlockHistory& history = w.block.history;
  const u64 serial = mark >> 32;
  const auto races_with = [&](const char* other) {
    w.fail(lane,
           std::string(access == Access::kWrite ? "a write" : "a read") + " races with " + other);
  };
  if (access == Access::kReadOnly) w.fail(lane, "ld.global.nc reads what a running kernel wrote");
  if (serial < history.first_serial) {
    if (may_overlap_earlier_kernels(w, lane)) {
      w.fail(lane, "an earlier kernel's output is read before griddepcontrol.wait");
    }
  } else if (serial != history.serial) {
    if (!history.acquired) races_with("another block's write");
  } else if (Simultaneous(w, mark_of(w, lane))(u32(mark))) {
    races_with("a write by another thread of the block");
  }
}

[[noreturn]] void fail_in_shared(const Warp& w, u32 lane, Access access, bool after_write) {
  w.fail(lane, std::string("shared memory is ") + (access == Access::kRead ? "read" : "written") +
                   " with no barrier or wait since another " +
                   (after_write ? "write" : "thread's read"));
}

// Whether several threads have just read these bytes without a race, so that one more read neither
// races nor changes the marks. Most reads are such broadcasts.
template <u32 kSize>
bool is_widely_read(const u32* readers, u32 mine) {
  const u32 mark = readers[0];
  return (mark == (mine | kSeveralLanes) || mark == (mine | kSeveralWarps)) &&
         std::all_of(readers + 1, readers + kSize, [&](u32 other) { return other == mark; });
}

// With a constant size, each loop is a few vector instructions.
template <u32 kSize>
void watch_bytes(Warp& w, u32 lane, u32 offset, Access access) {
  u32* __restrict writers = &w.block.history.writers[offset];
  u32* __restrict readers = &w.block.history.readers[offset];
  const u32 mine = mark_of(w, lane);
  if (access == Access::kRead && is_widely_read<kSize>(readers, mine)) return;
  const Simultaneous simultaneous(w, mine);
  int after_write = 0, after_read = 0;
  if (access == Access::kRead) {
#pragma GCC unroll 1  // unrolled first, it would not be vectorised
    for (u32 i = 0; i < kSize; ++i) {
      after_write |= simultaneous(writers[i]);
      const u32 others = simultaneous.in_another_warp(readers[i]) ? kSeveralWarps : kSeveralLanes;
      readers[i] = mine | (simultaneous(readers[i]) ? others : 0);
    }
  } else if (access == Access::kCopyLands) {  // it was checked as it started
    std::fill_n(writers, kSize, mine);
  } else if (access == Access::kAtomic) {
    for (u32 i = 0; i < kSize; ++i) {
      after_write |= (writers[i] & kThreadBits) != kAtomics && simultaneous(writers[i]);
      after_read |= simultaneous(readers[i]);
      // This thread's own plain write keeps its mark, as it races with the others' atomics.
      if (writers[i] != mine) writers[i] = (mine & ~kThreadBits) | kAtomics;
    }
  } else {
#pragma GCC unroll 1
    for (u32 i = 0; i < kSize; ++i) {
      after_write |= simultaneous(writers[i]);
      after_read |= simultaneous(readers[i]);
      writers[i] = access == Access::kCopyStarts ? kUntilItLands : mine;
    }
  }
  if ((after_write || after_read) && w.block.kernel.only_block_barriers) {
    fail_in_shared(w, lane, access, after_write);
  }
}

}  // namespace

u32 BlockHistory::tick() {
  if (++now >= kUntilItLands >> kTimeShift)
    throw Fault("a block passes too many barriers to watch");
  return now;
}

void start_watching_launch(Block& block) {
  if (!block.launch.dependent) chain = {};
  block.history.first_serial = chain.blocks + 1;
}

void start_watching_block(Block& block) {
  BlockHistory& history = block.history;
  history.serial = ++chain.blocks;
  history.now = history.synced = history.fenced = 1;
  history.acquired = false;
  history.writers.assign(block.shared.size(), 0);
  history.readers.assign(block.shared.size(), 0);
}

GlobalMarks* find_marks(const Allocation& allocation) {
  const auto found = chain.allocations.find({allocation.base, allocation.size});
  return found == chain.allocations.end() ? nullptr : &found->second;
}

bool is_unfenced(const Block& block, u32 address) {
  return block.history.writers[address - kSharedBase] >> kTimeShift >= block.history.fenced;
}

void watch_shared(Warp& w, u32 lane, u32 offset, u32 size, Access access) {
  if (size == 16) return watch_bytes<16>(w, lane, offset, access);
  if (size == 8) return watch_bytes<8>(w, lane, offset, access);
  if (size == 4) return watch_bytes<4>(w, lane, offset, access);
  for (u32 i = 0; i < size; ++i) watch_bytes<1>(w, lane, offset + i, access);
}

void watch_global(Warp& w, u32 lane, u64 address, u32 size, Access access) {
  if (access >= Access::kWrite && may_overlap_earlier_kernels(w, lane)) {
    w.fail(lane, "a write comes before griddepcontrol.wait");
  }
  if (access == Access::kAtomic) {
    w.block.history.acquired = true;
    return;
  }
  const bool writes = access == Access::kWrite;
  if (!w.last.marks) start_marking(w);
  u64* marks = w.last.marks->at(address, writes);
  if (!marks) return;
  for (u64 i = 0, checked = 0; i < size; ++i) {
    if (marks[i] && marks[i] != checked) check_against_writer(w, lane, access, checked = marks[i]);
  }
  if (writes) std::fill_n(marks, size, w.block.history.serial << 32 | mark_of(w, lane));
}

}  // namespace ptx
