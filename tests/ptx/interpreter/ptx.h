// Runs PTX text on host memory. It is written from the PTX ISA: see docs/internals/ptx.md.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace ptx {

// The kernel did what a GPU would refuse, has a race, or uses PTX that is not implemented.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Kernel;
using Dim = std::array<uint32_t, 3>;

// A kernel's symbol without its mangling, namespaces and parameters: "norm_kernel<float, 4>".
std::string readable_name(const std::string& symbol);

// One file of PTX. Its kernels go by their readable names, and each is decoded on first use.
class Module {
 public:
  explicit Module(std::string text);
  ~Module();

  std::vector<std::string> kernel_names() const;
  const Kernel& kernel(const std::string& name) const;

 private:
  struct Entry {
    size_t start;  // of its parameter list, in the text
    mutable std::unique_ptr<Kernel> decoded;
  };

  std::string text_;
  std::map<std::string, Entry> entries_;
  mutable std::mutex mutex_;
};

// Copies arguments to where the kernel's `.param` list puts them.
std::vector<std::byte> pack(const Kernel& kernel, void* const* arguments);
// Throws if `.maxntid` or `.reqntid` rules the block out.
void check_block(const Kernel& kernel, Dim block);
// '1' for each instruction that some thread has executed, and '0' for the others.
std::string coverage(const Kernel& kernel);
// An instruction's line of source, behind those of the calls that it was inlined through:
// "csrc/a.cu:35 > csrc/b.cuh:98". Empty if the PTX has no line information.
std::string source_of(const Kernel& kernel, size_t instruction);

// What a launch did to memory. A key is an opcode and the bytes that one lane moves: "ld.16".
struct Counters {
  using AddressRange = std::pair<uintptr_t, uintptr_t>;  // begin, end
  using ByInstruction = std::map<std::string, int64_t>;

  std::vector<AddressRange> watched;
  std::vector<int64_t> watched_bytes = {};  // read from each of those ranges
  ByInstruction global_bytes = {};
  ByInstruction shared_accesses = {};  // each by the lanes that the banks serve at once
  ByInstruction bank_conflicts = {};   // the extra passes that those took
};

struct Launch {
  Dim grid, block;
  uint32_t shared_bytes = 0;
  std::span<const std::byte> parameters = {};
  // The allocation that holds an address, or an empty span.
  std::function<std::span<std::byte>(uintptr_t)> find_allocation = {};
  // It may overlap this thread's earlier launches, back to the last that was not dependent.
  bool dependent = false;
  uint64_t seed = 0;  // for the order of blocks and warps
  // Makes approximate instructions and tensor cores about as inexact as the ISA allows.
  bool rough = false;
  bool skips_first_block = false;  // a planted fault
  Counters* counters = nullptr;    // filled in, unless null
};

void run(const Kernel& kernel, const Launch& launch);

// Stands in for the opaque CUtensorMap, with cuTensorMapEncodeTiled's arguments. Innermost first.
struct TensorMap {
  uint64_t base, strides[5];  // in bytes, so strides[0] is the size of an element
  uint32_t rank, swizzle_bytes, extents[5], box[5], unused[8];
};
static_assert(sizeof(TensorMap) == 128);

}  // namespace ptx
