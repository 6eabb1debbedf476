// The boundary between the code that runs on any processor and the kernels of one instruction set.
#pragma once

#include "ops/backend.h"

namespace fastinf::cpu {

struct KernelTable {
  void (*norm)(const NormArgs&);
  void (*epilogue)(const EpilogueArgs&);
  void (*rotary_table)(const RotaryTableArgs&);
  void (*embed)(const EmbedArgs&);
  void (*advance)(const AdvanceArgs&);
  void (*quantize)(const QuantizeArgs&);
  void (*dequantize)(const DequantizeArgs&);
  void (*logprobs)(const LogprobsArgs&);
  void (*scale)(const ScaleArgs&);
  void (*delta_rule)(const DeltaRuleArgs&);
  void (*gather)(const GatherArgs&);

  void (*linear)(const LinearArgs&, const Launch&);
  ScratchSize (*linear_scratch)(const LinearArgs&);
  void (*attention)(const AttentionArgs&, const Launch&);
  ScratchSize (*attention_scratch)(const AttentionArgs&);
  void (*experts)(const ExpertsArgs&, const Launch&);
  ScratchSize (*experts_scratch)(const ExpertsArgs&);
  void (*sample)(const SampleArgs&, const Launch&);
  ScratchSize (*sample_scratch)(const SampleArgs&);
  void (*lora)(const LoraArgs&, const Launch&);
  ScratchSize (*lora_scratch)(const LoraArgs&);
};

namespace baseline {
extern const KernelTable kKernels;
}
namespace portable16 {
extern const KernelTable kKernels;
}
namespace avx2 {
extern const KernelTable kKernels;
}
namespace avxvnni {
extern const KernelTable kKernels;
}
namespace avx512 {
extern const KernelTable kKernels;
}
namespace avx512vnni {
extern const KernelTable kKernels;
}
namespace avx512bf16 {
extern const KernelTable kKernels;
}
namespace dotprod {
extern const KernelTable kKernels;
}
namespace i8mm {
extern const KernelTable kKernels;
}

}  // namespace fastinf::cpu
