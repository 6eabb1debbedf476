// The instructions that a warp executes as one, on the operands that its lanes left.
#pragma once

#include "emulator/block.h"

namespace fastinf::emulator {

void shuffle(Warp warp);
void ldmatrix(Warp warp);
void ldmatrix_transposed(Warp warp);
void mma_m16n8k8_f16(Warp warp);
void mma_m16n8k16_f16(Warp warp);
void mma_m16n8k16_bf16(Warp warp);

}  // namespace fastinf::emulator
