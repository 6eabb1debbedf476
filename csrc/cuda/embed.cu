// Token ids to vectors. A block takes 256 columns of one token, one for each thread.
#include "cuda/launchers.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/number.cuh"
#include "cuda/primitives/threads.cuh"
#include "cuda/weights.cuh"

namespace fastinf::cuda {
namespace {

constexpr int kThreads = 256;

template <typename T>
FASTINF_DEVICE float look_up(const Lookup& lookup, int64_t token, int width, int column) {
  const int64_t id = lookup.ids ? lookup.ids[token] : token;
  if (id < 0 || id >= lookup.rows) return NAN;
  using enum Encoding;
  const Weight& table = lookup.table;
  switch (table.encoding) {
    case kPlain:
      break;
    case kInt8:
      return round_to<T>(WeightRow<T, kInt8>(table, width, id)[column]);
    case kInt4:
      return round_to<T>(WeightRow<T, kInt4>(table, width, id)[column]);
    case kInt8Grouped:
      return round_to<T>(WeightRow<T, kInt8Grouped>(table, width, id)[column]);
    case kInt4Fp16:
      return round_to<T>(WeightRow<T, kInt4Fp16>(table, width, id)[column]);
    case kMxfp4:
      return round_to<T>(WeightRow<T, kMxfp4>(table, width, id)[column]);
  }
  return to_float(row_of<T>(table, id)[column]);
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    embed_kernel(const EmbedArgs args, unsigned row_blocks) {
  const int token = blockIdx.x / row_blocks;
  const int column = blockIdx.x % row_blocks * kThreads + thread_id();
  ptx::launch_dependents();
  ptx::wait_for_previous_kernel();
  if (column >= args.width) return;
  float value = look_up<T>(args.words, token, args.width, column) * args.scale;
  if (args.types.table.data)
    value = round_to<T>(value) + look_up<T>(args.types, token, args.width, column);
  if (args.positions.table.data) {
    value = round_to<T>(value) + look_up<T>(args.positions, token, args.width, column);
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
