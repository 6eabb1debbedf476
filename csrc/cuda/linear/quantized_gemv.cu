// One token times 8-bit or 4-bit codes, on CUDA cores, at the speed of memory.
//
// With so few bytes for each weight, instructions are scarce too, and the plain GEMV spends too
// many on its inputs. Here a thread owns 32 columns: it normalises them once, keeps them as floats,
// and walks down the block's rows a band at a time. A row's registers are loaded anew as soon as
// they are used, and the first band is loaded before the wait. Warps leave their sums in shared
// memory and meet only at the end. A depth beyond 32 columns for each thread is taken in several
// sweeps.
#include "cuda/launchers.h"
#include "cuda/linear/epilogue.cuh"
#include "cuda/linear/operands.cuh"
#include "cuda/normalize.cuh"
#include "cuda/primitives/launch.cuh"

namespace fastinf::cuda {
namespace {

constexpr int kRows = 4;  // in a band; the registers hold no more

// The inputs that face one chunk of codes.
template <typename T, Encoding kEncoding>
class Inputs {
  using Loaded = Codes<T, kEncoding>;
  static constexpr int kSize = kPerChunk<T>;

 public:
  // Those past the depth are zero.
  FASTINF_DEVICE void load(const Product& args, const T* x, int column, RowStats stats) {
    Packed<T> pieces[Loaded::kColumns / kSize] = {};
#pragma unroll
    for (int i = 0; i < Loaded::kColumns; i += kSize) {
      if (column + i < args.depth) pieces[i / kSize] = Packed<T>::load(x + column + i);
    }
    if (args.norm.kind != NormKind::kNone) {
#pragma unroll
      for (int i = 0; i < Loaded::kColumns; i += kSize) {
        if (column + i >= args.depth) break;
        Packed<T>& piece = pieces[i / kSize];
        piece = NormColumns<T>(args.norm, column + i).rounded(args.norm, piece, stats);
      }
    }
    total_ = 0;
#pragma unroll
    for (int i = 0; i < Loaded::kColumns; ++i) total_ += values_[i] = pieces[i / kSize][i % kSize];
  }

  // `sum` plus their products with the weights, short of the row's scale.
  FASTINF_DEVICE float dot(const Loaded& codes, float sum) const {
    if constexpr (kEncoding == Encoding::kInt8) {
      return lowered_dot(codes, Loaded::kRaise, sum);
    } else if constexpr (kEncoding == Encoding::kInt8Grouped) {
      // A zero that waits for the last piece keeps ptxas 12.9 from starting all pieces at once,
      // which spills on sm_100.
      const float zero = ptx::arch() >= 100 ? 0 * sum : 0;
      return fmaf(codes.scale(), lowered_dot(codes, Loaded::kRaise, zero), sum);
    } else {
      // Taking the raise off the sum, not off each code, saves a third of the work. It costs five
      // of a float's bits, which only a 16-bit result can spare.
      constexpr float kMiddle = Loaded::kRaise + Loaded::kMiddle,
                      kLower = sizeof(T) == 2 ? 0 : kMiddle;
      const float centred = lowered_dot(codes, kLower, (kLower - kMiddle) * total_);
      return fmaf(codes.scale(), centred,
                  fmaf(fmaf(Loaded::kMiddle, codes.scale(), codes.offset()), total_, sum));
    }
  }

 private:
  FASTINF_DEVICE float lowered_dot(const Loaded& codes, float lower, float sum) const {
#pragma unroll
    for (int i = 0; i < Loaded::kColumns; ++i) sum = fmaf(codes.raised(i) - lower, values_[i], sum);
    return sum;
  }

