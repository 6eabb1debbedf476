#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ops/backend.h"

namespace fastinf::cpu {

// The instruction sets that are in this binary and run on this processor, best first.
std::vector<std::string> instruction_sets();

// Throws std::invalid_argument for a name that `instruction_sets` does not list, other than
// "portable16": the kernels at the width of AVX-512 in plain C++, for tests on any processor.
std::shared_ptr<Backend> make_backend(const std::string& instruction_set);

}  // namespace fastinf::cpu
