// Low-rank adapters, in three loops over a chunk of tokens: normalise, shrink by A, expand by B.
//
// Adjacent tokens with the same adapter form a run, and share each load of its matrices. Shrinking
// has the depth across the lanes, and a task takes kLoraRankStep rows of A. B's rows are too short
// for that, so expanding transposes a square of it at a time, and has the outputs across the lanes.
#include "cpu/kernels/lora.h"

#include "cpu/kernels/dot.h"
#include "cpu/kernels/norm.h"
#include "cpu/threads.h"

namespace fastinf::cpu::FASTINF_ISA {
namespace {

constexpr int kChunkTokens = 96, kRunTokens = 24;
constexpr int kTileTokens = 3;  // of the register tile that shrinks
constexpr int kTaskRows = 128;  // that a task expands to

// Tokens count from the chunk's first.
struct Run {
  int first, tokens;
  const LoraTerm* terms;
};

// A chunk's fp32 rows: norm(x), and then its scaled products with A.
struct Scratch {
  Scratch(const LoraArgs& args, void* memory)
      : depth(round_up(args.depth, 32) + 16),
        ranks(args.ranks),
        start(static_cast<float*>(memory)) {}

  float* normed(int token) const { return start + token * stride(); }
  float* shrunk(int token) const { return normed(token) + depth; }
  int64_t stride() const { return depth + round_up(ranks, 32); }

