// Finds the kernels in a file of PTX, and answers questions about a decoded one.
#include <cxxabi.h>

#include <cstdlib>
#include <cstring>

#include "ptx/interpreter/syntax.h"

namespace ptx {
namespace {

// The `.file` directives come after the kernels. A path within the project starts at its root.
std::map<int, std::string_view> find_files(std::string_view text, size_t from) {
  constexpr std::string_view kMark = ".file";
  std::map<int, std::string_view> files;
  for (size_t at = from; (at = text.find(kMark, at)) != text.npos;) {
    at += kMark.size();
    const size_t open = text.find('"', at) + 1;
    const std::string_view path = text.substr(open, text.find('"', open) - open);
    const size_t root = path.rfind("csrc/");
    files[std::atoi(&text[at])] = path.substr(root != path.npos ? root : path.rfind('/') + 1);
  }
  return files;
}

}  // namespace

std::string readable_name(const std::string& symbol) {
  const std::unique_ptr<char, decltype(&free)> demangled(
      abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr), free);
  if (!symbol.starts_with("_Z") || !demangled) return symbol;
  std::string name = demangled.get();
  for (const std::string_view noise : {"void ", "(anonymous namespace)::", "fastinf::", "cuda::"}) {
    for (size_t at; (at = name.find(noise)) != name.npos;) name.erase(at, noise.size());
  }
  int depth = 0;  // of parentheses, from the end
  do {
    depth += (name.back() == ')') - (name.back() == '(');
    name.pop_back();
  } while (depth);
  return name;
}

Module::Module(std::string text) : text_(std::move(text)) {
  constexpr std::string_view kMark = "entry ";
  for (size_t at = 1; (at = text_.find(kMark, at)) != text_.npos; at += kMark.size()) {
    if (text_[at - 1] != '.') continue;
    const size_t first = at + kMark.size(), start = text_.find('(', first);
    entries_[readable_name(text_.substr(first, start - first))].start = start;
  }
}

Module::~Module() = default;

std::vector<std::string> Module::kernel_names() const {
  std::vector<std::string> names;
  for (const auto& [name, entry] : entries_) names.push_back(name);
  return names;
}

const Kernel& Module::kernel(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) throw Fault("the PTX has no kernel " + name);
  const Entry& entry = found->second;
  const std::lock_guard lock(mutex_);
  if (!entry.decoded) {
    size_t last_start = 0;
    for (const auto& other : entries_) last_start = std::max(last_start, other.second.start);
    auto kernel = std::make_unique<Kernel>();
    kernel->name = name;
    kernel->files = find_files(text_, last_start);
    Body body = parse(text_, entry.start, *kernel);
    place_registers(body, *kernel);
    decode(body, *kernel);
    entry.decoded = std::move(kernel);
  }
  return *entry.decoded;
}

std::vector<std::byte> pack(const Kernel& kernel, void* const* arguments) {
  std::vector<std::byte> bytes;
  for (const auto& [offset, size] : kernel.parameters) {
    bytes.resize(offset + size);
    std::memcpy(&bytes[offset], *arguments++, size);
  }
  return bytes;
}

void check_block(const Kernel& kernel, Dim block) {
  const u32 threads = block[0] * block[1] * block[2];
  if (!threads || threads > kernel.max_threads ||
      (kernel.required_threads && threads != kernel.required_threads)) {
    throw Fault(std::to_string(threads) + " threads break the launch bounds of " + kernel.name);
  }
}

std::string coverage(const Kernel& kernel) {
  std::string marks;
  for (const Instruction& i : std::span(kernel.code).first(kernel.code.size() - 1)) {
    marks += i.executed ? '1' : '0';
  }
  return marks;
}

std::string source_of(const Kernel& kernel, size_t instruction) {
  std::string lines;
  for (int at = kernel.origins.at(instruction).location; at >= 0;) {
    const auto [file, line, caller] = kernel.locations[at];
    const auto path = kernel.files.find(file);
    lines = std::string(path == kernel.files.end() ? "?" : path->second) + ":" +
            std::to_string(line) + (lines.empty() ? "" : " > ") + lines;
    at = caller;
  }
  return lines;
}

}  // namespace ptx
