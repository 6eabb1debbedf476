// Logits to sampled tokens, and to log-probabilities. Neither op writes the logits, and the result
// for one row never depends on the other rows or on the number of threads.
#pragma once

#include "ops/types.h"

namespace fastinf {

// Kernels count tokens in fp32, which is exact up to here.
inline constexpr int64_t kMaxVocabulary = 1 << 24;

// Written in a token's place.
inline constexpr int64_t kNotFinite = -1;       // a score is NaN, or is +inf and not drawn greedily
inline constexpr int64_t kNothingAllowed = -2;  // every score is -inf
inline constexpr int64_t kTied = -3;            // see Ties::kReport

inline constexpr int kSampleBuckets = 128;
inline constexpr float kMinTemperature = 1e-30f;  // a lower one counts as this

// Changes one token's score, in fp32. A token outside the vocabulary is ignored.
//   score += bias; score = score < 0 ? score * repetition : score / repetition; score -= penalty
struct ScoreEdit {
  int32_t token;
  float bias, repetition, penalty;
};

// The parameters of one sampled token. Kernels trust its indices.
struct Draw {
  uint64_t key, step;
  int32_t row;                     // of the logits; draws may share one
  int32_t mask;                    // a row of the masks, or -1
  int32_t first_edit, edit_count;  // these name no token twice
  int32_t top_k;                   // 0 for none
  float top_p, min_p;              // 1 and 0 for none
  float temperature;               // 0 for a greedy draw
};

// Which tokens top_p keeps where its border falls among equal scores.
enum class Ties : int32_t {
  kLowestIds,
  kHighestIds,
  kReport,  // all of them, and the result is kTied if one wins: only then can the choice matter
};

// For each draw, with the order and the meanings of transformers' logits processors:
//  1. The scores are the logits in fp32, with -inf where the mask's bit is 0, and then the edits.
//  2. A greedy draw takes the first of the largest scores. For any other, a token has the weight
//     exp((score - largest score) / temperature).
//  3. top_k keeps the k largest scores, and all that equal the last of them.
//  4. top_p keeps the fewest of those that hold this share of their weight: the largest scores, and
//     among equals those that `ties` names.
//  5. min_p keeps those with at least this weight.
//  6. The kept token with the largest weight / noise(id) wins. The noise is exponential, so this is
//     Gumbel-max sampling, and logits that differ by rounding change the winner only in a near tie.
// A draw with none of 3 to 5 needs less noise in two rounds. Bucket b holds the tokens with
// id % kSampleBuckets == b. The largest total weight / noise(-1 - b) picks one, and 6 picks in it.
//
// noise(i) = -log(((hash(hash(key, step), i) >> 12) + 0.5) / 2^52), where hash(seed, i) is output i
// of the generator SplitMix64. So sampling has no state. A caller may give the noise instead, as
// torch.multinomial would draw it, and then every draw takes one round.
struct SampleArgs {
  DType dtype;
  int count, vocabulary;
  int64_t* tokens;  // [count]
  Matrix logits;
  const Draw* draws;  // [count]; where absent, draw i is greedy from row i, with no mask or edits
  const ScoreEdit* edits;
  Matrix masks;  // of uint32, optional: a token is bit id % 32 of word id / 32
  Matrix noise;  // of fp32, optional: [count, vocabulary]
  Ties ties;
};

// For each i, with x = log_softmax(logits[rows[i]]) in fp32:
//   out[i][0] = x[tokens[i]], or NaN for a token outside the vocabulary
//   top_ids[i] = the ids of the `top` largest logits, largest first, and among equals the lowest
//   out[i][1 + j] = x[top_ids[i][j]], which has the bits of out[i][0] if it is the same token
// Logits with no softmax (a NaN, a +inf, or nothing but -inf) give NaN, and kNotFinite for the ids.
struct LogprobsArgs {
  DType dtype;
  int count, vocabulary, top;
  float* out;        // [count, 1 + top]
  int64_t* top_ids;  // [count, top]
  Matrix logits;
  const int64_t* rows;    // [count], trusted; row i where absent
  const int64_t* tokens;  // [count]
};

}  // namespace fastinf
