#pragma once

namespace fastinf::cpu {

// The cores that this thread may run on, or those that its container's quota pays for if fewer.
int usable_cores();

}  // namespace fastinf::cpu
