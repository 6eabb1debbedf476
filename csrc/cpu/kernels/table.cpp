#include "cpu/kernel_table.h"
#include "cpu/kernels/attention.h"
#include "cpu/kernels/delta_rule.h"
#include "cpu/kernels/experts.h"
#include "cpu/kernels/gather.h"
#include "cpu/kernels/linear.h"
#include "cpu/kernels/lora.h"
#include "cpu/kernels/norm.h"
#include "cpu/kernels/quantize.h"
#include "cpu/kernels/sample.h"
#include "cpu/kernels/scale.h"
#include "cpu/kernels/tokens.h"

namespace fastinf::cpu::FASTINF_ISA {

// Constant, so that loading the module runs none of this instruction set.
constinit const KernelTable kKernels{
    .norm = norm,
    .epilogue = epilogue,
    .rotary_table = rotary_table,
    .embed = embed,
    .advance = advance,
    .quantize = quantize,
    .dequantize = dequantize,
    .logprobs = logprobs,
    .scale = scale,
    .delta_rule = delta_rule,
    .gather = gather,
    .linear = linear,
    .linear_scratch = linear_scratch,
    .attention = attention,
    .attention_scratch = attention_scratch,
    .experts = experts,
    .experts_scratch = experts_scratch,
    .sample = sample,
    .sample_scratch = sample_scratch,
    .lora = lora,
    .lora_scratch = lora_scratch,
};

}  // namespace fastinf::cpu::FASTINF_ISA
