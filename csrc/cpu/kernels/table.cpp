#include "cpu/kernel_table.h"
#include "cpu/kernels/attention.h"
#include "cpu/kernels/linear.h"
#include "cpu/kernels/norm.h"
#include "cpu/kernels/tokens.h"

namespace fastinf::cpu::FASTINF_ISA {
namespace {

void linear(const LinearArgs& args, const Launch& launch) {
  (args.tokens <= kMaxGemvTokens ? gemv : gemm)(args, launch.scratch);
}

ScratchSize linear_scratch(const LinearArgs& args) {
  return (args.tokens <= kMaxGemvTokens ? gemv_scratch : gemm_scratch)(args);
}

}  // namespace

// Constant, so that loading the module runs none of this instruction set.
constinit const KernelTable kKernels{
    .norm = norm,
    .epilogue = epilogue,
    .rotary_table = rotary_table,
    .embed = embed,
    .advance = advance,
    .linear = linear,
    .linear_scratch = linear_scratch,
    .attention = attention,
    .attention_scratch = attention_scratch,
};

}  // namespace fastinf::cpu::FASTINF_ISA
