// From text to statements.
#include <cstring>
#include <unordered_map>

#include "ptx/interpreter/syntax.h"
#include "ptx/interpreter/tokens.h"

namespace ptx {
namespace {

using View = std::string_view;

struct Variable {
  View name;
  u32 size = 0, alignment = 0;
};

// What follows `.param` or `.shared`, as in ".align 8 .b8 name[136]".
Variable parse_variable(Tokens& tokens) {
  Variable result;
  bool pointer = false;  // an alignment is then that of what it points to
  while (tokens.peek().starts_with('.')) {
    const View word = tokens.next();
    pointer |= word.starts_with(".ptr");
    if (word.ends_with(".align")) {
      const u32 alignment = tokens.number();
      if (!pointer) result.alignment = alignment;
    } else if (isdigit(word.back())) {
      result.size = std::atoi(word.data() + 2) / 8;
    }
  }
  if (!result.alignment) result.alignment = result.size;
  result.name = tokens.next();
  if (tokens.accept("[")) {
    result.size *= tokens.peek() == "]" ? 0 : tokens.number();
    tokens.expect("]");
  }
  return result;
}

class Parser {
 public:
  Parser(View text, Kernel& kernel) : tokens_(text), kernel_(kernel) {}

  // The module's external shared arrays all name the start of dynamic shared memory.
  void declare_shared(View heading) {
    constexpr View kMark = ".extern .shared";
    for (size_t at = 0; (at = heading.find(kMark, at)) != View::npos;) {
      Tokens tokens(heading.substr(at += kMark.size()));
      symbols_[parse_variable(tokens).name] = kSharedBase;
    }
  }

  Body parse() {
    parse_parameters();
    parse_launch_bounds();
    do parse_item();
    while (!scopes_.empty());
    resolve_jumps();
    return std::move(body_);
  }

 private:
  struct Scope {
    int id;
    std::unordered_map<View, u32> declared = {};  // a name or the stem of a range: cell bytes
    std::unordered_map<View, int> used = {};      // a name: the register's number
  };
  struct Jump {
    size_t statement;
    int scope;
    View label;  // or the name of a table of labels
  };
  using Position = std::array<u64, 3>;  // a file, a line and a column

  void parse_parameters() {
    tokens_.expect("(");
    for (u32 end = 0; !tokens_.accept(")"); tokens_.accept(",")) {
      tokens_.expect(".param");
      const auto [name, size, alignment] = parse_variable(tokens_);
      const u32 offset = round_up(end, alignment);
      kernel_.parameters.push_back({offset, size});
      symbols_[name] = offset;
      end = offset + size;
    }
  }

  void parse_launch_bounds() {
    while (!tokens_.peek().empty() && tokens_.peek() != "{") {
      const View directive = tokens_.next();
      if (directive != ".maxntid" && directive != ".reqntid") continue;
      u32 threads = tokens_.number();
      while (tokens_.accept(",")) threads *= tokens_.number();
      (directive == ".maxntid" ? kernel_.max_threads : kernel_.required_threads) = threads;
    }
  }

  void parse_item() {
    const View token = tokens_.peek();
    if (token.empty()) throw Fault("the text ends inside a kernel");
    if (tokens_.accept("{")) {
      parents_.push_back(scopes_.empty() ? -1 : scopes_.back().id);
      scopes_.push_back({int(parents_.size()) - 1});
    } else if (tokens_.accept("}")) {
      scopes_.pop_back();
    } else if (tokens_.accept(".loc")) {
      parse_location();
    } else if (token == ".pragma") {
      tokens_.skip_line();
    } else if (token.starts_with(".reg")) {
      parse_registers();
    } else if (token.starts_with('.')) {
      throw Fault("not implemented: " + std::string(token) + " in a kernel");
    } else if (!tokens_.accept(";")) {
      parse_statement();
    }
  }

  Position parse_position() { return {tokens_.number(), tokens_.number(), tokens_.number()}; }

  // "2 12 71, function_name f, inlined_at 1 20 3", where an earlier `.loc` has given 1 20 3.
  void parse_location() {
    const Position position = parse_position();
    int caller = -1;
    if (tokens_.accept(",")) {
      while (!tokens_.peek().empty() && !tokens_.accept("inlined_at")) tokens_.next();
      const auto found = latest_locations_.find(parse_position());
      if (found != latest_locations_.end()) caller = found->second;
    }
    latest_locations_[position] = kernel_.locations.size();
    kernel_.locations.push_back({int(position[0]), int(position[1]), caller});
  }

  // ".reg .b32 %r<9>, x;". Inline assembly may leave out the space before the type.
  void parse_registers() {
    const View joined = tokens_.next().substr(4), type = joined.empty() ? tokens_.next() : joined;
    const u32 bytes = type == ".pred" ? 0 : type.ends_with("64") ? 8 : 4;
    do {
      scopes_.back().declared[tokens_.next()] = bytes;
      if (!tokens_.accept("<")) continue;
      tokens_.number();
      tokens_.expect(">");
    } while (tokens_.accept(","));
    tokens_.expect(";");
  }

