// Many tokens times the weights, on tensor cores.
//
// A block takes kSide tokens by kSide weight rows, and walks the depth 64 at a time through a ring
// of swizzled stages that cp.async fills. A warp takes half of the tokens and a band of 32 rows.
// At the end it passes its products through shared memory, so that the epilogue moves whole chunks.
#include "cuda/launchers.h"
#include "cuda/linear/epilogue.cuh"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/mma.cuh"
#include "cuda/primitives/shared_tile.cuh"

namespace fastinf::cuda {
namespace {

constexpr int kStageDepth = 64, kRowChunks = kStageDepth / 8;
constexpr int kBandRows = 32;
constexpr int kAsyncStages = 3;
constexpr int kGroupTiles = 8;  // token tiles that sweep the weights together, to share in L2

constexpr int stage_count(int arch) { return arch >= 80 ? kAsyncStages : 2; }

using Tile = SharedTile<kRowChunks>;

// Sixteen tokens of one band, padded against bank conflicts.
struct Products {
  float value[16][kBandRows + 4];
};

template <typename T, int kSize>
FASTINF_DEVICE void write_products(const LinearArgs& args, const Products& products, int band,
                                   int first_token) {
  const int each = band_features(args.epilogue, kBandRows);
#pragma unroll 1
  for (int item = lane_id() * kSize; item < 16 * each; item += kWarpSize * kSize) {
    const int local = item / each, row = item % each;
    const int token = first_token + local, feature = band * each + row;
    if (token >= args.tokens || feature >= args.features) continue;
    Floats<kSize> values, up;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      values[i] = products.value[local][row + i];
      up[i] = products.value[local][(row + each) % kBandRows + i];
    }
    Outputs<T, kSize>(args.epilogue, args.features, token, feature)
        .store(args.epilogue, row_of<T>(args.out, token) + feature, values, up);
  }
}

template <typename T, int kSide>
__global__ void __launch_bounds__(2 * kSide)
    tiled_gemm_kernel(const LinearArgs args, bool chunked_output) {
  constexpr int kBands = kSide / kBandRows, kBlocksM = kSide / 32;
  constexpr int kCopyRows = 2 * kSide / kRowChunks, kCopies = kSide / kCopyRows;
  const int stages = stage_count(ptx::arch());
  const int depth = static_cast<int>(args.depth), tokens = static_cast<int>(args.tokens);
  const int warp_band = warp_id() % kBands, warp_half = warp_id() / kBands;

  const int token_tiles = ceil_div(tokens, kSide), row_tiles = gridDim.x / token_tiles;
  const int group = blockIdx.x / row_tiles / kGroupTiles * kGroupTiles;
  const int group_size = std::min(token_tiles - group, int{kGroupTiles});
  const int in_group = blockIdx.x - group * row_tiles;
  const int first_token = (group + in_group % group_size) * kSide;
  const int first_band = in_group / group_size * kBands;

  Chunk* shared = static_cast<Chunk*>(ptx::shared_memory());
  const auto inputs = [&](int stage) { return Tile{shared + 2 * stage * kSide * kRowChunks}; };
  const auto weights = [&](int stage) { return Tile{inputs(stage).chunks + kSide * kRowChunks}; };

  const int copy_row = thread_id() / kRowChunks, copy_chunk = thread_id() % kRowChunks;
  const T *input_rows[kCopies], *weight_rows[kCopies];
#pragma unroll
  for (int i = 0; i < kCopies; ++i) {
    const int row = copy_row + i * kCopyRows;
    input_rows[i] = row_of<T>(args.x, std::min(first_token + row, tokens - 1));
    weight_rows[i] = band_row<T, kBandRows>(args, first_band + row / kBandRows, row % kBandRows);
  }
  const auto fill = [&](int stage, int begin) {
    const bool valid = begin + copy_chunk * 8 < depth;
    const int k = valid ? begin + copy_chunk * 8 : 0;
    if (begin < depth) {
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        const int row = copy_row + i * kCopyRows;
        copy_or_zero(inputs(stage).at(row, copy_chunk), input_rows[i] + k, valid);
        copy_or_zero(weights(stage).at(row, copy_chunk), weight_rows[i] + k, valid);
      }
    }
    commit_copies();
  };

  ptx::launch_dependents();
  ptx::wait_for_previous_kernel();
  for (int stage = 0; stage < stages - 1; ++stage) fill(stage, stage * kStageDepth);

  float sums[kBlocksM][kBandRows / 8][4] = {};
  for (int begin = 0, stage = 0; begin < depth; begin += kStageDepth) {
    await_copies<kAsyncStages - 2>();  // also: every warp has left the stage that is filled next
    fill((stage == 0 ? stages : stage) - 1, begin + (stages - 1) * kStageDepth);
#pragma unroll
    for (int k = 0; k < kStageDepth / 16; ++k) {
      const Chunk b[2] = {weights(stage).load_b(2 * warp_band, k),
                          weights(stage).load_b(2 * warp_band + 1, k)};
#pragma unroll
      for (int m = 0; m < kBlocksM; ++m) {
        const Chunk a = inputs(stage).load_a(warp_half * kBlocksM + m, k);
#pragma unroll
        for (int n = 0; n < kBandRows / 8; ++n) {
          mma<T>(sums[m][n], a, b[n / 2].word[n % 2 * 2], b[n / 2].word[n % 2 * 2 + 1]);
        }
      }
    }
    stage = stage + 1 == stages ? 0 : stage + 1;
  }

  await_copies<0>();
  Products& products = static_cast<Products*>(ptx::shared_memory())[warp_id()];
#pragma unroll 1
  for (int block = 0; block < kBlocksM; ++block) {
    // The epilogue is long, so it stays in a rolled loop, where registers are picked by test.
#pragma unroll
    for (int m = 0; m < kBlocksM; ++m) {
      if (m != block) continue;
#pragma unroll
      for (int n = 0; n < kBandRows / 8; ++n) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          products.value[quad_id() + i / 2 * 8][8 * n + 2 * quad_slot() + i % 2] = sums[m][n][i];
        }
      }
    }
    ptx::sync_warp();
    const int band = first_band + warp_band,
              token = first_token + (warp_half * kBlocksM + block) * 16;
    chunked_output ? write_products<T, 8>(args, products, band, token)
                   : write_products<T, 1>(args, products, band, token);
    ptx::sync_warp();
  }
}

template <typename T, int kSide>
void launch_with(const LinearArgs& args, const Context& context) {
  const int64_t row_tiles = ceil_div(args.features, band_features(args.epilogue, kSide));
  const LaunchShape shape{
      {row_tiles * ceil_div(args.tokens, kSide)},
      2 * kSide,
      stage_count(context.device.arch) * 2 * kSide * kRowChunks * int{sizeof(Chunk)}};
  launch("tiled_gemm", tiled_gemm_kernel<T, kSide>, shape, context, args,
         is_chunked(args.out, args.epilogue, args.dtype, args.features));
}

}  // namespace

void launch_tiled_gemm(const LinearArgs& args, const LinearPlan& plan, const Context& context) {
  with_half_dtype(args.dtype, [&]<typename T> {
    with_constant<64, 128>(plan.block_rows,
                           [&]<int kSide> { launch_with<T, kSide>(args, context); });
  });
}

}  // namespace fastinf::cuda