  int64_t depth, ranks;
  float* start;
};

// Calls `body.operator()<W>()` with the type of the term's matrices.
template <typename T, typename Body>
FASTINF_INLINE void with_type_of(const LoraTerm& term, const Body& body) {
  term.is_float32 ? body.template operator()<float>() : body.template operator()<T>();
}

// From row `first` of A on. Rows past the last repeat it.
template <typename W, int kTokens>
FASTINF_FLATTEN void shrink_tile(const LoraTerm& term, int first, int64_t depth,
                                 const Scratch& scratch, int token) {
  const W* rows[kLoraRankStep];
  for (int r = 0; r < kLoraRankStep; ++r) {
    rows[r] = static_cast<const W*>(term.a) + min(first + r, term.rank - 1) * depth;
  }
  Vec totals[kTokens][kLoraRankStep] = {};
  const auto add = [&](int64_t k, const auto& weight) {
    dot_step(totals, [&](int t) { return load(scratch.normed(token + t) + k); }, weight);
  };
  // The ragged end goes first, so that no call comes between the sums and their registers.
  const int64_t whole = depth / kLanes * kLanes;
  if (whole < depth) {
    Vec ends[kLoraRankStep];
    for (int r = 0; r < kLoraRankStep; ++r) ends[r] = load_part(rows[r] + whole, depth - whole);
    add(whole, [&](int r) { return ends[r]; });
  }
  for (int64_t k = 0; k < whole; k += kLanes) add(k, [&](int r) { return load(rows[r] + k); });
  FASTINF_UNROLL
  for (int i = 0; i < kTokens * kLoraRankStep; ++i) {
    const int t = i / kLoraRankStep, r = i % kLoraRankStep;
    scratch.shrunk(token + t)[term.first_rank + first + r] = term.scale * reduce_sum(totals[t][r]);
  }
}

template <typename T>
void shrink(const LoraArgs& args, const Scratch& scratch, const Run& run, int rank) {
  for (const LoraTerm* term = run.terms; term < run.terms + args.terms_each; ++term) {
    const int first = rank - term->first_rank;
    if (first < 0 || first >= term->rank) continue;
    with_type_of<T>(*term, [&]<typename W>() {
      for (int t = 0; t < run.tokens; t += kTileTokens) {
        with_count<kTileTokens>(run.tokens - t, [&]<int kTokens>() {
          shrink_tile<W, kTokens>(*term, first, args.depth, scratch, run.first + t);
        });
      }
    });
  }
}

// Adds to a vector of each token's sums, from row `first` of B on. Rows outside it add nothing.
template <typename W>
FASTINF_FLATTEN void expand_vector(float* sums, const LoraTerm& term, int first,
                                   const Scratch& scratch, const Run& run) {
  const W* b = static_cast<const W*>(term.b);
  const int64_t rank = term.rank;
  const bool inside = first >= 0 && first + kLanes <= term.rows;
  prefetch_row(reinterpret_cast<const W*>(displaced(b, (first + 4 * kLanes) * rank * sizeof(W))),
               kLanes * rank);
  for_lanes(rank, [&](int64_t r, int lanes) {
    Vec square[kLanes];
    FASTINF_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      const bool exists = inside || (first + i >= 0 && first + i < term.rows);
      square[i] = exists ? load(b + (first + i) * rank + r, lanes) : Vec{};
    }
    transpose(square);
    for (int t = 0; t < run.tokens; ++t) {
      const float* shrunk = scratch.shrunk(run.first + t) + term.first_rank + r;
      Vec sum = load(sums + t * kTaskRows);
      FASTINF_UNROLL
      for (int j = 0; j < kLanes; ++j) {
        if (j < lanes) sum = fma(square[j], splat(shrunk[j]), sum);
      }
      store(sums + t * kTaskRows, sum);
    }
  });
}

template <typename T>
void expand(const LoraArgs& args, Matrix out, const Scratch& scratch, const Run& run, int row) {
  const int rows = min<int64_t>(kTaskRows, args.rows - row);
  const T* bias = static_cast<const T*>(args.bias);
  alignas(kCacheLine) float sums[kRunTokens][kTaskRows];
  for_lanes(rows, [&](int64_t i, int lanes) {
    const Vec start = bias ? load(bias + row + i, lanes) : Vec{};
    for (int t = 0; t < run.tokens; ++t) store(sums[t] + i, start);
  });
  for (const LoraTerm* term = run.terms; term < run.terms + args.terms_each; ++term) {
    with_type_of<T>(*term, [&]<typename W>() {
      const int end = term->rank > 0 ? min(rows, term->first_row + term->rows - row) : 0;
      for (int i = max(term->first_row - row, 0) / kLanes * kLanes; i < end; i += kLanes) {
        expand_vector<W>(sums[0] + i, *term, row + i - term->first_row, scratch, run);
      }
    });
  }
  for (int t = 0; t < run.tokens; ++t) {
    T* to = row_of<T>(out, run.first + t) + row;
    for_lanes(rows, [&](int64_t i, int lanes) { store(to + i, load(sums[t] + i), lanes); });
  }
}

template <typename T>
void run_chunk(const LoraArgs& args, const Scratch& scratch, int64_t first, int tokens) {
  Run runs[kChunkTokens];
  int count = 0;
  for (int t = 0; t < tokens; ++t) {
    const LoraTerm* terms =
        args.terms + (args.adapters ? args.adapters[first + t] : 0) * args.terms_each;
    if (t == 0 || runs[count - 1].terms != terms || runs[count - 1].tokens == kRunTokens) {
      runs[count++] = {t, 0, terms};
    }
    ++runs[count - 1].tokens;
  }

  parallel_rows(tokens, args.depth, [&](int64_t t) {
    normalise_row(scratch.normed(t), row_of<T>(args.x, first + t), args.norm, args.depth);
  });
  const int64_t steps = args.ranks / kLoraRankStep, blocks = ceil_div(args.rows, kTaskRows);
  const int64_t work = int64_t{tokens} * args.ranks;
  parallel_for(count * steps, work * args.depth, [&](int64_t task) {
    shrink<T>(args, scratch, runs[task / steps], task % steps * kLoraRankStep);
  });
  const Matrix out = from_row(args.out, args.dtype, first);
  parallel_for(count * blocks, work * args.rows, [&](int64_t task) {
    expand<T>(args, out, scratch, runs[task / blocks], task % blocks * kTaskRows);
  });
}

}  // namespace

ScratchSize lora_scratch(const LoraArgs& args) {
  const int64_t floats = min<int64_t>(args.tokens, kChunkTokens) * Scratch(args, nullptr).stride();
  return {.bytes = floats * int64_t{sizeof(float)}};
}

void lora(const LoraArgs& args, const Launch& launch) {
  const Scratch scratch(args, launch.scratch);
  parallel_region(args.tokens * args.ranks * (args.depth + args.rows), [&] {
    with_dtype(args.dtype, [&]<typename T>() {
      for (int64_t first = 0; first < args.tokens; first += kChunkTokens) {
        run_chunk<T>(args, scratch, first, min<int64_t>(kChunkTokens, args.tokens - first));
      }
    });
  });
}

}  // namespace fastinf::cpu::FASTINF_ISA
