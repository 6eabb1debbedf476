// Counts a launch's bytes of global memory, and its conflicts in the banks of shared memory.
#pragma once

#include "ptx/interpreter/machine.h"

namespace ptx {

class AccessCounter {
 public:
  AccessCounter(const Kernel& kernel, Counters& counters);

  void global(const Warp& w, u64 address, u32 size, bool writes);
  // An instruction's lanes must come in order.
  void shared(const Warp& w, u32 lane, u32 offset, u32 size);
  // Adds everything to the counters.
  void finish();

 private:
  struct Tally {
    u32 size = 0;
    int64_t global_bytes = 0, shared_accesses = 0, bank_conflicts = 0;
  };

  Tally& tally_of(const Warp& w, u32 size);
  void count_passes();

  const Kernel& kernel_;
  Counters& counters_;
  std::vector<Tally> tallies_;  // for each instruction
  // The access to shared memory whose lanes are still coming.
  Tally* open_ = nullptr;
  const Warp* warp_ = nullptr;
  u32 last_lane_ = 0;
  std::vector<u32> words_;
};

}  // namespace ptx
