// Sampling and log-probabilities. A thread takes whole rows, and sorts nothing.
//
// The pass that finds the largest score also keeps the largest of each of some groups. A cut among
// those few is a lower bound of the row's own, and mostly leaves a short list of candidates. Top-k
// finds its lowest score in that list by bisection. Top-p needs none: it picks a winner, weighs the
// higher scores to see whether the winner is kept, and if not picks again among those.
#include "cpu/kernels/sample.h"

#include "cpu/kernels/argmax.h"
#include "cpu/kernels/functions.h"
#include "cpu/kernels/storage.h"
#include "cpu/threads.h"

namespace fastinf::cpu::FASTINF_ISA {
namespace {

constexpr int kMaxTasks = 32;     // each needs scratch for one row
constexpr int kWorkPerToken = 8;  // in multiply-adds, roughly
constexpr int kSparse = 16;       // moving candidates together pays once one in so many is left
constexpr int kGroups = 1024;     // whose largest scores bound a cut

// The sum of `term(i)` for each vector of a row. Two levels keep a large term from absorbing the
// many small ones that follow it.
template <typename Term>
FASTINF_FLATTEN FASTINF_INLINE float sum_row(int size, const Term& term) {
  constexpr int kBlock = 64 * kLanes;
  Vec total{};
  for (int first = 0; first < size; first += kBlock) {
    Vec part{};
    for (int i = first, end = min(first + kBlock, size); i < end; i += kLanes) part += term(i);
    total += part;
  }
  return reduce_sum(total);
}

template <typename Body>
FASTINF_INLINE void for_each_lane(Ints where, const Body& body) {
  for (uint32_t bits = lane_bits(where); bits; bits &= bits - 1) body(__builtin_ctz(bits));
}

// The vector of a row that starts at `i`, with -inf beyond the row's end.
template <typename T>
FASTINF_INLINE Vec load_logits(const T* logits, int i, int size) {
  if (i + kLanes <= size) return load(logits + i);
  return kLaneIndex < size - i ? load_part(logits + i, size - i) : splat(-kInfinity);
}

struct TokenWeight {
  float largest, inverse_temperature;

