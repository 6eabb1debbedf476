// A few tokens times the weights, on tensor cores, at the speed of memory.
//
// The weights are the 16-row operand and the tokens the 8-column one. A block takes a band of
// kRows weight rows and kTokens tokens; its warps share out the depth and add up through shared
// memory at the end. Both operands go from global memory straight into fragments. A warp loads its
// next slice of the weights before it multiplies this one, and the first before the wait.
//
// Where the bands are too few for the SMs, blocks share out the depth as well. They leave their
// sums in scratch, and the one that finishes last adds those up, always in the same order.
#include "cuda/launchers.h"
#include "cuda/linear/epilogue.cuh"
#include "cuda/normalize.cuh"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/mma.cuh"

namespace fastinf::cuda {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
constexpr int kStepDepth = 32;  // a chunk for each lane of a quad

template <int kRows, int kTokens>
struct Shape {
  static constexpr int kSteps = 64 / kRows;  // for eight loads a lane
  static constexpr int kSliceDepth = kSteps * kStepDepth;
  static constexpr int kRoundTokens = std::min(kTokens, 16);  // added up at a time

  struct Shared {
    float partials[kWarps][kRoundTokens][kRows + 4];  // padded against bank conflicts
    RowStats stats[kTokens];
    bool finishes;
  };

  struct Slice {
    Chunk weights[kSteps][kRows / 8];
  };
};

// The products behind one output; `up` is the second of a gated pair.
struct alignas(8) Pair {
  float product = 0, up = 0;
};

// Each token gets an equal run of lanes.
template <typename T, int kTokens>
FASTINF_DEVICE void write_stats(const LinearArgs& args, int first_token, RowStats* stats) {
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

template <typename T, int kRows, int kTokens>
__global__ void __launch_bounds__(kThreads)
    skinny_gemm_kernel(const LinearArgs args, int split_depth, Pair* of_splits, int32_t* counters) {
  using S = Shape<kRows, kTokens>;
  constexpr int kColumns = kTokens / 8, kStride = kWarps * S::kSliceDepth;
  auto& shared = *static_cast<typename S::Shared*>(ptx::shared_memory());
  const int tokens = static_cast<int>(args.tokens), splits = gridDim.y;
  const int start = blockIdx.y * split_depth;
  const int end = std::min(start + split_depth, static_cast<int>(args.depth));
  const int token_blocks = ceil_div(tokens, kTokens);  // neighbours, so that they share in L2
  const int band = blockIdx.x / token_blocks, first_token = blockIdx.x % token_blocks * kTokens;
  const int lane_depth = quad_slot() * 8;

  const T* rows[kRows / 8];
#pragma unroll
  for (int r = 0; r < kRows / 8; ++r) rows[r] = band_row<T, kRows>(args, band, 8 * r + quad_id());
  const auto load_slice = [&](int begin) {
    typename S::Slice slice = {};
#pragma unroll
    for (int r = 0; r < kRows / 8; ++r) {
#pragma unroll
      for (int s = 0; s < S::kSteps; ++s) {
        const int k = begin + s * kStepDepth + lane_depth;
        if (k < end) slice.weights[s][r] = ptx::load_streaming(rows[r] + k);
      }
    }
    return slice;
  };

  ptx::launch_dependents();
  auto next = load_slice(start + warp_id() * S::kSliceDepth);
  if (blockIdx.x == 0) prefetch_norm<T>(args.norm, args.depth);
  ptx::wait_for_previous_kernel();

  const bool normed = args.norm.kind != NormKind::kNone;
  if (normed) write_stats<T, kTokens>(args, first_token, shared.stats);

  float sums[kColumns][kRows / 16][4] = {};
  for (int begin = start + warp_id() * S::kSliceDepth; begin < end; begin += kStride) {
    // Loads return in order, so the inputs, which are near, go ahead of the weights, which are far.
    Packed<T> inputs[S::kSteps][kColumns] = {};
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      const int token = first_token + 8 * c + quad_id();
#pragma unroll
      for (int s = 0; s < S::kSteps; ++s) {
        const int k = begin + s * kStepDepth + lane_depth;
        if (k < end && token < tokens) inputs[s][c] = Packed<T>::load(row_of<T>(args.x, token) + k);
      }
    }
    if (normed) {
#pragma unroll
      for (int s = 0; s < S::kSteps; ++s) {
        const int k = begin + s * kStepDepth + lane_depth;
        if (k >= end) break;
        const NormColumns<T> columns(args.norm, k);
#pragma unroll
        for (int c = 0; c < kColumns; ++c) {
          inputs[s][c] = columns.rounded(args.norm, inputs[s][c], shared.stats[8 * c + quad_id()]);
        }
      }
    }
    const auto slice = next;
    next = load_slice(begin + kStride);
#pragma unroll
    for (int s = 0; s < S::kSteps; ++s) {
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
#pragma unroll
        for (int m = 0; m < kRows / 16; ++m) {
          mma_chunks<T>(sums[c][m], slice.weights[s][2 * m], slice.weights[s][2 * m + 1],
                        inputs[s][c].bits);
        }
      }
    }
  }

  const int each = band_features(args.epilogue, kRows);
  // Sixteen threads take the band's outputs for each of the block's tokens from `first`.
  const auto for_each_output = [&](int first, auto visit) {
    const int local = thread_id() / 16, token = first_token + first + local;
    if (local >= S::kRoundTokens || token >= tokens) return;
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
          shared.partials[warp_id()][token][row] = sums[round / 8 + c][m][i];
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

Grid grid_of(const LinearArgs& args, const LinearPlan& plan) {
  const int64_t bands = ceil_div(args.features, band_features(args.epilogue, plan.block_rows));
  return {bands * ceil_div(args.tokens, plan.block_tokens), ceil_div(args.depth, plan.split_depth)};
}

template <typename T, int kRows, int kTokens>
void launch_with(const LinearArgs& args, const LinearPlan& plan, const Context& context) {
  const LaunchShape shape{grid_of(args, plan), kThreads,
                          sizeof(typename Shape<kRows, kTokens>::Shared)};
  launch("skinny_gemm", skinny_gemm_kernel<T, kRows, kTokens>, shape, context, args,
         plan.split_depth, static_cast<Pair*>(context.scratch), context.counters);
}

}  // namespace

ScratchSize skinny_gemm_scratch(const LinearArgs& args, const LinearPlan& plan) {
  const Grid grid = grid_of(args, plan);
  if (grid.y == 1) return {};
  return {grid.y * args.tokens * args.features * int64_t{sizeof(Pair)}, grid.x};
}

void launch_skinny_gemm(const LinearArgs& args, const LinearPlan& plan, const Context& context) {
  with_half_dtype(args.dtype, [&]<typename T> {
    with_constant<16, 32>(plan.block_rows, [&]<int kRows> {
      with_constant<8, 16, 32, 64>(plan.block_tokens, [&]<int kTokens> {
        launch_with<T, kRows, kTokens>(args, plan, context);
      });
    });
  });
}

}  // namespace fastinf::cuda
