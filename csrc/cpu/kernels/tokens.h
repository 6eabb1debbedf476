#pragma once

#include "ops/tokens.h"

namespace fastinf::cpu::FASTINF_ISA {

void rotary_table(const RotaryTableArgs& args);
void embed(const EmbedArgs& args);
void advance(const AdvanceArgs& args);

}  // namespace fastinf::cpu::FASTINF_ISA