  void parse_label(View name) {
    if (tokens_.accept(".branchtargets")) {
      do tables_[name].push_back(tokens_.next());
      while (tokens_.accept(","));
    } else {
      labels_[{scopes_.back().id, name}] = body_.statements.size();
    }
  }

  void parse_statement() {
    Statement s;
    const char* start = tokens_.peek().data();
    if (tokens_.accept("@")) {
      s.negated = tokens_.accept("!");
      s.guard = find_register(tokens_.next());
    }
    View opcode = tokens_.next();
    if (tokens_.accept(":")) return parse_label(opcode);
    for (size_t dot = 0; dot != View::npos; opcode.remove_prefix(dot + 1)) {
      dot = opcode.find('.');
      s.parts.push_back(opcode.substr(0, dot));
    }
    const View name = s.parts[0];
    const bool reads_first = name == "wgmma" || name == "brx" || name.starts_with("bar");
    s.writes_first = tokens_.peek() != "[" && !reads_first;
    if (name == "brx") {
      parse_operand_list(s);
      tokens_.expect(",");
    }
    if (name == "bra" || name == "brx") {
      jumps_.push_back({body_.statements.size(), scopes_.back().id, tokens_.next()});
    }
    for (; tokens_.peek() != ";"; tokens_.accept(",")) parse_operand_list(s);
    s.origin = {View(start, tokens_.next().data()), int(kernel_.locations.size()) - 1};
    body_.statements.push_back(std::move(s));
  }

  void parse_operand_list(Statement& s) {
    auto& list = s.operands.emplace_back();
    int64_t& offset = s.offsets.emplace_back();
    int depth = 0;
    do {
      while (tokens_.accept("{") || tokens_.accept("[")) ++depth;
      list.push_back(parse_operand());
      if (tokens_.accept("+")) offset = parse_operand().value;
      if (!depth && offset) list.back().value += offset;
      while (tokens_.accept("}") || tokens_.accept("]")) --depth;
    } while (depth ? tokens_.accept(",") : tokens_.accept("|"));
  }

  Operand parse_operand() {
    const bool minus = tokens_.accept("-");
    const View word = tokens_.next();
    if (word.empty()) throw Fault("the text ends inside a statement");
    if (word == "_") return {Operand::kSink};
    if (isdigit(word[0])) {  // a floating one is 0f or 0d, and then its bits in hexadecimal
      const bool floating = word.size() > 2 && word[0] == '0' && strchr("fFdD", word[1]);
      if (word.find('.') != View::npos) throw Fault("not implemented: " + std::string(word));
      const u64 value = std::strtoull(word.data() + 2 * floating, nullptr, floating ? 16 : 0);
      return {Operand::kImmediate, minus ? -value : value};
    }
    if (const auto symbol = symbols_.find(word); symbol != symbols_.end()) {
      return {Operand::kImmediate, symbol->second};
    }
    return {Operand::kRegister, u64(find_register(word))};
  }

  int find_register(View name) {
    const View stem = name.substr(0, name.find_last_not_of("0123456789") + 1);
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      auto declared = scope->declared.find(name);
      if (declared == scope->declared.end()) declared = scope->declared.find(stem);
      if (declared == scope->declared.end()) continue;
      const auto [used, is_new] = scope->used.try_emplace(name, body_.registers.size());
      if (is_new) body_.registers.push_back({declared->second});
      return used->second;
    }
    if (!name.starts_with('%')) throw Fault("not implemented: the symbol " + std::string(name));
    const auto [special, is_new] = specials_.try_emplace(name, body_.registers.size());
    if (is_new) body_.registers.push_back({.bytes = 4, .special = name});
    return special->second;
  }

  u32 find_label(int scope, View label) const {
    for (; scope >= 0; scope = parents_[scope]) {
      if (const auto found = labels_.find({scope, label}); found != labels_.end())
        return found->second;
    }
    throw Fault("no label " + std::string(label));
  }

  void resolve_jumps() {
    for (const auto& [statement, scope, name] : jumps_) {
      const auto table = tables_.find(name);
      for (const View label : table == tables_.end() ? std::vector{name} : table->second) {
        const u32 target = find_label(scope, label);
        body_.statements[statement].targets.push_back(target);
        if (target < body_.statements.size()) body_.statements[target].has_label = true;
      }
    }
  }

  Tokens tokens_;
  Kernel& kernel_;
  Body body_;
  std::unordered_map<View, u64> symbols_;
  std::unordered_map<View, int> specials_;
  std::vector<Scope> scopes_;  // those that are open
  std::vector<int> parents_;   // of every scope
  std::map<std::pair<int, View>, u32> labels_;
  std::map<View, std::vector<View>> tables_;
  std::vector<Jump> jumps_;
  std::map<Position, int> latest_locations_;
};

}  // namespace

Body parse(std::string_view module, size_t start, Kernel& kernel) {
  Parser parser(module.substr(start), kernel);
  parser.declare_shared(module.substr(0, module.find(".entry ")));
  return parser.parse();
}

}  // namespace ptx
