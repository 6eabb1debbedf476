// A few tokens times the weights, on tensor cores, at the speed of memory.
//
// The weights are the 16-row operand and the tokens the 8-column one. A block takes a band of
// kRows weight rows and kTokens tokens; its warps share out the depth and add up through shared
// memory at the end. Both operands go from global memory straight into fragments. A warp loads its
// next slice of the weights before it multiplies this one, and the first before the wait. Codes
// stay as they are until then: a lane decodes its chunk eight columns at a time, and reads the
// inputs of just those columns.
//
// Where the bands are too few for the SMs, blocks share out the depth as well. They leave their
// sums in scratch, and the one that finishes last adds those up, always in the same order.
#include "cuda/launchers.h"
#include "cuda/linear/epilogue.cuh"
#include "cuda/linear/operands.cuh"
#include "cuda/normalize.cuh"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/mma.cuh"

namespace fastinf::cuda {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;

template <typename T, Encoding kEncoding, int kRows, int kTokens>
struct Shape {
  using Loaded = Codes<T, kEncoding>;
  static constexpr bool kPlain = kEncoding == Encoding::kPlain;
  static constexpr bool kTakesNorm = kPlain || kTokens <= kQuantizedNormTokens;
  // Eight loads a lane; with int4 four, as the inputs for more would not fit in the registers.
  static constexpr int kSliceDepth = kPlain ? 2048 / kRows : 128;
  static constexpr int kStepDepth = 4 * Loaded::kColumns;  // a chunk for each lane of a quad
  static constexpr int kSteps = kSliceDepth / kStepDepth;
  static constexpr int kStepPieces = Loaded::kColumns / 8, kPieces = kSteps * kStepPieces;
  static constexpr int kRoundTokens = std::min(kTokens, 16);  // added up at a time

  struct Shared {
    float partials[kWarps][kRoundTokens][kRows + 4];  // padded against bank conflicts
    RowStats stats[kTokens];
    bool finishes;
  };

  struct Slice {
    Loaded weights[kSteps][kRows / 8];
  };

