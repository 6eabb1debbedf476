// The decoded form of a kernel.
#pragma once

#include <deque>

#include "ptx/interpreter/numbers.h"
#include "ptx/interpreter/ptx.h"

namespace ptx {

constexpr u32 kAll = ~0u;          // lanes
constexpr int kPoison = 0xff;      // NaN in every floating type
constexpr u32 kSharedBase = 1024;  // so that address 0 is out of bounds
// Where the generic address space shows shared memory and the parameters.
constexpr u64 kSharedWindow = 0x5aull << 56, kParamWindow = 0x5bull << 56;

struct Warp;
struct Instruction;
using Handler = void (*)(Warp&, const Instruction&, u32 lanes);

// What the scheduler must do about an instruction. Those that jump come before kMembers.
enum class Flow : u8 {
  kPlain,
  kBranch,
  kIndirect,  // its operands are the targets, and then the choice
  kExit,
  kMembers,    // waits for the lanes that its last operand names
  kWholeWarp,  // waits for every lane that has not exited
  kMayYield,
};

// An operand is a byte offset in the warp's register file, which also holds the constants. A
// predicate is one word, and any other register is 32 cells of 4 or 8 bytes.
struct Instruction {
  Handler run = nullptr;
  const u32* operands = nullptr;
  u32 guard = 0, negate = 0;  // a predicate, and the lanes in which it is inverted
  int64_t offset = 0;         // of an address, or a branch's target
  u16 count = 0;              // of operands
  u16 immediate = 0;          // a number that the statement fixes, such as a size
  u16 flags = 0;              // each handler has its own
  Flow flow = Flow::kPlain;
  mutable bool executed = false;
  Handler inner = nullptr;  // what `run` wraps, if anything
};

struct Kernel {
  struct Parameter {
    u32 offset, size;
  };
  // A line of source. `caller` indexes `locations`, and is -1 unless the line was inlined.
  struct Location {
    int file, line, caller;
  };
  struct Origin {
    std::string_view text;
    int location;  // or -1
  };

  std::string name;
  std::vector<Parameter> parameters;
  u32 max_threads = 1024, required_threads = 0;

  std::vector<Instruction> code;  // ends with an exit that the text does not have
  std::deque<std::vector<u32>> operands;
  std::vector<std::byte> registers;     // as a warp starts: poison and constants
  std::map<std::string, u32> specials;  // the operands of %tid.x and the like
  bool only_block_barriers = true;      // races in shared memory are looked for only then

  std::vector<Origin> origins;  // of each instruction
  std::vector<Location> locations;
  std::map<int, std::string_view> files;
};

}  // namespace ptx
