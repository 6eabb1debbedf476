// What a launch did to memory. Only the 16-byte primitives are seen, never plain C++ accesses.
#pragma once

#include <array>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "emulator/kernel.h"
#include "emulator/thread.h"

namespace fastinf::emulator {

using AddressRange = std::pair<uintptr_t, uintptr_t>;  // begin, end
using CountByInstruction = std::map<std::string, int64_t, std::less<>>;

struct LaunchRecord {
  std::string name;
  std::array<int64_t, 3> grid;
  int threads, shared_bytes;
  bool dependent;
  CountByInstruction global_bytes;
  std::vector<int64_t> watched_bytes;  // read from each range
  CountByInstruction shared_accesses;  // by a quarter of a warp each
  CountByInstruction bank_conflicts;   // the extra passes that those took
};

class Counters {
 public:
  Counters(const Kernel& kernel, std::span<const AddressRange> watched);

  void read_global(const char* instruction, const void* address);
  void write_global(const char* instruction);
  void access_shared(const char* instruction, Site site, int lane, const Chunk* address);

  // Call when a warp has come together. Lanes run one after another, so this takes the n-th
  // access that each made from one line of source to be one instruction.
  void count_bank_conflicts();

  const LaunchRecord& record() const { return record_; }

 private:
  struct Line {
    const char* instruction;
    Site site;
    std::array<std::vector<const Chunk*>, kLanes> addresses;
  };

  LaunchRecord record_;
  std::span<const AddressRange> watched_;
  std::vector<Line> lines_;
};

bool same_site(Site a, Site b);

}  // namespace fastinf::emulator
