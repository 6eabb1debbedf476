// Lays out a warp's register file. PTX has thousands of registers, most of which live for a few
// instructions, so those share slots: that keeps a warp in the host's cache.
#include <algorithm>
#include <utility>

#include "ptx/interpreter/syntax.h"

namespace ptx {
namespace {

struct Lifetime {
  int first = -1, last = -1;  // statements
  bool temporary = false;     // it is written first, and no label stands within its life
};

// Calls `visit(register, defines)` for the sources, and then for the target.
template <typename Visit>
void for_each_register(const Statement& s, Visit visit) {
  if (s.guard >= 0) visit(s.guard, false);
  for (size_t i = s.operands.size(); i--;) {
    for (const Operand& operand : s.operands[i]) {
      if (operand.kind != Operand::kRegister) continue;
      visit(operand.value, i == 0 && s.writes_first && s.guard < 0);
    }
  }
}

std::vector<Lifetime> find_lifetimes(const Body& body) {
  std::vector<Lifetime> lifetimes(body.registers.size());
  for (int i = 0, last_label = 0; i < std::ssize(body.statements); ++i) {
    if (body.statements[i].has_label) last_label = i;
    for_each_register(body.statements[i], [&](int number, bool defines) {
      Lifetime& life = lifetimes[number];
      if (life.first < 0) life = {i, i, defines && body.registers[number].bytes};
      life.last = i;
      life.temporary &= last_label <= life.first;
    });
  }
  return lifetimes;
}

}  // namespace

u32 add_slot(Kernel& kernel, u32 cell_bytes) {
  const u32 size = cell_bytes ? 32 * cell_bytes : 4;
  const u32 slot = round_up(kernel.registers.size(), std::min(size, 64u));
  kernel.registers.resize(slot + size, std::byte{kPoison});
  return slot;
}

void place_registers(Body& body, Kernel& kernel) {
  std::vector<Lifetime> lifetimes = find_lifetimes(body);
  add_slot(kernel, 0);  // slot 0, whose poison is the guard of unguarded instructions
  for (Register& r : body.registers) {
    if (!r.bytes) r.slot = add_slot(kernel, 0);
  }
  std::vector<u32> free_slots[2];  // with cells of 4 and of 8 bytes
  for (int i = 0; i < std::ssize(body.statements); ++i) {
    Statement& statement = body.statements[i];
    for_each_register(statement, [&](int number, bool) {
      Register& r = body.registers[number];
      std::vector<u32>& free = free_slots[r.bytes / 8];
      if (r.slot) return;
      if (lifetimes[number].temporary && !free.empty()) {
        r.slot = free.back();
        free.pop_back();
      } else {
        r.slot = add_slot(kernel, r.bytes);
      }
    });
    for_each_register(statement, [&](int number, bool) {
      const Register& r = body.registers[number];
      Lifetime& life = lifetimes[number];
      if (life.last == i && std::exchange(life.temporary, false)) {
        free_slots[r.bytes / 8].push_back(r.slot);
      }
    });
    for (auto& list : statement.operands) {
      for (Operand& operand : list) {
        if (operand.kind != Operand::kRegister) continue;
        operand.slot = body.registers[operand.value].slot;
        operand.bytes = body.registers[operand.value].bytes;
      }
    }
  }
  for (const Register& r : body.registers) {
    if (!r.special.empty()) kernel.specials[std::string(r.special)] = r.slot;
  }
}

}  // namespace ptx
