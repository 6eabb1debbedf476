// The linear op for a few tokens, whose cost is reading the weights once.
//
// The tokens are normalised into fp32 scratch, and dot products have the depth across the lanes.
// One core reads memory faster in several distant streams than in one. So the features are cut into
// bands, a task goes down a few rows of each side by side, and a register tile has one row of each.
#include "cpu/kernels/linear.h"
#include "cpu/kernels/norm.h"
#include "cpu/threads.h"

namespace fastinf::cpu::FASTINF_ISA {
namespace {

constexpr int kMaxStreams = 4;
constexpr int kTaskRows = 8;  // of each band
constexpr int64_t kPrefetchBytes = 1024;

// The tokens whose sums fill the registers.
constexpr int tile_tokens(int streams) { return kRegisters * 3 / 4 / streams; }

// Rows of scratch start on a cache line, but never all in one set of the cache.
int64_t token_stride(int64_t depth) { return round_up(depth, 32) + 16; }

// A task's sums for one token are [bands of both halves, kTaskRows], with room to load a vector.
constexpr int kSumsStride = 2 * kMaxStreams * kTaskRows;

// What to prefetch after each weight row: from `offset`, `step` bytes for each cache line read.
struct Ahead {
  int64_t offset, step;
};

// totals[t][s] += token(t) * weight(s). The smaller side stays in registers; the other passes by.
template <int kTokens, int kStreams, typename Token, typename Weight>
FASTINF_INLINE void multiply_step(Vec (&totals)[kTokens][kStreams], const Token& token,
                                  const Weight& weight) {
  constexpr bool kHoldsWeights = kStreams <= kTokens;
  constexpr int kHeld = min(kStreams, kTokens), kPassing = max(kStreams, kTokens);
  Vec held[kHeld];
  FASTINF_UNROLL
  for (int h = 0; h < kHeld; ++h) held[h] = in_register(kHoldsWeights ? weight(h) : token(h));
  FASTINF_UNROLL
  for (int p = 0; p < kPassing; ++p) {
    Vec passing = kHoldsWeights ? token(p) : weight(p);
    if constexpr (kHeld > 1) passing = in_register(passing);
    FASTINF_UNROLL
    for (int h = 0; h < kHeld; ++h) {
      Vec& total = kHoldsWeights ? totals[p][h] : totals[h][p];
      total = fma(held[h], passing, total);
    }
  }
}

// sums[t * kSumsStride + s * kTaskRows] = x[t] . weights[s]
template <typename T, int kStreams, int kTokens>
[[gnu::flatten, gnu::noinline]] void dot(float* sums, const float* x, const T* const* weights,
                                         int64_t depth, Ahead ahead) {
  constexpr int kLine = kCacheLine / sizeof(T), kSums = kTokens * kStreams;
  constexpr int kChains = kTokens == 1 ? min(2, kLine / kLanes) : 1;
  const int64_t stride = token_stride(depth), whole = depth / kLanes * kLanes;

  Vec totals[kChains][kTokens][kStreams] = {};
  const auto add = [&](int chain, int64_t k, const auto& weight) {
    multiply_step(totals[chain], [&](int t) { return load(x + t * stride + k); }, weight);
  };
  const auto add_vector = [&](int chain, int64_t k) {
    add(chain, k, [&](int s) { return load(weights[s] + k); });
  };

  // The ragged end goes first, so that no call comes between the sums and their registers.
  if (whole < depth) {
    Vec ends[kStreams];
    for (int s = 0; s < kStreams; ++s) ends[s] = load_part(weights[s] + whole, depth - whole);
    add(0, whole, [&](int s) { return ends[s]; });
  }
  int64_t k = 0;
  for (; k + kLine <= whole; k += kLine, ahead.offset += ahead.step) {
    FASTINF_UNROLL
    for (int s = 0; s < kStreams; ++s) prefetch(weights[s], ahead.offset);
    FASTINF_UNROLL
    for (int v = 0; v < kLine / kLanes; ++v) add_vector(v % kChains, k + v * kLanes);
  }
  for (; k < whole; k += kLanes) add_vector(0, k);

  FASTINF_UNROLL
  for (int first = 0; first < kSums; first += kLanes) {
    Vec rows[kLanes];
    FASTINF_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      const int t = (first + i) / kStreams, s = (first + i) % kStreams;
      rows[i] = t < kTokens ? totals[0][t][s] : Vec{};
      if (kChains == 2 && t < kTokens) rows[i] += totals[kChains - 1][t][s];
    }
    const Vec reduced = reduce_rows(rows);
    FASTINF_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      const int t = (first + i) / kStreams, s = (first + i) % kStreams;
      if (t < kTokens) sums[t * kSumsStride + s * kTaskRows] = reduced[i];
    }
  }
}

