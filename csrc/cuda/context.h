// What launchers know of the GPU and of the call. Plain host C++.
#pragma once

#include "ops/backend.h"

namespace fastinf::cuda {

struct DeviceProperties {
  int arch;  // of the code that runs: 80 where a newer GPU runs PTX made for sm_80
  int sm_count;
  int max_shared_bytes;  // for one block
};

struct Context : Launch {
  DeviceProperties device;
};

struct Grid {
  int64_t x = 1, y = 1, z = 1;
};

struct LaunchShape {
  Grid grid;
  int threads;
  int shared_bytes = 0;
};

}  // namespace fastinf::cuda
