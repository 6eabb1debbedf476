// LayerNorm and RMSNorm with their additions. A thread takes whole rows.
#include "cpu/kernels/norm.h"

#include "cpu/threads.h"

namespace fastinf::cpu::FASTINF_ISA {
namespace {

// Each pass adds the inputs up again, and only the last one writes: an output may be any input.
template <typename T>
void norm_row(const NormArgs& args, int64_t row) {
  const Norm norm = args.norm;
  const T* x = row_of<T>(args.x, row);
  const T* bias = static_cast<const T*>(args.input_bias);
  const T* residual = row_of<T>(args.residual, row);
  const T* skip = row_of<T>(args.skip, row);
  T* sum = row_of<T>(args.sum, row);
  T* out = row_of<T>(args.out, row);

  const auto read = [=](int64_t i, int lanes) {
    Vec total = load(x + i, lanes);
    if (bias) total += load(bias + i, lanes);
    if (residual) total += load(residual + i, lanes);
    return bias || residual ? round<T>(total) : total;
  };
  const Statistics statistics = measure(norm, args.width, read);
  for_lanes(args.width, [&](int64_t i, int lanes) {
    const Vec total = read(i, lanes);
    Vec result = normalise<T>(norm, statistics, total, i, lanes);
    if (skip) result += load(skip + i, lanes);
    if (sum) store(sum + i, total, lanes);
    store(out + i, result, lanes);
  });
}

}  // namespace

void norm(const NormArgs& args) {
  with_dtype(args.dtype, [&]<typename T>() {
    parallel_rows(args.rows, args.width, [&](int64_t row) { norm_row<T>(args, row); });
  });
}

}  // namespace fastinf::cpu::FASTINF_ISA
