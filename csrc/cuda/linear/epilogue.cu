// The epilogue on its own, for products that cuBLAS made. A thread takes kSize adjacent outputs.
#include "cuda/launchers.h"
#include "cuda/linear/epilogue.cuh"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/threads.cuh"

namespace fastinf::cuda {
namespace {

constexpr int kThreads = 128;

template <typename T, int kSize>
__global__ void __launch_bounds__(kThreads)
    epilogue_kernel(const EpilogueArgs args, unsigned row_blocks) {
  const int token = blockIdx.x / row_blocks;
  const int feature = (blockIdx.x % row_blocks * kThreads + thread_id()) * kSize;
  ptx::launch_dependents();
  ptx::wait_for_previous_kernel();
  if (feature >= args.features) return;

  const T* source = row_of<T>(args.products, token) + feature;
  const auto first = Packed<T, kSize>::load(source);
  const auto second =
      load_optional<T, kSize>(args.epilogue.gated ? source : nullptr, args.features);
  const Outputs<T, kSize> outputs(args.epilogue, args.features, token, feature);
  Floats<kSize> products, up;
#pragma unroll
  for (int i = 0; i < kSize; ++i) products[i] = first[i], up[i] = second[i];
  outputs.store(args.epilogue, row_of<T>(args.out, token) + feature, products, up);
}

template <typename T, int kSize>
void launch_with(const EpilogueArgs& args, const Context& context) {
  const int64_t row_blocks = ceil_div(args.features, kThreads * kSize);
  launch("epilogue", epilogue_kernel<T, kSize>, {{args.tokens * row_blocks}, kThreads}, context,
         args, static_cast<unsigned>(row_blocks));
}

}  // namespace

void launch_epilogue(const EpilogueArgs& args, const Context& context) {
  const bool chunked = is_chunked(args.out, args.epilogue, args.dtype, args.features) &&
                       is_chunked(args.products, {}, args.dtype, args.features);
  with_dtype(args.dtype, [&]<typename T> {
    chunked ? launch_with<T, kPerChunk<T>>(args, context) : launch_with<T, 1>(args, context);
  });
}

}  // namespace fastinf::cuda
