// A kernel between its text and its decoded form, and the three steps that lead there.
#pragma once

#include "ptx/interpreter/kernel.h"

namespace ptx {

struct Operand {
  enum Kind { kRegister, kImmediate, kSink } kind = kImmediate;
  u64 value = 0;            // an immediate's bits, a symbol's address or a register's number
  u32 slot = 0, bytes = 0;  // a register's place, and the size of its cells: 0 for a predicate
};

struct Statement {
  Kernel::Origin origin;
  std::vector<std::string_view> parts;         // of the opcode, between its dots
  std::vector<std::vector<Operand>> operands;  // a list for each of {a, b}, [a], p|q or a
  std::vector<int64_t> offsets;                // the n of each [a + n]
  std::vector<u32> targets;                    // the statements that it may jump to
  int guard = -1;                              // a register's number
  bool negated = false, writes_first = false, has_label = false;
};

struct Register {
  u32 bytes, slot = 0;
  std::string_view special = {};  // the name of one that the hardware fills in
};

struct Body {
  std::vector<Statement> statements;
  std::vector<Register> registers;
};

// Reads the `.entry` whose parameter list is at `start`, and fills in what its heading declares.
Body parse(std::string_view module, size_t start, Kernel& kernel);
// Gives each register its slot in the kernel's register file.
void place_registers(Body& body, Kernel& kernel);
void decode(const Body& body, Kernel& kernel);

// Extends the register file by a poisoned register, and returns its slot.
u32 add_slot(Kernel& kernel, u32 cell_bytes);

inline u32 round_up(u32 value, u32 step) { return (value + step - 1) / step * step; }

}  // namespace ptx