  FASTINF_INLINE Vec operator()(Vec scores) const {
    return exp_negative((scores - largest) * inverse_temperature);
  }
};

// Replaces an index, or a vector of them, with that output of the generator SplitMix64.
template <typename Words>
FASTINF_INLINE void split_mix(uint64_t seed, Words& bits) {
  bits = seed + (bits + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  bits ^= bits >> 31;
}

// Keeps the id with the largest weight / noise among those that are offered.
class GumbelMax {
 public:
  // `noise` is the caller's row for the draw, or null.
  GumbelMax(const Draw& draw, const float* noise) : seed_(draw.step), noise_(noise) {
    split_mix(draw.key, seed_);
  }

  // A quick test, which few tokens pass once some have been offered.
  FASTINF_INLINE Ints may_win(Ints ids, Vec weights) const {
    Vec least_noise{};
    if (noise_) {
      for (int lane = 0; lane < kLanes; ++lane) least_noise[lane] = noise_[ids[lane]];
    } else {  // the first 24 bits of `uniform`
      using Words = uint64_t __attribute__((vector_size(8 * kLanes)));
      Words bits = __builtin_convertvector(ids, Words);
      split_mix(seed_, bits);
      least_noise = to_float(__builtin_convertvector(~bits >> 40, Ints)) * 0x1p-24f;
    }
    return ~(weights < best_ * least_noise);
  }

  // Returns whether the token has taken the lead.
  bool offer(int id, float weight) {
    const float least_noise = noise_ ? noise_[id] : uniform(id);
    if (weight < best_ * least_noise) return false;
    const float ratio = weight / (noise_ ? least_noise : -__builtin_log1pf(-least_noise));
    if (!(ratio > best_)) return false;
    best_ = ratio, winner_ = id;
    return true;
  }

  int winner() const { return winner_; }

 private:
  // The hashed noise is -log(1 - u) of this u, which is precise where it is small, and never below
  // u.
  FASTINF_INLINE float uniform(int id) const {
    uint64_t hash = id;
    split_mix(seed_, hash);
    const int64_t bits = ~hash >> 12;
    return min((static_cast<float>(bits) + 0.5f) * 0x1p-52f, 1 - 0x1p-24f);
  }

  uint64_t seed_;
  const float* noise_;
  float best_ = -1;
  int winner_ = 0;
};

// The tokens that a draw may still pick, in the order of their ids: at first, all of them.
class Candidates {
 public:
  static constexpr auto kOneEach = [](Vec) { return splat(1); };

  // How the candidates stand to one score.
  struct Standing {
    float mass_above, next_above;
    int equals;
  };

  // `scores` is padded with -inf to whole vectors, and `ids` is room for as many.
  Candidates(float* scores, int32_t* ids, int size) : scores_(scores), ids_(ids), size_(size) {}

  // The total weight of the scores from `low` up.
  float mass(const TokenWeight& weight, float low) const {
    return sum_row(size_, [&](int i) {
      const Vec x = load(scores_ + i);
      return x >= low ? weight(x) : Vec{};
    });
  }

  Standing standing(const TokenWeight& weight, float score) const {
    Vec next = splat(kInfinity);
    Ints equals{};
    const float mass = sum_row(size_, [&](int i) {
      const Vec x = load(scores_ + i);
      next = x > score ? min(next, x) : next;
      equals -= x == score;
      return x > score ? weight(x) : Vec{};
    });
    return {mass, -reduce_max(-next), static_cast<int>(reduce_sum(to_float(equals)))};
  }

  // The highest score from `low` to `high` at which the weight of the scores from it up reaches
  // `target`, or else `low`. Each round moves a bound past the middle, and on to the next score.
  template <typename Weigh>
  float threshold(const Weigh& weight, float target, float low, float high) {
    while (low < high) {
      const float middle = 0.5f * low + 0.5f * high, pivot = middle > low ? middle : high;
      Vec above = splat(kInfinity), below = splat(-kInfinity);
      Ints count{};
      const float mass = sum_row(size_, [&](int i) {
        const Vec x = load(scores_ + i);
        above = x >= pivot ? min(above, x) : above;
        below = x >= pivot ? below : max(below, x);
        count -= x >= pivot;
        return x >= pivot ? weight(x) : Vec{};
      });
      if (mass < target) {
        high = reduce_max(below);
        continue;
      }
      low = -reduce_max(-above);
      if (reduce_sum(to_float(count)) * kSparse <= size_) drop_below(low);
      if (mass == target) break;
    }
    return low;
  }

  // Calls `visit(ids, scores)` for each vector that has a score from `low` up. A lane of padding
  // has an id that may lie beyond the vocabulary.
  template <typename Visit>
  FASTINF_FLATTEN FASTINF_INLINE void for_each(float low, const Visit& visit) const {
    for (int i = 0; i < size_; i += kLanes) {
      const Vec x = load(scores_ + i);
      if (!lane_bits(x >= low)) continue;
      Ints ids = kLaneIndex + i;
      if (packed_) __builtin_memcpy(&ids, ids_ + i, sizeof(ids));
      visit(ids, x);
    }
  }

  void drop_below(float low) {
    int kept = 0;
    for_each(low, [&](Ints ids, Vec x) {
      for_each_lane(x >= low, [&](int lane) { ids_[kept] = ids[lane], scores_[kept++] = x[lane]; });
    });
    for (size_ = kept; size_ % kLanes; ++size_) ids_[size_] = 0, scores_[size_] = -kInfinity;
    packed_ = true;
  }

 private:
  float* scores_;
  int32_t* ids_;
  int size_;
  bool packed_ = false;  // until then a candidate's place is its id
};

// A draw that has cuts, or the caller's noise.
class TruncatedDraw {
 public:
  // `low` is the smallest finite score, and `maxima` are the groups' largest.
  TruncatedDraw(const SampleArgs& args, int index, Candidates candidates, Candidates maxima,
                TokenWeight weight, float low)
      : args_(args),
        draw_(args.draws[index]),
        noise_(row_of<float>(args.noise, index)),
        candidates_(candidates),
        maxima_(maxima),
        weight_(weight),
        low_(low) {}

  int64_t pick() {
    if (draw_.top_k > 0) {
      narrow(Candidates::kOneEach, draw_.top_k);
      low_ = candidates_.threshold(Candidates::kOneEach, draw_.top_k, low_, weight_.largest);
    }
    if (draw_.top_p >= 1) return race().id;

    const float target = max(draw_.top_p * candidates_.mass(weight_, low_), 1.f);
    narrow(weight_, target);
    for (;;) {
      const Winner winner = race();
      const auto [mass_above, next_above, equals] = candidates_.standing(weight_, winner.score);
      if (mass_above >= target) {
        low_ = next_above;
        continue;
      }
      const float needed = __builtin_ceilf((target - mass_above) / weight_(splat(winner.score))[0]);
      if (needed >= equals) return winner.id;
      if (args_.ties == Ties::kReport) return kTied;
      low_ = winner.score;
      const int kept = static_cast<int>(needed);
      return (args_.ties == Ties::kLowestIds ? race(0, kept) : race(equals - kept, equals)).id;
    }
  }

 private:
  struct Winner {
    int id;
    float score;
  };

  // Drops the candidates beneath a score from which the maxima alone reach the `target` weight.
  template <typename Weigh>
  void narrow(const Weigh& weight, float target) {
    const float bound = maxima_.threshold(weight, target, low_, weight_.largest);
    if (bound > low_) candidates_.drop_below(low_ = bound);
  }

  // Picks among the scores from `low_` up that min_p keeps. Of those that equal `low_`, in the
  // order of their ids, only the places from `first_tie` and below `end_tie` take part.
  Winner race(int first_tie = 0, int end_tie = kMaxVocabulary) const {
    // A bound a little below min_p's own, so that rounding leaves the decision to the weights.
    const float least =
        weight_.largest + __builtin_logf(draw_.min_p / 2) / weight_.inverse_temperature;
    GumbelMax tokens(draw_, noise_);
    float score = weight_.largest;
    int ties = 0;
    candidates_.for_each(max(least, low_), [&](Ints ids, Vec x) {
      const Vec weights = weight_(x);
      const Ints may_win = tokens.may_win(min(ids, Ints{} + (args_.vocabulary - 1)), weights);
      for_each_lane((x == low_) | ((x > low_) & may_win), [&](int lane) {
        if (x[lane] == low_ && (ties++ < first_tie || ties > end_tie)) return;
        if (weights[lane] >= draw_.min_p && tokens.offer(ids[lane], weights[lane])) score = x[lane];
      });
    });
    return {tokens.winner(), score};
  }

  const SampleArgs& args_;
  const Draw& draw_;
  const float* noise_;
  Candidates candidates_, maxima_;
  TokenWeight weight_;
  float low_;
};

int padded_size(const SampleArgs& args) { return round_up(args.vocabulary, kSampleBuckets); }

template <typename T>
void write_scores(const SampleArgs& args, const Draw& draw, float* scores) {
  const T* logits = row_of<T>(args.logits, draw.row);
  const uint32_t* mask = draw.mask < 0 ? nullptr : row_of<uint32_t>(args.masks, draw.mask);
  const Bits lane_bit = (Bits{} + 1) << kLaneIndex;
  const int size = args.vocabulary;
  int i = 0;
  for (; i < size; i += kLanes) {
    Vec x = load_logits(logits, i, size);
    if (mask) x = (lane_bit & mask[i / 32] >> i % 32) != 0 ? x : splat(-kInfinity);
    store(scores + i, x);
  }
  for (; i < padded_size(args); i += kLanes) store(scores + i, splat(-kInfinity));

  for (int index = 0; index < draw.edit_count; ++index) {
    const auto [token, bias, repetition, penalty] = args.edits[draw.first_edit + index];
    if (token < 0 || token >= size) continue;
    const float score = scores[token] + bias;
    scores[token] = (score < 0 ? score * repetition : score / repetition) - penalty;
  }
}

int sample_by_buckets(const Draw& draw, const float* scores, int size, const TokenWeight& weight) {
  Vec sums[kSampleBuckets / kLanes] = {};
  for (int i = 0; i < size / kLanes; ++i) {
    sums[i % (kSampleBuckets / kLanes)] += weight(load(scores + i * kLanes));
  }
  GumbelMax buckets(draw, nullptr), members(draw, nullptr);
  for (int b = 0; b < kSampleBuckets; ++b) buckets.offer(-1 - b, sums[b / kLanes][b % kLanes]);
  for (int id = -1 - buckets.winner(); id < size; id += kSampleBuckets) {
    members.offer(id, weight(splat(scores[id]))[0]);
  }
  return members.winner();
}

template <typename T>
int64_t pick_greedy(const T* logits, int size) {
  const int64_t token = argmax(logits, size);
  const float largest = load(logits + token, 1)[0];
  return largest != largest ? kNotFinite : largest == -kInfinity ? kNothingAllowed : token;
}

int64_t pick(const SampleArgs& args, int index, float* scores, int32_t* ids) {
  const Draw& draw = args.draws[index];
  const int size = padded_size(args), groups = min(size, kGroups);
  if (draw.temperature == 0) return pick_greedy(scores, size);
  float maxima[kGroups];  // a token's group is the remainder of its id
  for (int i = 0; i < groups; i += kLanes) store(maxima + i, splat(-kInfinity));
  Vec highs = splat(-kInfinity), lows = splat(kInfinity);
  Ints nan{};
  for (int i = 0; i < size; i += kLanes) {
    const Vec x = load(scores + i);
    store(maxima + i % kGroups, max(x, load(maxima + i % kGroups)));
    lows = min(x > -kInfinity ? x : splat(kInfinity), lows);
    nan |= x != x;
  }
  for (int i = 0; i < groups; i += kLanes) highs = max(load(maxima + i), highs);
  const float largest = reduce_max(highs);
  if (lane_bits(nan) || largest == kInfinity) return kNotFinite;
  if (largest == -kInfinity) return kNothingAllowed;

  const TokenWeight weight{largest, 1 / max(draw.temperature, kMinTemperature)};
  if (draw.top_k > 0 || draw.top_p < 1 || draw.min_p > 0 || args.noise.data) {
    int32_t group_ids[kGroups];
    const Candidates row(scores, ids, size), best_of_groups(maxima, group_ids, groups);
    return TruncatedDraw(args, index, row, best_of_groups, weight, -reduce_max(-lows)).pick();
  }
  return sample_by_buckets(draw, scores, size, weight);
}

// Fills `values` and `ids` with the `count` largest logits, in order. Few logits beat the last of
// those that were found before them, so nearly all vectors cost one comparison.
template <typename T>
void find_largest(const T* logits, int size, int count, float* values, int64_t* ids) {
  int found = 0;
  for (int i = 0; i < size; i += kLanes) {
    const Vec x = load_logits(logits, i, size);
    for_each_lane(found < count ? kLaneIndex < size - i : x > values[count - 1], [&](int lane) {
      if (found == count && x[lane] <= values[count - 1]) return;
      found = min(found + 1, count);
      int place = found - 1;
      for (; place > 0 && values[place - 1] < x[lane]; --place) {
        values[place] = values[place - 1];
        ids[place] = ids[place - 1];
      }
      values[place] = x[lane];
      ids[place] = i + lane;
    });
  }
}

template <typename T>
void logprobs_row(const LogprobsArgs& args, int64_t index) {
  const T* logits = row_of<T>(args.logits, args.rows ? args.rows[index] : index);
  const int size = args.vocabulary;
  float* out = args.out + index * (1 + args.top);
  int64_t* ids = args.top_ids + index * args.top;

  Vec highs = splat(-kInfinity);
  for (int i = 0; i < size; i += kLanes) highs = max(load_logits(logits, i, size), highs);
  const float largest = reduce_max(highs);
  const float log_total = __builtin_logf(
      sum_row(size, [&](int i) { return exp_negative(load_logits(logits, i, size) - largest); }));

  const int64_t token = args.tokens[index];
  out[0] = token >= 0 && token < size ? load(logits + token, 1)[0] : __builtin_nanf("");
  if (log_total != log_total) {
    for (int j = 0; j < args.top; ++j) out[1 + j] = log_total, ids[j] = kNotFinite;
  } else if (args.top > 0) {
    find_largest(logits, size, args.top, out + 1, ids);
  }
  for (int j = 0; j <= args.top; ++j) out[j] = out[j] - largest - log_total;
}

}  // namespace

ScratchSize sample_scratch(const SampleArgs& args) {
  if (!args.draws) return {};
  constexpr int64_t kBytesPerToken = sizeof(float) + sizeof(int32_t);
  return {.bytes = kBytesPerToken * padded_size(args) * min(args.count, kMaxTasks)};
}

void sample(const SampleArgs& args, const Launch& launch) {
  if (!args.draws) {
    with_dtype(args.dtype, [&]<typename T>() {
      parallel_rows(args.count, args.vocabulary, [&](int64_t row) {
        args.tokens[row] = pick_greedy(row_of<T>(args.logits, row), args.vocabulary);
      });
    });
    return;
  }
  // There are no more tasks than threads, so that each thread's scratch stays in its cache.
  const int size = padded_size(args);
  const int64_t work = int64_t{kWorkPerToken} * args.count * size;
  const int tasks = min(min(args.count, kMaxTasks), threads_for(work));
  int next = 0;
  parallel_for(tasks, work, [&](int64_t task) {
    float* scores = static_cast<float*>(launch.scratch) + 2 * task * size;
    for (int i; (i = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < args.count;) {
      with_dtype(args.dtype, [&]<typename T>() { write_scores<T>(args, args.draws[i], scores); });
      args.tokens[i] = pick(args, i, scores, reinterpret_cast<int32_t*>(scores + size));
    }
  });
}

void logprobs(const LogprobsArgs& args) {
  with_dtype(args.dtype, [&]<typename T>() {
    parallel_rows(args.count, int64_t{kWorkPerToken} * args.vocabulary,
                  [&](int64_t index) { logprobs_row<T>(args, index); });
  });
}

}  // namespace fastinf::cpu::FASTINF_ISA
