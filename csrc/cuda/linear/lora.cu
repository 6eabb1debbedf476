// Low-rank adapters, as two kernels on CUDA cores: shrink by A into scratch, then expand by B.
//
// A block takes kTokens adjacent tokens, and goes through them a run of one adapter at a time.
// With few tokens it takes one, so that a batch of different adapters runs side by side, and redoes
// the norm. With many, the norm is a launch of its own, and a run shares each load of the matrices.
// To shrink, a block takes kRanks rows of A, and its threads share out the depth. To expand, a
// thread takes a row of B. Loads are of single elements, as the host does not see the addresses.
#include <algorithm>

#include "cuda/launchers.h"
#include "cuda/normalize.cuh"
#include "cuda/primitives/launch.cuh"

namespace fastinf::cuda {
namespace {

constexpr int kShrinkThreads = 256, kExpandThreads = 128;
// A pass of more than kFewTokens has prompts, and so long runs. Its blocks take kManyTokens each.
constexpr int kFewTokens = 64, kManyTokens = 8;

template <int kTokens>
constexpr int kRanks = kTokens == 1 ? 1 : kLoraRankStep;

// Calls `body(terms, begin, end)` for each run of the block's tokens, which count from its first.
template <int kTokens, typename Body>
FASTINF_DEVICE void for_each_run(const LoraArgs& args, int first, Body body) {
  const auto adapter = [&](int t) { return args.adapters ? args.adapters[first + t] : 0; };
  const auto run = [&](int begin, int end) {
    body(args.terms + adapter(begin) * args.terms_each, begin, end);
  };
  if constexpr (kTokens == 1) {
    run(0, 1);  // constant bounds spare the body a branch around each multiply-add
  } else {
    const int count = std::min(static_cast<int>(args.tokens) - first, int{kTokens});
    for (int begin = 0, end = 1; begin < count; begin = end++) {
      while (end < count && adapter(end) == adapter(begin)) ++end;
      run(begin, end);
    }
  }
}

// Calls `body(matrix)` with a pointer of the term's type.
template <typename T, typename Body>
FASTINF_DEVICE void with_matrix(const LoraTerm& term, const void* matrix, Body body) {
  const bool is_float32 = std::is_same_v<T, float> || term.is_float32;  // one copy of the body
  is_float32 ? body(static_cast<const float*>(matrix)) : body(static_cast<const T*>(matrix));
}

template <typename T, int kTokens>
__global__ void __launch_bounds__(kShrinkThreads, 1)
    lora_shrink_kernel(const LoraArgs args, float* shrunk) {
  constexpr int kRows = kRanks<kTokens>, kSums = kTokens * kRows;
  const unsigned rank_blocks = args.ranks / kRows;
  const int first = blockIdx.x / rank_blocks * kTokens, rank = blockIdx.x % rank_blocks * kRows;
  const int depth = static_cast<int>(args.depth), last = static_cast<int>(args.tokens) - 1;
  float* const shared = static_cast<float*>(ptx::shared_memory());
  ptx::launch_dependents();
  ptx::wait_for_previous_kernel();

  const bool normed = kTokens == 1 && args.norm.kind != NormKind::kNone;
  RowStats stats{};
  if (normed) {
    const T* x = row_of<T>(args.x, first);
    const auto for_each_value = [&](auto visit) {
#pragma unroll 8
      for (int k = thread_id(); k < depth; k += kShrinkThreads) visit(to_float(x[k]));
    };
    stats = row_stats(args.norm, depth, for_each_value, BlockSum(shared));
  }

  for_each_run<kTokens>(args, first, [&](const LoraTerm* term, int begin, int end) {
    const LoraTerm* const past = term + args.terms_each;
    while (term < past && (rank < term->first_rank || rank >= term->first_rank + term->rank))
      ++term;
    if (term == past) return;

    float sums[kSums] = {};  // rows past A's last, and tokens past the pass's, repeat it
    const int own = rank - term->first_rank, last_row = term->rank - 1;
    with_matrix<T>(*term, term->a, [&](const auto* a) {
#pragma unroll(kTokens == 1 ? 8 : 1)
      for (int k = thread_id(); k < depth; k += kShrinkThreads) {
        float weights[kRows];
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          weights[r] = to_float(a[int64_t{std::min(own + r, last_row)} * depth + k]);
        }
#pragma unroll
        for (int t = 0; t < kTokens; ++t) {
          auto x = Packed<T, 1>::load(row_of<T>(args.x, std::min(first + t, last)) + k);
          if (normed) x = NormColumns<T, 1>(args.norm, k).rounded(args.norm, x, stats);
#pragma unroll
          for (int r = 0; r < kRows; ++r) {
            sums[t * kRows + r] = fmaf(weights[r], x[0], sums[t * kRows + r]);
          }
        }
      }
    });

    float* const partials = shared + kBlockStatsFloats;  // [warps][kSums]
    const float sum = warp_sums(sums);
    if (lane_id() < kSums) partials[warp_id() * kSums + lane_id()] = sum;
    ptx::sync_block();
    if (const int t = thread_id() / kRows; t >= begin && t < end) {
      float total = 0;
#pragma unroll
      for (int warp = 0; warp < kShrinkThreads / kWarpSize; ++warp) {
        total += partials[warp * kSums + thread_id()];
      }
      shrunk[int64_t{first + t} * args.ranks + rank + thread_id() % kRows] = term->scale * total;
    }
    if (kTokens > 1) ptx::sync_block();  // before the next run's sums
  });
}

template <typename T, int kTokens>
__global__ void __launch_bounds__(kExpandThreads, 1)
    lora_expand_kernel(const LoraArgs args, const float* shrunk, unsigned row_blocks) {
  const int first = blockIdx.x / row_blocks * kTokens;
  const int row = blockIdx.x % row_blocks * kExpandThreads + thread_id();
  ptx::launch_dependents();
  ptx::wait_for_previous_kernel();
  if (row >= args.rows) return;

  const float bias = load_optional<T, 1>(args.bias, row)[0];
  for_each_run<kTokens>(args, first, [&](const LoraTerm* terms, int begin, int end) {
    float sums[kTokens] = {};
    for (const LoraTerm* term = terms; term < terms + args.terms_each; ++term) {
      const int own = row - term->first_row, rank = term->rank;
      if (own < 0 || own >= term->rows) continue;
      const float* factors = shrunk + int64_t{first} * args.ranks + term->first_rank;
      with_matrix<T>(*term, term->b, [&](const auto* b) {
#pragma unroll(kTokens == 1 ? 16 : 4)
        for (int r = 0; r < rank; ++r) {
          const float weight = to_float(b[int64_t{own} * rank + r]);
#pragma unroll
          for (int t = 0; t < kTokens; ++t) {
            if (t >= begin && t < end) sums[t] = fmaf(weight, factors[t * args.ranks + r], sums[t]);
          }
        }
      });
    }
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      if (t >= begin && t < end)
        row_of<T>(args.out, first + t)[row] = from_float<T>(bias + sums[t]);
    }
  });
}

