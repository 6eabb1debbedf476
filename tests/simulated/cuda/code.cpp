#include "simulated/cuda/code.h"

#include <filesystem>
#include <fstream>
#include <list>
#include <mutex>
#include <sstream>

#include "simulated/cuda/driver.h"

namespace fastinf::simulated {
namespace {

// The atomic lets it read what another block wrote.
constexpr char kAppendingKernel[] = R"(
.entry append_digit(.param .u64 number, .param .u32 digit) {
  .reg .pred %p; .reg .b32 %r; .reg .b64 %address, %value, %digit;
  griddepcontrol.wait;
  mov.u32 %r, %tid.x; setp.ne.u32 %p, %r, 0; @%p ret;
  ld.param.u64 %address, [number]; ld.param.u32 %digit, [digit];
  atom.global.add.u64 %value, [%address], 0;
  mad.lo.u64 %value, %value, 10, %digit;
  st.global.u64 [%address], %value;
})";

struct Generation {
  std::vector<std::filesystem::path> files;
  std::list<ptx::Module> modules;
  std::map<std::string, const ptx::Module*> by_kernel;
  std::map<std::string, const ptx::Kernel*> used;

  void read_files() {
    for (const auto& path : std::exchange(files, {})) {
      std::ostringstream text;
      text << std::ifstream(path).rdbuf();
      const ptx::Module& module = modules.emplace_back(std::move(text).str());
      for (const std::string& name : module.kernel_names()) by_kernel[name] = &module;
    }
  }
};

struct Code {
  std::mutex mutex;
  std::map<const void*, std::string> names;  // of the kernels, by their host functions
  std::map<int, Generation> generations;
};

// Kernels register before this file's statics are made.
Code& code() {
  static auto& instance = *new Code;
  return instance;
}

}  // namespace

void set_ptx_folder(const std::string& folder) {
  const std::lock_guard lock(code().mutex);
  for (const std::filesystem::path& path : std::filesystem::directory_iterator(folder)) {
    const std::string target = path.stem().extension();
    if (path.extension() != ".ptx" || !target.starts_with(".sm_")) continue;
    code().generations[std::stoi(target.substr(4))].files.push_back(path);
  }
}

int generation_for(int arch) {
  int chosen = 0;
  for (const auto& [generation, files] : code().generations) {
    if ((generation >= 80) == (arch >= 80) && (generation <= arch || !chosen)) chosen = generation;
  }
  return chosen;
}

Function find_function(const void* entry) {
  if (entry == appending_kernel()) {
    static const auto& module = *new ptx::Module(kAppendingKernel);
    return {"append_digit", module.kernel("append_digit")};
  }
  const std::lock_guard lock(code().mutex);
  const std::string& name = code().names.at(entry);
  const int number = generation_for(settings().arch);
  if (!number) throw ptx::Fault("this build has no PTX for sm_" + std::to_string(settings().arch));
  Generation& generation = code().generations[number];
  const ptx::Kernel*& kernel = generation.used[name];
  if (!kernel) {
    generation.read_files();
    const auto module = generation.by_kernel.find(name);
    if (module == generation.by_kernel.end()) {
      throw ptx::Fault("the PTX lacks " + name + ": run `make simulated`");
    }
    kernel = &module->second->kernel(name);
  }
  return {name.substr(0, name.find("_kernel")), *kernel};
}

const void* appending_kernel() { return kAppendingKernel; }

std::map<int, std::map<std::string, std::string>> coverage() {
  const std::lock_guard lock(code().mutex);
  std::map<int, std::map<std::string, std::string>> marks;
  for (const auto& [number, generation] : code().generations) {
    for (const auto& [name, kernel] : generation.used) {
      if (kernel) marks[number][name] = ptx::coverage(*kernel);
    }
  }
  return marks;
}

}  // namespace fastinf::simulated

// What nvcc's host code calls as the module loads.
extern "C" {

void __cudaRegisterFunction(void**, const char* entry, char*, const char* symbol, int, uint3*,
                            uint3*, dim3*, dim3*, int*) {
  fastinf::simulated::code().names[entry] = ptx::readable_name(symbol);
}

void** __cudaRegisterFatBinary(void*) { return nullptr; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}

// Only <<<...>>> reaches these. The last is CUDA 12's.
void __cudaPopCallConfiguration() { abort(); }
void __cudaGetKernel() { abort(); }
void __cudaLaunchKernel() { abort(); }
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) { abort(); }
}
