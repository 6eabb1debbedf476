// What the files that give instructions their meaning see of a statement.
#pragma once

#include "ptx/interpreter/machine.h"
#include "ptx/interpreter/syntax.h"

namespace ptx {

struct Type {
  enum Kind { kPredicate, kSigned, kUnsigned, kFloat, kHalf, kBfloat } kind;  // .b is kUnsigned
  int bits;
  bool pair = false;

  bool is(Kind other, int width) const { return kind == other && bits == width; }
  bool is_integer() const { return kind == kSigned || kind == kUnsigned; }
};

// Turns one statement into one instruction.
class Decoder {
 public:
  using Constants = std::map<std::pair<u64, int>, u32>;  // a value and its cell bytes: a slot

  Decoder(Kernel& kernel, Constants& constants, const Statement& statement)
      : statement(statement),
        instruction(kernel.code.emplace_back()),
        kernel(kernel),
        constants_(constants),
        operands_(kernel.operands.emplace_back()),
        taken_(statement.parts.size()) {}

  bool is(std::string_view name) const { return statement.parts[0] == name; }
  // Takes a modifier. One that nobody takes is an error, so none is ignored by accident.
  bool take(std::string_view modifier);
  std::string_view take_prefix(std::string_view prefix);
  // A modifier that ends in "::" stands for all that start with it.
  void ignore(std::initializer_list<std::string_view> modifiers);
  Type take_type();  // the first that is left

  const std::vector<Operand>& operator[](size_t i) const { return statement.operands.at(i); }
  size_t size() const { return statement.operands.size(); }
  // Appends operands to the instruction, whose cells must be `bytes` wide: 0 for a predicate.
  void add(const Operand& operand, int bytes);
  void add(const std::vector<Operand>& list, int bytes);
  void add_constant(u64 value, int bytes) { add({Operand::kImmediate, value}, bytes); }
  // Appends the base of an address, and says whether it has 64 bits.
  bool add_address(size_t i);
  // Returns true, or throws if a modifier is left.
  bool finish(Handler run, Flow flow = Flow::kPlain);

  const Statement& statement;
  Instruction& instruction;
  Kernel& kernel;

 private:
  Constants& constants_;
  std::vector<u32>& operands_;
  std::vector<bool> taken_;
};

// Each says whether the statement was one of its own.
bool decode_control(Decoder& d);
bool decode_collective(Decoder& d);
bool decode_memory(Decoder& d);
bool decode_atomic(Decoder& d);
bool decode_async_copy(Decoder& d);
bool decode_bulk(Decoder& d);
bool decode_matrix(Decoder& d);
bool decode_wgmma(Decoder& d);
bool decode_conversion(Decoder& d);
bool decode_move(Decoder& d, Type type);
bool decode_integer(Decoder& d, Type type);
bool decode_floating(Decoder& d, Type type);

inline void do_nothing(Warp&, const Instruction&, u32) {}

}  // namespace ptx
