#pragma once

#include "cuda/context.h"

namespace fastinf::cuda {

// Hands each op to its launcher. The real device and the emulator derive from it.
class KernelBackend : public Backend {
 public:
  explicit KernelBackend(DeviceProperties properties) : properties_(properties) {}

  ScratchSize scratch_size(const Op& op) const override;
  void run(const Op& op, const Launch& launch) const override;
  bool prefers_blas(DType dtype, Encoding encoding, int64_t tokens, int64_t weight_rows,
                    int64_t depth) const override;
  bool prefers_sdpa(DType dtype, int64_t rows, int head_dim) const override;
  int64_t max_recorded_tokens() const override { return 256; }

 protected:
  DeviceProperties properties_;
};

}  // namespace fastinf::cuda