  // Where in a slice a lane's piece of eight columns starts.
  static FASTINF_DEVICE int column(int piece) {
    return piece / kStepPieces * kStepDepth + quad_slot() * Loaded::kColumns +
           piece % kStepPieces * 8;
  }
};

// The products behind one output; `up` is the second of a gated pair.
struct alignas(8) Pair {
  float product = 0, up = 0;
};

// Each token gets an equal run of lanes.
template <typename T, int kTokens>
FASTINF_DEVICE void write_stats(const Product& args, int first_token, RowStats* stats) {
  constexpr int kLanes = kThreads / kTokens;
  const int depth = static_cast<int>(args.depth), token = thread_id() / kLanes;
  const int end = first_token + token < args.tokens ? depth : 0;
  const auto for_each_value = [&](auto visit) {
#pragma unroll 8
    for (int k = thread_id() % kLanes * 8; k < end; k += kLanes * 8) {
      const auto piece = Packed<T>::load(row_of<T>(args.x, first_token + token) + k);
#pragma unroll
      for (int i = 0; i < 8; ++i) visit(piece[i]);
    }
  };
  const RowStats result =
      row_stats(args.norm, depth, for_each_value, [](float x) { return warp_sum<kLanes>(x); });
  if (thread_id() % kLanes == 0) stats[token] = result;
  ptx::sync_block();
}

template <typename T, Encoding kEncoding, int kRows, int kTokens>
__global__ void __launch_bounds__(kThreads)
    skinny_gemm_kernel(const Product args, int split_depth, Pair* of_splits, int32_t* counters) {
  using S = Shape<T, kEncoding, kRows, kTokens>;
  constexpr int kColumns = kTokens / 8, kStride = kWarps * S::kSliceDepth;
  constexpr bool kMayBeRouted = kTokens <= kRoutedSkinnyTokens;
  auto& shared = *static_cast<typename S::Shared*>(ptx::shared_memory());
  const int tokens = static_cast<int>(args.tokens), splits = gridDim.y;
  const int start = blockIdx.y * split_depth;
  const int end = std::min(start + split_depth, static_cast<int>(args.depth));
  const int band = blockIdx.x / args.tile_count;  // its tiles are neighbours, and share in L2
  ptx::launch_dependents();
  const TokenTile tile = take_tile<kTokens, kMayBeRouted>(args, blockIdx.x % args.tile_count);
  if (tile.begin == tile.end) return;

  WeightRow<T, kEncoding> rows[kRows / 8];
  float scales[kRows / 8];
#pragma unroll
  for (int r = 0; r < kRows / 8; ++r) {
    rows[r] = band_row<T, kEncoding, kRows>(args, tile, band, 8 * r + quad_id());
    scales[r] = rows[r].scale();
  }
  const auto load_slice = [&](int begin) {
    typename S::Slice slice = {};
#pragma unroll
    for (int r = 0; r < kRows / 8; ++r) {
#pragma unroll
      for (int s = 0; s < S::kSteps; ++s) {
        const int k = begin + S::column(s * S::kStepPieces);
        if (k < end) slice.weights[s][r] = rows[r].load(k);
      }
    }
    return slice;
  };

  auto next = load_slice(start + warp_id() * S::kSliceDepth);
  if (S::kTakesNorm && blockIdx.x == 0) prefetch_norm<T>(args.norm, args.depth);
  ptx::wait_for_previous_kernel();

  const bool normed = S::kTakesNorm && args.norm.kind != NormKind::kNone;
  if (normed) write_stats<T, kTokens>(args, tile.begin, shared.stats);
  int input_rows[kColumns];
#pragma unroll
  for (int c = 0; c < kColumns; ++c) {
    const int token = tile.begin + 8 * c + quad_id();
    input_rows[c] = kMayBeRouted ? input_row(args, tile, token) : token;
  }

  float sums[kColumns][kRows / 16][4] = {};
  for (int begin = start + warp_id() * S::kSliceDepth; begin < end; begin += kStride) {
    // Loads return in order, so the inputs, which are near, go ahead of the weights, which are far.
    Packed<T> inputs[S::kPieces][kColumns] = {};
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      const T* x = row_of<T>(args.x, input_rows[c]);
#pragma unroll
      for (int p = 0; p < S::kPieces; ++p) {
        const int k = begin + S::column(p);
        if (k < end && tile.begin + 8 * c + quad_id() < tile.end)
          inputs[p][c] = Packed<T>::load(x + k);
      }
    }
    if (normed) {
#pragma unroll
      for (int p = 0; p < S::kPieces; ++p) {
        const int k = begin + S::column(p);
        if (k >= end) break;
        const NormColumns<T> columns(args.norm, k);
#pragma unroll
        for (int c = 0; c < kColumns; ++c) {
          inputs[p][c] = columns.rounded(args.norm, inputs[p][c], shared.stats[8 * c + quad_id()]);
        }
      }
    }
    const auto slice = next;
    next = load_slice(begin + kStride);
#pragma unroll
    for (int p = 0; p < S::kPieces; ++p) {
#pragma unroll
      for (int m = 0; m < kRows / 16; ++m) {
        const auto& step = slice.weights[p / S::kStepPieces];
        const Chunk upper = step[2 * m].halves(p % S::kStepPieces);
        const Chunk lower = step[2 * m + 1].halves(p % S::kStepPieces);
#pragma unroll
        for (int c = 0; c < kColumns; ++c)
          mma_chunks<T>(sums[c][m], upper, lower, inputs[p][c].bits);
      }
    }
  }

