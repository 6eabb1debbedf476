// Attention for a few queries, whose cost is reading the keys and values once.
//
// A head lies across the lanes, and keys and values are read where they are. They go by in tiles
// that stay in cache while the queries take turns, up to four at a time, with an online softmax.
#include "cpu/kernels/attention.h"

namespace fastinf::cpu::FASTINF_ISA {
namespace {

constexpr int kTileKeys = 32, kTileQueries = 4;

template <typename T>
struct Tile {
  int first_key, count;
  const T* keys[kTileKeys];
  const T* values[kTileKeys];
  const T* later_keys[kTileKeys];  // to prefetch
};

// weights[q][j] = queries[q] . keys[j]
template <typename T, int kQueries>
void multiply_keys(float (*weights)[kTileKeys], const float (*queries)[kHeadStride],
                   const Tile<T>& tile, int head_dim) {
  for (int first = 0; first < tile.count; first += kLanes) {
    Vec partial[kQueries][kLanes];
    for (int j = 0; j < kLanes; j += 2) {
      const T* const* keys = tile.keys + first + j;
      for (int n = 0; n < 2; ++n) {
        prefetch_row(tile.values[first + j + n], head_dim);
        prefetch_row(tile.later_keys[first + j + n], head_dim);
      }
      Vec sums[kQueries][2] = {};
      for_lanes(head_dim, [&](int64_t i, int lanes) {
        const Vec even = load(keys[0] + i, lanes), odd = load(keys[1] + i, lanes);
        FASTINF_UNROLL
        for (int q = 0; q < kQueries; ++q) {
          const Vec query = load(queries[q] + i);
          sums[q][0] = fma(query, even, sums[q][0]);
          sums[q][1] = fma(query, odd, sums[q][1]);
        }
      });
      FASTINF_UNROLL
      for (int q = 0; q < kQueries; ++q) partial[q][j] = sums[q][0], partial[q][j + 1] = sums[q][1];
    }
    for (int q = 0; q < kQueries; ++q) store(weights[q] + first, reduce_rows(partial[q]));
  }
}

// Turns one query's dot products into weights, and returns the factor for its earlier sums.
float weigh(float* weights, const Scoring scoring, QueryBlock& block, int q, int first_key,
            int count) {
  Vec largest = splat(block.maximum[q]);
  for (int j = 0; j < count; j += kLanes) {
    const Ints distance = block.index[q] - first_key - j - kLaneIndex;
    const Vec score = scoring.score(load(weights + j), distance, splat(block.slope[q]));
    const Vec masked = kLaneIndex < count - j ? score : splat(-kInfinity);
    store(weights + j, masked);
    largest = max(masked, largest);
  }
  const float maximum = reduce_max(largest);
  Vec total{};
  for (int j = 0; j < count; j += kLanes) {
    const Vec weight = exp_negative(load(weights + j) - maximum);
    store(weights + j, weight);
    total += weight;
  }
  const float decay = exp_negative(block.maximum[q] - maximum);
  block.maximum[q] = maximum;
  block.total[q] = block.total[q] * decay + reduce_sum(total);
  return decay;
}

// outputs[q] = outputs[q] * decay[q] + weights[q] @ values, for `kVectors` vectors from `first`.
template <typename T, int kQueries, int kVectors>
FASTINF_INLINE void multiply_values(float (*outputs)[kHeadStride], const float* decay,
                                    const float (*weights)[kTileKeys], const Tile<T>& tile,
                                    int first, int lanes) {
  Vec sums[kQueries][kVectors] = {};
  for (int j = 0; j < tile.count; ++j) {
    FASTINF_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Vec value = load(tile.values[j] + first + v * kLanes, lanes);
      FASTINF_UNROLL
      for (int q = 0; q < kQueries; ++q) sums[q][v] = fma(splat(weights[q][j]), value, sums[q][v]);
    }
  }
  FASTINF_UNROLL
  for (int q = 0; q < kQueries; ++q) {
    FASTINF_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float* output = outputs[q] + first + v * kLanes;
      store(output, fma(load(output), splat(decay[q]), sums[q][v]));
    }
  }
}

template <typename T, int kQueries>
void attend_tile(float (*outputs)[kHeadStride], const Scoring& scoring, QueryBlock& block,
                 int first, const Tile<T>& tile, int head_dim) {
  alignas(kCacheLine) float weights[kQueries][kTileKeys];
  multiply_keys<T, kQueries>(weights, block.heads + first, tile, head_dim);
  float decay[kQueries];
  for (int q = 0; q < kQueries; ++q) {
    decay[q] = weigh(weights[q], scoring, block, first + q, tile.first_key, tile.count);
  }
  constexpr int kVectors = kQueries <= 2 ? 4 : 2;
  int i = 0;
  for (; i + kVectors * kLanes <= head_dim; i += kVectors * kLanes) {
    multiply_values<T, kQueries, kVectors>(outputs + first, decay, weights, tile, i, kLanes);
  }
  for (; i < head_dim; i += kLanes) {
    multiply_values<T, kQueries, 1>(outputs + first, decay, weights, tile, i, head_dim - i);
  }
}

}  // namespace

template <typename T>
void attend_decode(const AttentionArgs& args, QueryBlock& block, Slots<T> keys, Slots<T> values,
                   KeyRange range) {
  const Scoring scoring(args);
  const int bytes = round_up(args.head_dim, kLanes) * sizeof(float);
  alignas(kCacheLine) float outputs[kMaxDecodeQueries][kHeadStride];
  for (int q = 0; q < block.queries; ++q) {
    __builtin_memset(outputs[q], 0, bytes);
    block.maximum[q] = kNoScore;
    block.total[q] = 0;
  }

  // A short tile repeats its last key, which is then masked.
  Tile<T> tile;
  for (int j = 0; j < kTileKeys; ++j)
    tile.later_keys[j] = keys[min(range.begin + j, range.end - 1)];
  for (int first = range.begin; first < range.end; first += kTileKeys) {
    tile.first_key = first;
    tile.count = min(kTileKeys, range.end - first);
    for (int j = 0; j < kTileKeys; ++j) {
      tile.keys[j] = tile.later_keys[j];
      tile.values[j] = values[min(first + j, range.end - 1)];
      tile.later_keys[j] = keys[min(first + kTileKeys + j, range.end - 1)];
    }
    for (int q = 0; q < block.queries; q += kTileQueries) {
      with_count<kTileQueries>(block.queries - q, [&]<int kQueries>() {
        attend_tile<T, kQueries>(outputs, scoring, block, q, tile, args.head_dim);
      });
    }
  }
  for (int q = 0; q < block.queries; ++q) __builtin_memcpy(block.heads[q], outputs[q], bytes);
}

template decltype(attend_decode<float>) attend_decode<float>;
template decltype(attend_decode<Float16>) attend_decode<Float16>;
template decltype(attend_decode<BFloat16>) attend_decode<BFloat16>;

}  // namespace fastinf::cpu::FASTINF_ISA
