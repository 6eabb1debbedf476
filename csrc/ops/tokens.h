// The two ends of a step: token ids to vectors, and scores to the next token ids.
#pragma once

#include "ops/attention.h"
#include "ops/weight.h"

namespace fastinf {

// Row `ids[t]` of a table, or row t where there are no ids. An id outside the table reads nothing
// and gives NaN; callers refuse such ids beforehand.
struct Lookup {
  Weight table;  // codes are rounded to the dtype as they are read
  int64_t rows = 0;
  const int64_t* ids = nullptr;
};

// out = round(round(round(words * scale) + types) + positions); types and positions are optional.
struct EmbedArgs {
  DType dtype;
  int64_t tokens, width;
  Matrix out;
  Lookup words, types, positions;
  float scale;
};

// Ends step `step` (from 0) of a generation, for each row b:
//   tokens[b] = argmax(scores[b]) if there are scores, with torch's rules: NaN is the largest
//               value, and the first of equals wins
//   tokens[b] = pad_id if lengths[b] != 0; otherwise lengths[b] = step + 1 if it is a stop id
//   history[b][step] = tokens[b]; positions[b] += 1; sequences[b].cached += 1
struct AdvanceArgs {
  DType dtype;  // of the scores
  int64_t batch, vocabulary;
  Matrix scores;  // optional
  int64_t* tokens;
  int64_t* positions;
  Sequence* sequences;
  int32_t* lengths;
  int64_t* history;
  int64_t history_stride;
  int32_t step;
  const int64_t* stop_ids;
  int stop_count;
  int64_t pad_id;
};

}  // namespace fastinf
