#pragma once

#include "ops/gather.h"

namespace fastinf::cpu::FASTINF_ISA {

void gather(const GatherArgs& args);

}  // namespace fastinf::cpu::FASTINF_ISA
