#pragma once

#include "cuda/context.h"

namespace fastinf::cuda {

// Turns each op into calls of kernels. runtime.cpp derives from it, and launches them.
class KernelBackend : public Backend {
 public:
  explicit KernelBackend(DeviceProperties properties) : properties_(properties) {}

  ScratchSize scratch_size(const Op& op) const override;
  bool prefers_blas(DType dtype, Encoding encoding, int64_t tokens, int64_t weight_rows,
                    int64_t depth) const override;
  bool prefers_sdpa(DType dtype, int64_t rows, int head_dim) const override;
  int64_t max_recorded_tokens() const override { return 8192; }
  std::vector<KernelId> kernels(std::span<const Step> steps) const override;
  Settings tuning() const override { return settings_of(properties_); }
  std::vector<std::string> disabled() const override { return disabled_in(properties_); }

 protected:
  // Hands the op's kernels to `sink`, in the order in which they must run.
  void for_each_kernel(const Op& op, const Launch& launch, const KernelSink& sink) const;

  DeviceProperties properties_;
};

}  // namespace fastinf::cuda
