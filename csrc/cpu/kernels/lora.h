#pragma once

#include "ops/backend.h"

namespace fastinf::cpu::FASTINF_ISA {

ScratchSize lora_scratch(const LoraArgs& args);
void lora(const LoraArgs& args, const Launch& launch);

}  // namespace fastinf::cpu::FASTINF_ISA
