#pragma once

#include "ops/backend.h"

namespace fastinf::cpu::FASTINF_ISA {

ScratchSize experts_scratch(const ExpertsArgs& args);
void experts(const ExpertsArgs& args, const Launch& launch);

}  // namespace fastinf::cpu::FASTINF_ISA