int block_tokens(const LoraArgs& args) { return args.tokens > kFewTokens ? kManyTokens : 1; }

bool has_separate_norm(const LoraArgs& args) {
  return block_tokens(args) > 1 && args.norm.kind != NormKind::kNone;
}

// They come first in scratch, and then any normalised tokens.
int64_t shrunk_bytes(const LoraArgs& args) { return args.tokens * args.ranks * sizeof(float); }

}  // namespace

ScratchSize lora_scratch(const LoraArgs& args) {
  const int64_t normed = has_separate_norm(args) ? args.tokens * args.depth : 0;
  return {.bytes = shrunk_bytes(args) + normed * size_of(args.dtype)};
}

void launch_lora(LoraArgs args, const Context& context) {
  float* const shrunk = static_cast<float*>(context.scratch);
  if (has_separate_norm(args)) {
    const Matrix normed{static_cast<char*>(context.scratch) + shrunk_bytes(args), args.depth};
    launch_norm(
        {args.dtype, args.tokens, args.depth, normed, args.x, args.norm, nullptr, {}, {}, {}},
        context);
    args.x = normed, args.norm = {};
  }
  with_dtype(args.dtype, [&]<typename T> {
    with_constant<1, kManyTokens>(block_tokens(args), [&]<int kTokens> {
      static_assert(kTokens * kRanks<kTokens> == 1 || kTokens * kRanks<kTokens> == kWarpSize);
      const int64_t tiles = ceil_div(args.tokens, kTokens);
      const int64_t row_blocks = ceil_div(args.rows, kExpandThreads);
      const LaunchShape shrinking{{tiles * (args.ranks / kRanks<kTokens>)},
                                  kShrinkThreads,
                                  (kBlockStatsFloats + kShrinkThreads) * int{sizeof(float)}};
      launch("lora_shrink", lora_shrink_kernel<T, kTokens>, shrinking, context, args, shrunk);
      launch("lora_expand", lora_expand_kernel<T, kTokens>, {{tiles * row_blocks}, kExpandThreads},
             context, args, shrunk, static_cast<unsigned>(row_blocks));
    });
  });
}

}  // namespace fastinf::cuda
