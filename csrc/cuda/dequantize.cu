// Codes to plain weights, for cuBLAS, at the speed of memory.
//
// Stores are most of the traffic, so they decide the layout: a thread takes eight adjacent columns,
// and a warp writes one run. It does so for kRows rows, all of whose loads come first.
#include <algorithm>

#include "cuda/launchers.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/threads.cuh"
#include "cuda/weights.cuh"

namespace fastinf::cuda {
namespace {

constexpr int kThreads = 128, kRows = 4, kColumns = 8;

template <typename T, Encoding kEncoding>
__global__ void __launch_bounds__(kThreads)
    dequantize_kernel(const DequantizeArgs args, unsigned row_blocks, bool chunked) {
  constexpr int kSize = kPerChunk<T>;
  const int rows = static_cast<int>(args.rows), depth = static_cast<int>(args.depth);
  const int first_row = blockIdx.x / row_blocks * kRows;
  const int column = (blockIdx.x % row_blocks * kThreads + thread_id()) * kColumns;
  ptx::launch_dependents();
  ptx::wait_for_previous_kernel();
  if (column >= depth) return;

  Floats<kColumns> values[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const int row = std::min(first_row + r, rows - 1);
    values[r] = WeightRow<T, kEncoding>(args.weight, depth, row).eight(column);
  }
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (first_row + r >= rows) break;
    T* out = row_of<T>(args.out, first_row + r) + column;
#pragma unroll
    for (int first = 0; first < kColumns; first += kSize) {
      Floats<kSize> piece;
#pragma unroll
      for (int i = 0; i < kSize; ++i) piece[i] = values[r][first + i];
      if (chunked) {
        if (column + first < depth) Packed<T>::narrow(piece).store(out + first);
        continue;
      }
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        if (column + first + i < depth) out[first + i] = from_float<T>(piece[i]);
      }
    }
  }
}

}  // namespace

void launch_dequantize(const DequantizeArgs& args, const Context& context) {
  const int64_t row_blocks = ceil_div(args.depth, kThreads * kColumns);
  const LaunchShape shape{{ceil_div(args.rows, kRows) * row_blocks}, kThreads};
  with_dtype(args.dtype, [&]<typename T> {
    with_codes(args.weight, [&]<Encoding kEncoding> {
      launch("dequantize", dequantize_kernel<T, kEncoding>, shape, context, args,
             static_cast<unsigned>(row_blocks), is_chunked(args.out, {}, args.dtype, args.depth));
    });
  });
}

}  // namespace fastinf::cuda