  const int each = band_features(args.epilogue, kRows);
  // Sixteen threads take the band's outputs for each of the block's tokens from `first`.
  const auto for_each_output = [&](int first, auto visit) {
    const int local = thread_id() / 16, token = tile.begin + first + local;
    if (local >= S::kRoundTokens || token >= tile.end) return;
#pragma unroll 1
    for (int row = thread_id() % 16; row < each && band * each + row < args.features; row += 16) {
      visit(local, row, token, band * each + row);
    }
  };
  const auto slot = [&](int split, int token, int feature) -> Pair& {
    return of_splits[(split * tokens + token) * args.features + feature];
  };
  const auto finish = [&](int token, int feature, Pair pair) {
    Outputs<T, 1>(args.epilogue, args.features, token, feature)
        .store(args.epilogue, row_of<T>(args.out, token) + feature, {pair.product}, {pair.up});
  };

#pragma unroll
  for (int round = 0; round < kTokens; round += S::kRoundTokens) {
    if (round > 0) ptx::sync_block();
#pragma unroll
    for (int c = 0; c < S::kRoundTokens / 8; ++c) {
#pragma unroll
      for (int m = 0; m < kRows / 16; ++m) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int token = 8 * c + 2 * quad_slot() + i % 2, row = 16 * m + quad_id() + i / 2 * 8;
          shared.partials[warp_id()][token][row] =
              sums[round / 8 + c][m][i] * scales[2 * m + i / 2];
        }
      }
    }
    ptx::sync_block();
    for_each_output(round, [&](int local, int row, int token, int feature) {
      Pair pair;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        pair.product += shared.partials[warp][local][row];
        if (args.epilogue.gated) pair.up += shared.partials[warp][local][row + each];
      }
      if (splits == 1) return finish(token, feature, pair);
      slot(blockIdx.y, token, feature) = pair;
    });
  }

  if (splits == 1 || !arrives_last(counters + blockIdx.x, splits, shared.finishes)) return;
#pragma unroll 1
  for (int round = 0; round < kTokens; round += S::kRoundTokens) {
    for_each_output(round, [&](int, int, int token, int feature) {
      Pair pair;
#pragma unroll 4
      for (int split = 0; split < splits; ++split) {
        const Pair part = slot(split, token, feature);
        pair = {pair.product + part.product, pair.up + part.up};
      }
      finish(token, feature, pair);
    });
  }
}

Grid grid_of(const Product& args, const LinearPlan& plan) {
  const int64_t bands = ceil_div(args.features, band_features(args.epilogue, plan.block_rows));
  return {bands * args.tile_count, ceil_div(args.depth, plan.split_depth)};
}

template <typename T, Encoding kEncoding, int kRows, int kTokens>
void launch_with(const Product& args, const LinearPlan& plan, const Context& context) {
  const LaunchShape shape{grid_of(args, plan), kThreads,
                          sizeof(typename Shape<T, kEncoding, kRows, kTokens>::Shared)};
  launch("skinny_gemm", skinny_gemm_kernel<T, kEncoding, kRows, kTokens>, shape, context, args,
         plan.split_depth, static_cast<Pair*>(context.scratch), context.counters);
}

}  // namespace

ScratchSize skinny_gemm_scratch(const Product& args, const LinearPlan& plan) {
  const Grid grid = grid_of(args, plan);
  if (grid.y == 1) return {};
  return {grid.y * args.tokens * args.features * int64_t{sizeof(Pair)}, grid.x};
}

void launch_skinny_gemm(const Product& args, const LinearPlan& plan, const Context& context) {
  with_half_dtype(args.dtype, [&]<typename T> {
    if (args.weight.encoding != Encoding::kPlain) {
      return with_codes(args.weight, [&]<Encoding kEncoding> {
        with_constant<8, 16, kQuantizedSkinnySide>(plan.block_tokens, [&]<int kTokens> {
          launch_with<T, kEncoding, kQuantizedSkinnySide, kTokens>(args, plan, context);
        });
      });
    }
    with_constant<16, 32>(plan.block_rows, [&]<int kRows> {
      with_constant<8, 16, 32, 64>(plan.block_tokens, [&]<int kTokens> {
        launch_with<T, Encoding::kPlain, kRows, kTokens>(args, plan, context);
      });
    });
  });
}

}  // namespace fastinf::cuda
