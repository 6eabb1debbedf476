// Samples one token for each draw, with no sort and no atomics.
//
// A block takes one draw at a time, and writes its scores to a row of scratch. It reads that row in
// tiles, of which each thread has two chunks, so that a warp reads 128 adjacent scores at once.
//
// Top-k and top-p find their lowest score by bisection, with one reduction over the block in each
// round. A thread keeps a bit for each tile, and clears it once its part lies below the lower
// bound. So the first few rounds read the row, and the rest read only the likely tokens.
#include "cuda/launchers.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/number.cuh"
#include "cuda/sample/reduce.cuh"

namespace fastinf::cuda {
namespace {

using Scores = Packed<float>;

constexpr int kChunk = kPerChunk<float>;
constexpr int kChunksPerThread = 2;  // of a tile
constexpr int kPerThread = kChunksPerThread * kChunk;
static_assert(kChunk * kWarpSize == kSampleBuckets, "a lane's chunks all have the same buckets");

struct TokenWeight {
  float largest, scale;

  FASTINF_DEVICE float operator()(float score) const {
    return ptx::exp2((score - largest) * scale);
  }
};

FASTINF_DEVICE uint64_t split_mix(uint64_t seed, uint64_t index) {
  uint64_t bits = seed + (index + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

struct HashedNoise {
  uint64_t seed;

  FASTINF_DEVICE explicit HashedNoise(const Draw& draw) : seed(split_mix(draw.key, draw.step)) {}

  FASTINF_DEVICE float operator()(int id) const {
    // The noise is -log(1 - u), which is precise where it is small.
    const uint64_t bits = ~split_mix(seed, id) >> 12;
    const float u = fminf((static_cast<float>(bits) + 0.5f) * 0x1p-52f, 1 - 0x1p-24f);
    return -log1pf(-u);
  }
};

struct GivenNoise {
  const float* row;

  FASTINF_DEVICE float operator()(int id) const { return row[id]; }
};

// In Gumbel-max sampling the largest weight / noise wins.
template <typename Noise>
FASTINF_DEVICE Candidate contender(int id, float weight, const Noise& noise) {
  return {rank_of(weight * ptx::reciprocal(noise(id))), id};
}

// One draw's scores, padded with -inf to whole tiles.
class Row {
 public:
  FASTINF_DEVICE Row(float* scores, int size, BlockReduce& reduce)
      : scores_(scores), size_(size), reduce_(reduce) {}

  template <typename T>
  FASTINF_DEVICE void write(const SampleArgs& args, const Draw& draw) {
    const T* logits = row_of<T>(args.logits, draw.row);
    const uint32_t* mask = draw.mask < 0 ? nullptr : row_of<uint32_t>(args.masks, draw.mask);
    // A warp writes one run of each tile, so that a lane's offsets in it are constants.
    const int start = warp_id() * kPerThread * kWarpSize + lane_id();
    for (int first = start; first < size_; first += tile_size()) {
      Floats<kPerThread> values;  // all are loaded before any is stored, so that the loads overlap
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
        const int id = first + i * kWarpSize;
        const int inside = id < args.vocabulary ? id : 0;
        const float logit = to_float(logits[inside]);
        const uint32_t word = mask ? mask[inside / 32] : ~0u;
        values[i] = id == inside && (word >> lane_id() & 1) ? logit : -INFINITY;
      }
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) scores_[first + i * kWarpSize] = values[i];
    }
    ptx::sync_block();
    for (int index = thread_id(); index < draw.edit_count; index += thread_count()) {
      const ScoreEdit edit = args.edits[draw.first_edit + index];
      if (edit.token < 0 || edit.token >= args.vocabulary) continue;
      const float score = scores_[edit.token] + edit.bias;
      scores_[edit.token] =
          (score < 0 ? score * edit.repetition : score / edit.repetition) - edit.penalty;
    }
    ptx::sync_block();
  }

  // Every path ends in a barrier, after which no thread reads the scores.
  FASTINF_DEVICE int64_t pick(const SampleArgs& args, int index, float* shared_sums) {
    const Draw& draw = args.draws[index];
    Candidate best;
    Tally finite;
    for_each([&](int id, float score) {
      best.keep_better({rank_of(score), id});
      if (score > -INFINITY) finite.min = fminf(finite.min, score);
      return score > -INFINITY;
    });
    best = reduce_(best);
    const float largest = score_of(best.rank);
    if (largest != largest) return kNotFinite;
    if (largest == -INFINITY) return kNothingAllowed;
    if (draw.temperature == 0) return best.index;
    if (largest == INFINITY) return kNotFinite;

    const TokenWeight weight{largest, kLog2E / fmaxf(draw.temperature, float{kMinTemperature})};
    if (draw.top_k > 0 || draw.top_p < 1 || draw.min_p > 0 || args.noise.data) {
      return sample_truncated(args, index, weight, reduce_(finite).min);
    }
    return sample_by_buckets(draw, weight, shared_sums);
  }

 private:
  static FASTINF_DEVICE int tile_size() { return kPerThread * thread_count(); }

  // Calls `visit(id, score)` for this thread's tokens, which says whether the token is still a
  // candidate. Those that are not may or may not be visited again.
  template <typename Visit>
  FASTINF_DEVICE void for_each(const Visit& visit) {
    for (int bit = 0; bit < 32 && bit * tile_size() < size_; ++bit) {
      if (!(live_ >> bit & 1)) continue;
      bool live = false;
      // In a row of more than 32 tiles, several share a bit.
#pragma unroll 1
      for (int tile = bit * tile_size(); tile < size_; tile += 32 * tile_size()) {
        const auto first = [&](int c) {
          return tile + (c * thread_count() + thread_id()) * kChunk;
        };
        Scores chunks[kChunksPerThread];
#pragma unroll
        for (int c = 0; c < kChunksPerThread; ++c) chunks[c] = Scores::load(scores_ + first(c));
#pragma unroll
        for (int i = 0; i < kPerThread; ++i) {
          live |= visit(first(i / kChunk) + i % kChunk, chunks[i / kChunk][i % kChunk]);
        }
      }
      if (!live) live_ &= ~(1u << bit);
    }
  }

  // The total weight of the scores from `low` up. The lower ones are candidates no more.
  FASTINF_DEVICE float mass(TokenWeight weight, float low) {
    Tally total;
    for_each([&](int, float score) {
      if (score >= low) total.sum += weight(score);
      return score >= low;
    });
    return reduce_(total).sum;
  }

  // The highest key from `low` to `high` at which the weight of the tokens from it up reaches
  // `target`, or else `low`. Each round moves a bound past the middle, and on to the next key.
  template <typename Key, typename Weigh>
  FASTINF_DEVICE float threshold(const Key& key_of, const Weigh& weight, float target, float low,
                                 float high) {
    while (low < high) {
      const float middle = 0.5f * low + 0.5f * high, pivot = middle > low ? middle : high;
      Tally tally;  // the weight and the lowest key from the pivot up, and the highest key below
      for_each([&](int id, float score) {
        if (const float key = key_of(id, score); key >= pivot) {
          tally.sum += weight(score);
          tally.min = fminf(tally.min, key);
          return true;
        } else {
          tally.max = fmaxf(tally.max, key);
          return key >= low;
        }
      });
      tally = reduce_(tally);
      if (tally.sum < target) {
        high = tally.max;
      } else {
        low = tally.min;
        if (tally.sum == target) break;
      }
    }
    return low;
  }

  // `low` is the smallest finite score.
  FASTINF_DEVICE int sample_truncated(const SampleArgs& args, int index, TokenWeight weight,
                                      float low) {
    const Draw& draw = args.draws[index];
    const auto by_score = [](int, float score) { return score; };
    // Orders the scores that equal `low` as top_p prefers them, beneath all the higher scores.
    const auto by_id = [&](int id, float score) {
      const int place = args.ties == Ties::kHighestIds ? size_ - 1 - id : id;
      return score > low ? 0.f : score == low ? -static_cast<float>(place) : -INFINITY;
    };
    float last_tie = -static_cast<float>(size_);
    bool reports_tie = false;
    if (draw.top_k > 0) {
      low = threshold(by_score, [](float) { return 1.f; }, draw.top_k, low, weight.largest);
    }
    if (draw.top_p < 1) {
      const float target = fmaxf(draw.top_p * mass(weight, low), 1.f);
      low = threshold(by_score, weight, target, low, weight.largest);
      if (args.ties == Ties::kReport) {
        // The border falls among equals if the target is still reached without one of them.
        reports_tie = mass(weight, low) - weight(low) >= target;
      } else {
        last_tie = threshold(by_id, weight, target, last_tie, 0.f);
      }
    }
    const auto race = [&](const auto& noise) {
      Candidate best;
      for_each([&](int id, float score) {
        if (by_id(id, score) >= last_tie && weight(score) >= draw.min_p) {
          best.keep_better(contender(id, weight(score), noise));
        }
        return true;
      });
      return best;
    };
    const GivenNoise given{row_of<float>(args.noise, index)};
    const int winner = reduce_(args.noise.data ? race(given) : race(HashedNoise(draw))).index;
    if (!reports_tie) return winner;
    const bool is_on_border = scores_[winner] == low;
    ptx::sync_block();
    return is_on_border ? kTied : winner;
  }

  // `shared_sums` has a float for each warp and bucket.
  FASTINF_DEVICE int sample_by_buckets(const Draw& draw, TokenWeight weight, float* shared_sums) {
    Floats<kChunk> sums{};
#pragma unroll 2
    for (int first = thread_id() * kChunk; first < size_; first += thread_count() * kChunk) {
      const Scores chunk = Scores::load(scores_ + first);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) sums[i] += weight(chunk[i]);
    }
    ptx::store_shared(reinterpret_cast<Chunk*>(shared_sums) + thread_id(),
                      Scores::narrow(sums).bits);
    ptx::sync_block();

    const HashedNoise noise(draw);
    Candidate best_bucket, best_member;
    for (int bucket = thread_id(); bucket < kSampleBuckets; bucket += thread_count()) {
      float sum = 0;
      for (int warp = 0; warp < warp_count(); ++warp) {
        sum += shared_sums[warp * kSampleBuckets + bucket];
      }
      best_bucket.keep_better(contender(-1 - bucket, sum, noise));
    }
    const int first = -1 - reduce_(best_bucket).index + thread_id() * kSampleBuckets;
    for (int id = first; id < size_; id += thread_count() * kSampleBuckets) {
      best_member.keep_better(contender(id, weight(scores_[id]), noise));
    }
    return reduce_(best_member).index;
  }

