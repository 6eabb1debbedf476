// A quantised weight as plain values. A thread takes whole rows.
#include "cpu/kernels/weights.h"
#include "cpu/threads.h"

namespace fastinf::cpu::FASTINF_ISA {

void dequantize(const DequantizeArgs& args) {
  const WeightLayout layout(args.weight, args.dtype, args.depth);
  const Encoding encoding = args.weight.encoding;
  with_dtype(args.dtype, [&]<typename T>() {
    parallel_rows(args.rows, args.depth, [&](int64_t index) {
      const WeightRow row = layout.at(index);
      T* out = row_of<T>(args.out, index);
      for_lanes(args.depth,
                [&](int64_t i, int lanes) { store(out + i, load_codes(encoding, row, i), lanes); });
    });
  });
}

}  // namespace fastinf::cpu::FASTINF_ISA
