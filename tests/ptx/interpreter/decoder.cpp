// From statements to instructions.
#include "ptx/interpreter/decoder.h"

namespace ptx {
namespace {

bool decode_statement(Decoder& d) {
  for (const auto decode :
       {decode_memory, decode_conversion, decode_control, decode_collective, decode_atomic,
        decode_async_copy, decode_bulk, decode_matrix, decode_wgmma}) {
    if (decode(d)) return true;
  }
  const Type type = d.take_type();
  return decode_move(d, type) ||
         (type.is_integer() ? decode_integer(d, type) : decode_floating(d, type));
}

}  // namespace

std::string_view Decoder::take_prefix(std::string_view prefix) {
  for (size_t i = 1; i < taken_.size(); ++i) {
    if (taken_[i] || !statement.parts[i].starts_with(prefix)) continue;
    taken_[i] = true;
    return statement.parts[i];
  }
  return {};
}

bool Decoder::take(std::string_view modifier) {
  for (size_t i = 1; i < taken_.size(); ++i) {
    if (!taken_[i] && statement.parts[i] == modifier) return taken_[i] = true;
  }
  return false;
}

void Decoder::ignore(std::initializer_list<std::string_view> modifiers) {
  for (const std::string_view modifier : modifiers) {
    while (modifier.ends_with("::") ? !take_prefix(modifier).empty() : take(modifier)) {
    }
  }
}

Type Decoder::take_type() {
  for (size_t i = 1; i < taken_.size(); ++i) {
    const std::string_view part = statement.parts[i];
    if (taken_[i]) continue;
    taken_[i] = true;
    if (part == "pred") return {Type::kPredicate, 1};
    if (part.starts_with("f16")) return {Type::kHalf, 16, part.ends_with("x2")};
    if (part.starts_with("bf16")) return {Type::kBfloat, 16, part.ends_with("x2")};
    if (part.size() <= 3 && strchr("subf", part[0]) && isdigit(part[1])) {
      const auto kind = part[0] == 's'   ? Type::kSigned
                        : part[0] == 'f' ? Type::kFloat
                                         : Type::kUnsigned;
      return {kind, std::atoi(part.data() + 1)};
    }
    taken_[i] = false;
  }
  throw Fault("its type");
}

void Decoder::add(const Operand& operand, int bytes) {
  if (operand.kind == Operand::kRegister) {
    if (int(operand.bytes) != bytes) throw Fault("an operand of this width");
    return operands_.push_back(operand.slot);
  }
  if (operand.kind == Operand::kSink) return operands_.push_back(add_slot(kernel, bytes));
  const auto [constant, is_new] = constants_.try_emplace({operand.value, bytes});
  if (is_new) {
    constant->second = add_slot(kernel, bytes);
    std::byte* cells = &kernel.registers[constant->second];
    if (!bytes) std::memset(cells, operand.value ? 0xff : 0, 4);
    for (int lane = 0; lane < 32; ++lane) std::memcpy(cells + lane * bytes, &operand.value, bytes);
  }
  operands_.push_back(constant->second);
}

void Decoder::add(const std::vector<Operand>& list, int bytes) {
  for (const Operand& operand : list) add(operand, bytes);
}

bool Decoder::add_address(size_t i) {
  const Operand& base = (*this)[i][0];
  add(base, base.bytes == 4 ? 4 : 8);
  return base.bytes != 4;
}

bool Decoder::finish(Handler run, Flow flow) {
  for (size_t i = 1; i < taken_.size(); ++i) {
    if (!taken_[i]) throw Fault("." + std::string(statement.parts[i]));
  }
  instruction.run = run;
  instruction.flow = flow;
  instruction.operands = operands_.data();
  instruction.count = operands_.size();
  return true;
}

void decode(const Body& body, Kernel& kernel) {
  Decoder::Constants constants;
  for (const Statement& statement : body.statements) {
    kernel.origins.push_back(statement.origin);
    Decoder d(kernel, constants, statement);
    if (statement.guard >= 0) d.instruction.guard = body.registers[statement.guard].slot;
    if (statement.negated) d.instruction.negate = kAll;
    try {
      if (!decode_statement(d)) throw Fault("this instruction");
    } catch (const std::exception& error) {
      throw Fault("not implemented (" + std::string(error.what()) +
                  "): " + describe(kernel, kernel.code.size() - 1) + " in " + kernel.name);
    }
  }
  kernel.code.emplace_back().flow = Flow::kExit;
  kernel.origins.push_back({"}", -1});
}

}  // namespace ptx