  float* scores_;
  int size_;
  BlockReduce& reduce_;
  uint32_t live_ = ~0u;
};

template <typename T>
__global__ void __launch_bounds__(kMaxRowThreads)
    sample_kernel(const SampleArgs args, float* scratch, int size) {
  auto* shared = static_cast<char*>(ptx::shared_memory());
  BlockReduce reduce(shared);
  ptx::wait_for_previous_kernel();
  for (int index = blockIdx.x; index < args.count; index += gridDim.x) {
    Row row(scratch + int64_t{size} * blockIdx.x, size, reduce);
    row.write<T>(args, args.draws[index]);
    const int64_t token =
        row.pick(args, index, reinterpret_cast<float*>(shared + BlockReduce::kSharedBytes));
    if (thread_id() == 0) args.tokens[index] = token;
  }
}

// With no draws there are no scores to write: a block finds the largest logit of one row.
template <typename T>
__global__ void __launch_bounds__(kMaxRowThreads) greedy_kernel(const SampleArgs args) {
  ptx::wait_for_previous_kernel();
  const T* logits = row_of<T>(args.logits, blockIdx.x);
  const int token = argmax(logits, args.vocabulary);
  if (thread_id() > 0) return;
  const float largest = to_float(logits[token]);
  args.tokens[blockIdx.x] = largest != largest     ? +kNotFinite
                            : largest == -INFINITY ? +kNothingAllowed
                                                   : token;
}

int padded_size(const SampleArgs& args) {
  const int tile = kPerThread * threads_for_row(args.vocabulary);
  return ceil_div(args.vocabulary, tile) * tile;
}

// A block of a real vocabulary fills an SM, so more blocks would only take more scratch.
int blocks_for(const SampleArgs& args, const DeviceProperties& device) {
  return std::min(args.count, device.sm_count);
}

}  // namespace

ScratchSize sample_scratch(const SampleArgs& args, const DeviceProperties& device) {
  if (!args.draws) return {};
  return {.bytes = int64_t{sizeof(float)} * padded_size(args) * blocks_for(args, device)};
}

void launch_sample(const SampleArgs& args, const Context& context) {
  const int threads = threads_for_row(args.vocabulary);
  if (!args.draws) {
    const LaunchShape shape{{args.count}, threads, kWarpSize * sizeof(Candidate)};
    with_dtype(args.dtype,
               [&]<typename T> { launch("greedy", greedy_kernel<T>, shape, context, args); });
    return;
  }
  const int shared_bytes = BlockReduce::kSharedBytes + threads * sizeof(Chunk);
  const LaunchShape shape{{blocks_for(args, context.device)}, threads, shared_bytes};
  with_dtype(args.dtype, [&]<typename T> {
    launch("sample", sample_kernel<T>, shape, context, args, static_cast<float*>(context.scratch),
           padded_size(args));
  });
}

}  // namespace fastinf::cuda
