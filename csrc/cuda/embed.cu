// Token ids to vectors. A block takes 256 columns of one token, one for each thread.
#include "cuda/launchers.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/number.cuh"
#include "cuda/primitives/threads.cuh"

namespace fastinf::cuda {
namespace {

constexpr int kThreads = 256;

template <typename T>
FASTINF_DEVICE float look_up(const Lookup& lookup, int64_t token, int column) {
  const int64_t id = lookup.ids ? lookup.ids[token] : token;
  return 0 <= id && id < lookup.rows ? to_float(row_of<T>(lookup.table, id)[column]) : NAN;
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    embed_kernel(const EmbedArgs args, unsigned row_blocks) {
  const int token = blockIdx.x / row_blocks;
  const int column = blockIdx.x % row_blocks * kThreads + thread_id();
  ptx::launch_dependents();
  ptx::wait_for_previous_kernel();
  if (column >= args.width) return;
  float value = look_up<T>(args.words, token, column) * args.scale;
  if (args.types.table.data) value = round_to<T>(value) + look_up<T>(args.types, token, column);
  if (args.positions.table.data) {
    value = round_to<T>(value) + look_up<T>(args.positions, token, column);
  }
  row_of<T>(args.out, token)[column] = from_float<T>(value);
}

}  // namespace

void launch_embed(const EmbedArgs& args, const Context& context) {
  const int64_t row_blocks = ceil_div(args.width, kThreads);
  with_dtype(args.dtype, [&]<typename T> {
    launch("embed", embed_kernel<T>, {{args.tokens * row_blocks}, kThreads}, context, args,
           static_cast<unsigned>(row_blocks));
  });
}

}  // namespace fastinf::cuda
