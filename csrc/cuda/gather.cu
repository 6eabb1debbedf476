// The columns of a matrix in another order. A thread takes one element, and a warp writes one run.
#include "cuda/launchers.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/number.cuh"
#include "cuda/primitives/threads.cuh"

namespace fastinf::cuda {
namespace {

constexpr int kThreads = 256;

template <typename T>
__global__ void __launch_bounds__(kThreads)
    gather_kernel(const GatherArgs args, unsigned row_blocks) {
  const int64_t row = blockIdx.x / row_blocks;
  const int column = blockIdx.x % row_blocks * kThreads + thread_id();
  const int source = column < args.width ? args.order[column] : 0;
  ptx::launch_dependents();
  ptx::wait_for_previous_kernel();
  if (column < args.width) row_of<T>(args.out, row)[column] = row_of<T>(args.x, row)[source];
}

}  // namespace

void launch_gather(const GatherArgs& args, const Context& context) {
  const int64_t row_blocks = ceil_div(args.width, kThreads);
  with_dtype(args.dtype, [&]<typename T> {
    launch("gather", gather_kernel<T>, {{args.rows * row_blocks}, kThreads}, context, args,
           static_cast<unsigned>(row_blocks));
  });
}

}  // namespace fastinf::cuda
