// The linear op for a few tokens, whose cost is reading the weights once.
//
// The tokens are normalised into fp32 scratch. A task is a run of weight rows, and takes their dot
// products with every token, with the depth across the lanes.
#include "cpu/kernels/linear.h"
#include "cpu/kernels/norm.h"
#include "cpu/threads.h"

namespace fastinf::cpu::FASTINF_ISA {
namespace {

// The products that fill the registers.
constexpr int kTileTokens = 4, kTileRows = kRegisters == 32 ? 4 : 3;
constexpr int kTaskFeatures = kRegisters == 32 ? 16 : 24;

// Covers the latency of memory at one core's bandwidth.
constexpr int64_t kPrefetchBytes = 2048;

// Rows of scratch start on a cache line, but never all in one set of the cache.
int64_t token_stride(int64_t depth) { return round_up(depth, 32) + 16; }

// Weights to prefetch while others are multiplied: `step` bytes for each cache line consumed.
struct Ahead {
  const void* base;
  int64_t offset, step;
};

// sums[t][r] = x[t] . weights[r]
template <typename T, int kRows, int kTokens>
FASTINF_INLINE void dot(float (*sums)[kTaskFeatures], int column, const float* x,
                        const T* const* weights, int64_t depth, Ahead ahead) {
  constexpr int kLine = kCacheLine / sizeof(T), kVectors = kLine / kLanes;
  constexpr int kChains = kRows * kTokens == 1 ? min(kVectors, 4) : 1;
  const int64_t stride = token_stride(depth), whole = depth / kLanes * kLanes;

  // The ragged end goes first, so that no call comes between the sums and their registers.
  Vec ends[kRows] = {};
  if (whole < depth) {
    for (int r = 0; r < kRows; ++r) ends[r] = load_part(weights[r] + whole, depth - whole);
  }
  Vec totals[kChains][kRows][kTokens] = {};
  const auto add = [&](int chain, int64_t k, const auto& weight_of) {
    Vec weight[kRows];
    FASTINF_UNROLL
    for (int r = 0; r < kRows; ++r) weight[r] = weight_of(r);
    FASTINF_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const Vec value = load(x + t * stride + k);
      FASTINF_UNROLL
      for (int r = 0; r < kRows; ++r) {
        totals[chain][r][t] = fma(weight[r], value, totals[chain][r][t]);
      }
    }
  };
  const auto add_vector = [&](int chain, int64_t k) {
    add(chain, k, [&](int r) { return load(weights[r] + k); });
  };

  if (whole < depth) add(0, whole, [&](int r) { return ends[r]; });
  int64_t k = 0;
  for (; k + kLine <= whole; k += kLine) {
    FASTINF_UNROLL
    for (int r = 0; r < kRows; ++r, ahead.offset += ahead.step) prefetch(ahead.base, ahead.offset);
    FASTINF_UNROLL
    for (int v = 0; v < kVectors; ++v) add_vector(v % kChains, k + v * kLanes);
  }
  for (; k < whole; k += kLanes) add_vector(0, k);

  FASTINF_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    FASTINF_UNROLL
    for (int r = 0; r < kRows; ++r) {
      Vec total = totals[0][r][t];
      FASTINF_UNROLL
      for (int chain = 1; chain < kChains; ++chain) total += totals[chain][r][t];
      sums[t][column + r] = reduce_sum(total);
    }
  }
}

// One token reads one row at a time, which makes the weights a single stream.
template <typename T>
[[gnu::flatten]] void multiply_one(float (*sums)[kTaskFeatures], const LinearArgs& args,
                                   const float* x, int64_t first_row, int rows) {
  for (int row = 0; row < rows; ++row) {
    const T* weights = row_of<T>(args.weight, first_row + row);
    dot<T, 1, 1>(sums, row, x, &weights, args.depth, {weights, kPrefetchBytes, kCacheLine});
  }
}

// The passes over one tile of rows share out the prefetch of the next.
template <typename T>
[[gnu::flatten]] void multiply_several(float (*sums)[kTaskFeatures], const LinearArgs& args,
                                       const float* x, int64_t first_row, int rows) {
  const int passes = ceil_div(args.tokens, kTileTokens);
  const int64_t tile_bytes = kTileRows * args.weight.stride * sizeof(T);
  for (int row = 0; row < rows; row += kTileRows) {
    const T* weights[kTileRows];
    for (int r = 0; r < kTileRows; ++r) {
      weights[r] = row_of<T>(args.weight, first_row + min(row + r, rows - 1));
    }
    for (int pass = 0; pass < passes; ++pass) {
      const int first = args.tokens * pass / passes, last = args.tokens * (pass + 1) / passes;
      const Ahead ahead{weights[0], max(tile_bytes, kPrefetchBytes) + tile_bytes * pass / passes,
                        ceil_div(kCacheLine, passes)};
      with_count<kTileTokens>(last - first, [&]<int kTokens>() {
        dot<T, kTileRows, kTokens>(sums + first, row, x + first * token_stride(args.depth), weights,
                                   args.depth, ahead);
      });
    }
  }
}

template <typename T>
void run(const LinearArgs& args, float* x) {
  parallel_rows(args.tokens, args.depth, [&](int64_t token) {
    normalise_row(x + token * token_stride(args.depth), row_of<T>(args.x, token), args.norm,
                  args.depth);
  });
  const auto multiply = args.tokens == 1 ? multiply_one<T> : multiply_several<T>;
  const int halves = args.epilogue.gated ? 2 : 1;
  const int64_t work = args.tokens * halves * args.features * args.depth;
  parallel_for(ceil_div(args.features, kTaskFeatures), work, [&](int64_t task) {
    const int64_t first = task * kTaskFeatures;
    const int count = min<int64_t>(kTaskFeatures, args.features - first);
    alignas(kCacheLine) float sums[2][kMaxGemvTokens][kTaskFeatures];
    if (count < kTaskFeatures) __builtin_memset(sums, 0, sizeof(sums));
    for (int half = 0; half < halves; ++half) {
      multiply(sums[half], args, x, half * args.features + first, count);
    }
    finish(args, {0, args.tokens, first, count, sums[0][0], sums[1][0], kTaskFeatures});
  });
}

}  // namespace

ScratchSize gemv_scratch(const LinearArgs& args) {
  return {.bytes = args.tokens * token_stride(args.depth) * int64_t{sizeof(float)}};
}

void gemv(const LinearArgs& args, void* scratch) {
  with_dtype(args.dtype, [&]<typename T>() { run<T>(args, static_cast<float*>(scratch)); });
}

}  // namespace fastinf::cpu::FASTINF_ISA