// With more tokens than a tile holds, the passes over a row share out the prefetch of the next.
template <typename T, int kStreams>
void multiply(float* sums, const LinearArgs& args, const float* x, const T* const* weights) {
  constexpr int kTileTokens = tile_tokens(kStreams);
  const int tokens = args.tokens, passes = ceil_div(tokens, kTileTokens);
  const int64_t row_bytes = args.weight.stride * sizeof(T);
  Ahead ahead{kPrefetchBytes + (passes > 1 ? row_bytes : 0), ceil_div(kCacheLine, passes)};
  for (int first = 0, left = passes; left > 0; --left) {
    const int count = (tokens - first) / left;
    with_count<kTileTokens>(count, [&]<int kTokens>() {
      dot<T, kStreams, kTokens>(sums + first * kSumsStride, x + first * token_stride(args.depth),
                                weights, args.depth, ahead);
    });
    first += count;
    ahead.offset += row_bytes / kCacheLine * ahead.step;
  }
}

template <typename T, int kStreams>
void run(const LinearArgs& args, const float* x) {
  // The two halves of a gated pair are streams already.
  const int halves = args.epilogue.gated ? 2 : 1;
  const int bands = kStreams % halves == 0 ? kStreams / halves : kStreams;
  const int64_t tasks = ceil_div(args.features, bands * kTaskRows);
  parallel_for(tasks, args.tokens * halves * args.features * args.depth, [&](int64_t task) {
    const auto first_of = [&](int band) { return (band * tasks + task) * kTaskRows; };
    alignas(kCacheLine) float sums[kMaxGemvTokens * kSumsStride];
    __builtin_memset(sums, 0, args.tokens * kSumsStride * sizeof(float));
    for (int first = 0; first < halves * bands; first += kStreams) {
      for (int row = 0; row < kTaskRows; ++row) {
        const T* weights[kStreams];
        for (int s = 0; s < kStreams; ++s) {
          const int half = first + s >= bands, band = first + s - half * bands;
          const int64_t feature = min(first_of(band) + row, args.features - 1);
          weights[s] = row_of<T>(args.weight, half * args.features + feature);
        }
        multiply<T, kStreams>(sums + first * kTaskRows + row, args, x, weights);
      }
    }
    for (int band = 0; band < bands && first_of(band) < args.features; ++band) {
      const int64_t count = min<int64_t>(kTaskRows, args.features - first_of(band));
      const float* values = sums + band * kTaskRows;
      finish(args, {0, args.tokens, first_of(band), count, values, values + bands * kTaskRows,
                    kSumsStride});
    }
  });
}

}  // namespace

ScratchSize gemv_scratch(const LinearArgs& args) {
  return {.bytes = args.tokens * token_stride(args.depth) * int64_t{sizeof(float)}};
}

void gemv(const LinearArgs& args, void* scratch) {
  float* x = static_cast<float*>(scratch);
  with_dtype(args.dtype, [&]<typename T>() {
    parallel_rows(args.tokens, args.depth, [&](int64_t token) {
      normalise_row(x + token * token_stride(args.depth), row_of<T>(args.x, token), args.norm,
                    args.depth);
    });
    // Where registers are few, a stream less widens each weight for more tokens.
    if constexpr (kRegisters == 16) {
      if (args.tokens > tile_tokens(kMaxStreams)) return run<T, kMaxStreams - 1>(args, x);
    }
    run<T, kMaxStreams>(args, x);
  });
}

}  // namespace fastinf::cpu::FASTINF_ISA
