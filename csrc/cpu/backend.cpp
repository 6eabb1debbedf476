// Built without instruction-set flags: it runs before the processor is known.
#include "cpu/backend.h"

#include <stdexcept>

#include "cpu/instruction_sets.h"
#include "cpu/openmp.h"
#include "cpu/threads.h"

namespace fastinf::cpu {
namespace {

// Up to this many tokens a product is mostly a read of its weights, which no BLAS does faster.
constexpr int64_t kMaxStreamingTokens = 64;

constexpr InstructionSet kPortable{"portable16", &portable16::kKernels};

struct Runner {
  void operator()(const NormArgs& args) const { kernels.norm(args); }
  void operator()(const LinearArgs& args) const { kernels.linear(args, launch); }
  void operator()(const EpilogueArgs& args) const { kernels.epilogue(args); }
  void operator()(const AttentionArgs& args) const { kernels.attention(args, launch); }
  void operator()(const RotaryTableArgs& args) const { kernels.rotary_table(args); }
  void operator()(const EmbedArgs& args) const { kernels.embed(args); }
  void operator()(const AdvanceArgs& args) const { kernels.advance(args); }
  void operator()(const QuantizeArgs& args) const { kernels.quantize(args); }
  void operator()(const DequantizeArgs& args) const { kernels.dequantize(args); }
  void operator()(const ScaleArgs& args) const { kernels.scale(args); }
  void operator()(const DeltaRuleArgs& args) const { kernels.delta_rule(args); }
  void operator()(const ExpertsArgs& args) const { kernels.experts(args, launch); }
  void operator()(const SampleArgs& args) const { kernels.sample(args, launch); }
  void operator()(const LogprobsArgs& args) const { kernels.logprobs(args); }
  void operator()(const LoraArgs& args) const { kernels.lora(args, launch); }
  void operator()(const GatherArgs& args) const { kernels.gather(args); }

  const KernelTable& kernels;
  const Launch& launch;
};

// A recording's ops, which run in one parallel region.
class Steps final : public Graph {
 public:
  Steps(const KernelTable& kernels, std::span<const Step> steps)
      : kernels_(kernels), steps_(steps.begin(), steps.end()) {}

  void launch(void*) const override {
    const Task run = [](const void* erased, int64_t index) {
      const Steps& self = *static_cast<const Steps*>(erased);
      const auto& [op, launch] = self.steps_[index];
      std::visit(Runner{self.kernels_, launch}, op);
    };
    run_steps(steps_.size(), run, this);
  }

 private:
  const KernelTable& kernels_;
  std::vector<Step> steps_;
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const InstructionSet& isa) : isa_(isa) {}

  std::string name() const override { return std::string("cpu-") + isa_.name; }
  Device device() const override { return {Device::Kind::kCpu, 0}; }

  ScratchSize scratch_size(const Op& op) const override {
    if (const auto* args = std::get_if<LinearArgs>(&op)) return isa_.kernels->linear_scratch(*args);
    if (const auto* args = std::get_if<AttentionArgs>(&op)) {
      return isa_.kernels->attention_scratch(*args);
    }
    if (const auto* args = std::get_if<ExpertsArgs>(&op)) {
      return isa_.kernels->experts_scratch(*args);
    }
    if (const auto* args = std::get_if<SampleArgs>(&op)) return isa_.kernels->sample_scratch(*args);
    if (const auto* args = std::get_if<LoraArgs>(&op)) return isa_.kernels->lora_scratch(*args);
    return {};
  }

  void run(const Op& op, const Launch& launch) const override {
    std::visit(Runner{*isa_.kernels, launch}, op);
  }

  std::unique_ptr<Graph> make_graph(std::span<const Step> steps) const override {
    return std::make_unique<Steps>(*isa_.kernels, steps);
  }

  bool prefers_blas(DType dtype, Encoding encoding, int64_t tokens, int64_t,
                    int64_t) const override {
    const bool has_tiles = (dtype == DType::kBFloat16 && isa_.tiles.bfloat16) ||
                           (dtype == DType::kFloat16 && isa_.tiles.float16);
    return encoding == Encoding::kPlain && has_tiles && tokens > kMaxStreamingTokens;
  }

  int64_t max_recorded_tokens() const override { return kMaxStreamingTokens; }

 private:
  InstructionSet isa_;
};

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& isa : detect_instruction_sets()) names.emplace_back(isa.name);
  return names;
}

std::shared_ptr<Backend> make_backend(const std::string& instruction_set) {
  openmp::end_workers_at_fork();
  if (instruction_set == kPortable.name) return std::make_shared<CpuBackend>(kPortable);
  std::string names;
  for (const InstructionSet& isa : detect_instruction_sets()) {
    if (instruction_set == isa.name) return std::make_shared<CpuBackend>(isa);
    names.append(names.empty() ? "" : ", ").append(isa.name);
  }
  throw std::invalid_argument(
      "the CPU instruction set \"" + instruction_set +
      "\" is not available on this machine: set FASTINF_CPU_ISA to one of " + names +
      ", or unset it");
}

}  // namespace fastinf::cpu
