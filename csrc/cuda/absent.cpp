#include <stdexcept>

#include "cuda/runtime.h"

namespace fastinf::cuda {

std::vector<std::string> architectures() { return {}; }
int runtime_version() { return 0; }
int driver_version() { return 0; }

std::shared_ptr<Backend> make_backend(int) {
  throw std::runtime_error(
      "this fastinf was built without CUDA kernels: reinstall it without FASTINF_CUDA=OFF");
}

}  // namespace fastinf::cuda
