// The columns of a matrix in another order. A thread takes whole rows.
#include "cpu/kernels/gather.h"

#include "cpu/kernels/storage.h"
#include "cpu/threads.h"

namespace fastinf::cpu::FASTINF_ISA {

void gather(const GatherArgs& args) {
  with_dtype(args.dtype, [&]<typename T>() {
    parallel_rows(args.rows, args.width, [&](int64_t row) {
      const T* x = row_of<T>(args.x, row);
      T* out = row_of<T>(args.out, row);
      for (int64_t column = 0; column < args.width; ++column) out[column] = x[args.order[column]];
    });
  });
}

}  // namespace fastinf::cpu::FASTINF_ISA
