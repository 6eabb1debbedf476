// Preloaded by ci/fuzz in place of torch's CPU allocator, which on aarch64 is mimalloc and out
// of AddressSanitizer's sight. New memory is NaN, so reading unwritten scratch shows too.
#include <cstdlib>
#include <cstring>
#include <new>

namespace c10 {

[[gnu::visibility("default")]] void* alloc_cpu(size_t bytes) {
  if (bytes == 0) return nullptr;
  void* memory;
  if (posix_memalign(&memory, 64, bytes)) throw std::bad_alloc();
  return std::memset(memory, 0xff, bytes);
}

[[gnu::visibility("default")]] void free_cpu(void* memory) { std::free(memory); }

}  // namespace c10
