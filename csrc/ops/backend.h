// What the bindings ask of a back end. Arguments arrive checked, and no output is empty.
#pragma once

#include <map>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "ops/attention.h"
#include "ops/delta_rule.h"
#include "ops/experts.h"
#include "ops/gather.h"
#include "ops/linear.h"
#include "ops/lora.h"
#include "ops/norm.h"
#include "ops/sample.h"
#include "ops/scale.h"
#include "ops/tokens.h"

namespace fastinf {

using Op = std::variant<NormArgs, LinearArgs, EpilogueArgs, ScaleArgs, AttentionArgs,
                        RotaryTableArgs, EmbedArgs, AdvanceArgs, QuantizeArgs, DequantizeArgs,
                        ExpertsArgs, DeltaRuleArgs, SampleArgs, LogprobsArgs, LoraArgs, GatherArgs>;

struct Device {
  enum class Kind { kCpu, kCuda } kind;
  int index;
  bool operator==(const Device&) const = default;
};

struct ScratchSize {
  int64_t bytes = 0;
  int64_t counters = 0;
};

struct Launch {
  void* stream = nullptr;
  // Programmatic dependent launch: the op may start while earlier ones still run. Only a recording
  // sets this, for there the weights, the KV table and the tokens already cached are known not to
  // change under it.
  bool dependent = false;
  void* scratch = nullptr;      // 64-byte aligned, with any content
  int32_t* counters = nullptr;  // zero before an op, and zero again after it
};

// One op of a recording. Its stream is given at each replay.
struct Step {
  Op op;
  Launch launch;
};

// A failure of the device or its driver, which may pass, as opposed to a wrong argument.
struct DeviceError : std::runtime_error {
  DeviceError(const std::string& message, bool out_of_memory)
      : std::runtime_error(message), out_of_memory(out_of_memory) {}

  bool out_of_memory;
};

// A kernel's name, and a number that tells the instantiations of its template apart.
using KernelId = std::pair<std::string, uintptr_t>;

// The thresholds by which a back end picks its kernels, by name.
using Settings = std::map<std::string, int>;

// A CUDA graph: launches that the device replays as one.
class Graph {
 public:
  virtual ~Graph() = default;
  virtual void launch(void* stream) const = 0;
};

// Immutable, so any number of threads may share one. Failures are exceptions.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::string name() const = 0;
  virtual Device device() const = 0;

  // Depends on the struct alone, never on memory it points to or on the thread count: a recorded
  // op keeps its scratch while those change.
  virtual ScratchSize scratch_size(const Op& op) const = 0;
  virtual void run(const Op& op, const Launch& launch) const = 0;

  // Whether torch's BLAS, followed by our epilogue, beats our own kernel for this product.
  // A quantised weight is dequantised for it first.
  virtual bool prefers_blas(DType dtype, Encoding encoding, int64_t tokens, int64_t weight_rows,
                            int64_t depth) const = 0;

  // Whether torch's SDPA beats our own kernel on sequences of about `rows` tokens and no past.
  // Only a back end that says so is ever given `AttentionArgs::keys_out`.
  virtual bool prefers_sdpa(DType /*dtype*/, int64_t /*rows*/, int /*head_dim*/) const {
    return false;
  }

  // The most tokens in a pass worth recording. In longer ones, launch overhead is negligible.
  virtual int64_t max_recorded_tokens() const = 0;

  // Runs nothing. Null where the back end has no graphs, and a DeviceError where making one fails.
  virtual std::unique_ptr<Graph> make_graph(std::span<const Step> steps) const = 0;

  // The GPU kernels that the steps launch, in order.
  virtual std::vector<KernelId> kernels(std::span<const Step> /*steps*/) const { return {}; }

  virtual Settings tuning() const { return {}; }

  // The kernels and ways of launching that have been turned off, and run as their substitutes.
  virtual std::vector<std::string> disabled() const { return {}; }

  // A back end for the same device with some thresholds changed, for probes and for the tuner.
  // A kernel's name with the value 0 turns that kernel off.
  virtual std::shared_ptr<Backend> tuned(const Settings& /*changes*/) const {
    throw std::invalid_argument(name() + " has no thresholds to change");
  }
};

}  // namespace fastinf
