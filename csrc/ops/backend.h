// What the bindings ask of a back end. Arguments arrive checked, and no output is empty.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <variant>

#include "ops/attention.h"
#include "ops/experts.h"
#include "ops/linear.h"
#include "ops/norm.h"
#include "ops/tokens.h"

namespace fastinf {

using Op = std::variant<NormArgs, LinearArgs, EpilogueArgs, AttentionArgs, RotaryTableArgs,
                        EmbedArgs, AdvanceArgs, DequantizeArgs, ExpertsArgs>;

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
  // The op may start while earlier ones still run. Only a recording sets this, for there the
  // weights, the KV table and the tokens already cached are known not to change under it.
  bool dependent = false;
  void* scratch = nullptr;      // 64-byte aligned, with any content
  int32_t* counters = nullptr;  // zero before an op, and zero again after it
};

// Launches that the device replays as one.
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

  // Beyond this, launches are too small a part of a pass for a recording of it to pay.
  virtual int64_t max_recorded_tokens() const = 0;

  // Turns what `enqueue` launches on the stream it is given into a graph; null if there are none.
  virtual std::unique_ptr<Graph> capture(const std::function<void(void*)>& /*enqueue*/) const {
    return nullptr;
  }
};

}  // namespace fastinf
