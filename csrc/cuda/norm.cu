// LayerNorm and RMSNorm, with the additions before and after them.
//
// One block takes one row. A thread loads up to kHeld pieces of it at once and keeps them in
// registers, so the row is read once; what a very long row has beyond that is read again.
#include "cuda/launchers.h"
#include "cuda/normalize.cuh"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/threads.cuh"

namespace fastinf::cuda {
namespace {

constexpr int kHeld = 4;

template <typename T, int kSize>
__global__ void __launch_bounds__(512) norm_kernel(const NormArgs args) {
  using Piece = Packed<T, kSize>;
  const int64_t row = blockIdx.x;
  const int width = static_cast<int>(args.width);
  const int first = thread_id() * kSize, step = thread_count() * kSize;
  const T* x = row_of<T>(args.x, row);

  const auto add_inputs = [&](Piece piece, int column) {
    if (!args.input_bias && !args.residual.data) return piece;
    const Piece bias = load_optional<T, kSize>(args.input_bias, column);
    const Piece residual =
        load_optional<T, kSize>(args.residual.data, row * args.residual.stride + column);
    Floats<kSize> sum;
#pragma unroll
    for (int i = 0; i < kSize; ++i) sum[i] = piece[i] + bias[i] + residual[i];
    return Piece::narrow(sum);
  };

  ptx::launch_dependents();
  if (row == 0) prefetch_norm<T>(args.norm, width);
  ptx::wait_for_previous_kernel();

  Piece held[kHeld] = {};
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (first + i * step < width) held[i] = Piece::load(x + first + i * step);
  }
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (first + i * step < width) held[i] = add_inputs(held[i], first + i * step);
  }

  const auto for_each_piece = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (first + i * step < width) visit(held[i], first + i * step);
    }
#pragma unroll 1
    for (int column = first + kHeld * step; column < width; column += step) {
      visit(add_inputs(Piece::load(x + column), column), column);
    }
  };
  const auto for_each_value = [&](auto visit) {
    for_each_piece([&](Piece piece, int) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) visit(piece[i]);
    });
  };
  const RowStats stats = row_stats(args.norm, width, for_each_value,
                                   BlockSum(static_cast<float*>(ptx::shared_memory())));

  // Nothing is written until a piece's last read, so an output may be an input.
  for_each_piece([&](Piece piece, int column) {
    Piece result = NormColumns<T, kSize>(args.norm, column).rounded(args.norm, piece, stats);
    if (args.skip.data) {
      const Piece skip = Piece::load(row_of<T>(args.skip, row) + column);
      Floats<kSize> total;
#pragma unroll
      for (int i = 0; i < kSize; ++i) total[i] = result[i] + skip[i];
      result = Piece::narrow(total);
    }
    if (args.sum.data) piece.store(row_of<T>(args.sum, row) + column);
    result.store(row_of<T>(args.out, row) + column);
  });
}

template <typename T, int kSize>
void launch_with(const NormArgs& args, const Context& context) {
  const LaunchShape shape{{args.rows},
                          norm_threads(args, kSize, kHeld, context.device),
                          2 * BlockSum::kFloatsPerCall * sizeof(float)};
  launch("norm", norm_kernel<T, kSize>, shape, context, args);
}

}  // namespace

void launch_norm(const NormArgs& args, const Context& context) {
  with_dtype(args.dtype, [&]<typename T> {
    is_chunked(args) ? launch_with<T, kPerChunk<T>>(args, context)
                     : launch_with<T, 1>(args, context);
  });
}

}  // namespace fastinf::cuda