  float values_[Loaded::kColumns], total_;
};

// Told that an SM holds one block, ptxas takes every register. For sm_120 it then overshoots in the
// smaller blocks, and spills.
constexpr int least_blocks(int arch, Encoding encoding) {
  return arch >= 120 && quantized_gemv_threads(encoding) < 512 ? 0 : 1;
}

template <typename T, Encoding kEncoding>
__global__ void __launch_bounds__(quantized_gemv_threads(kEncoding),
                                  least_blocks(ptx::arch(), kEncoding))
    quantized_gemv_kernel(const Product args, int block_rows) {
  using Loaded = Codes<T, kEncoding>;
  constexpr int kPieces = kGroupColumns / Loaded::kColumns;
  ptx::launch_dependents();
  const int token = blockIdx.y;
  const TokenTile tile = take_tile<1>(args, token);
  const int depth = static_cast<int>(args.depth), features = static_cast<int>(args.features);
  const int first = thread_id() * Loaded::kColumns, step = thread_count() * Loaded::kColumns;
  const int each = band_features(args.epilogue, kRows);
  const int first_band = blockIdx.x * (block_rows / kRows);
  const int bands = std::min(block_rows / kRows, ceil_div(features, each) - first_band);
  const auto row_at = [&](int band, int row) {
    return band_row<T, kEncoding, kRows>(args, tile, first_band + band, row);
  };

  Loaded codes[kRows][kPieces] = {};
  // Calls use(row) for each row of the band that is held, and loads `band` in its place.
  const auto replace_band = [&](int band, int k, auto use) {
    const int left = band < bands ? features - (first_band + band) * each : 0;
#pragma unroll
    for (int half = 0; half < kRows; half += kRows / 2) {
      const int rows = args.epilogue.gated ? left : left - half;
      auto source = row_at(band, half);
      source.skip(k);
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i, ++source) {
        use(half + i);
#pragma unroll
        for (int p = 0; p < kPieces; ++p) {
          if (i < rows && k + p * step < depth) codes[half + i][p] = source.load(p * step);
        }
      }
    }
  };
  replace_band(0, first, [](int) {});

  // At the end a thread takes one feature.
  const int own_band = thread_id() / each, own_row = thread_id() % each;
  const int feature = first_band * each + thread_id();
  const bool writes = own_band < bands && feature < features;
  const float scale = writes ? row_at(own_band, own_row).scale() : 0;
  const float up_scale = writes && each < kRows ? row_at(own_band, own_row + each).scale() : 0;
  if (blockIdx.x == 0) prefetch_norm<T>(args.norm, depth);
  ptx::wait_for_previous_kernel();

  Outputs<T, 1> output{};
  if (writes) output = {args.epilogue, features, token, feature};
  const T* x = row_of<T>(args.x, input_row(args, token));
  float* shared = static_cast<float*>(ptx::shared_memory());
  const RowStats stats = block_stats(args.norm, x, depth, shared);

  float* partials = shared + kBlockStatsFloats;  // [warps][block_rows]
  for (int sweep = 0; sweep < depth; sweep += kPieces * step) {
    const int k = sweep + first;
    if (sweep > 0) replace_band(0, k, [](int) {});
    Inputs<T, kEncoding> inputs[kPieces];
#pragma unroll
    for (int p = 0; p < kPieces; ++p) inputs[p].load(args, x, k + p * step, stats);
#pragma unroll 1
    for (int band = 0; band < bands; ++band) {
      float sums[kRows] = {};
      replace_band(band + 1, k, [&](int row) {
#pragma unroll
        for (int p = 0; p < kPieces; ++p) sums[row] = inputs[p].dot(codes[row][p], sums[row]);
      });
      const float sum = warp_sums(sums);
      if (constexpr int kLanes = kWarpSize / kRows; lane_id() % kLanes == 0) {
        float& partial = partials[warp_id() * block_rows + band * kRows + lane_id() / kLanes];
        partial = sweep > 0 ? partial + sum : sum;
      }
    }
  }

  ptx::sync_block();
  if (!writes) return;
  float product = 0, up = 0;
  partials += own_band * kRows + own_row;
#pragma unroll 4
  for (int warp = 0; warp < warp_count(); ++warp) {
    product += partials[warp * block_rows];
    if (args.epilogue.gated) up += partials[warp * block_rows + each];
  }
  output.store(args.epilogue, row_of<T>(args.out, token) + feature, {product * scale},
               {up * up_scale});
}

}  // namespace

void launch_quantized_gemv(const Product& args, const LinearPlan& plan, const Context& context) {
  const int threads = plan.split_depth / kGroupColumns;
  const LaunchShape shape{
      {ceil_div(args.features, band_features(args.epilogue, plan.block_rows)), args.tile_count},
      threads,
      (kBlockStatsFloats + threads / kWarpSize * plan.block_rows) * int{sizeof(float)}};
  with_dtype(args.dtype, [&]<typename T> {
    with_codes(args.weight, [&]<Encoding kEncoding> {
      launch("quantized_gemv", quantized_gemv_kernel<T, kEncoding>, shape, context, args,
             plan.block_rows);
    });
  });
}

}  // namespace fastinf::cuda
