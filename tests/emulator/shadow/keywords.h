// What nvcc gives every .cu file without an include.
#pragma once

#include <math.h>

#include "emulator/thread.h"

#define __global__
#define __host__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)

#define threadIdx (::fastinf::emulator::running->index)
#define blockIdx (::fastinf::emulator::running->uniforms->block_index)
#define blockDim (::fastinf::emulator::running->uniforms->block_size)
#define gridDim (::fastinf::emulator::running->uniforms->grid_size)
