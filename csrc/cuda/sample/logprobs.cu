// The log-probability of one token in each row, and the likeliest tokens with theirs.
//
// A block takes one row, and thread t owns the ids whose remainder by the block's size is t. One
// pass finds each thread's largest logit, and a second sums the softmax. The alternatives are then
// a merge of the threads' shares: the block takes the best of the threads' candidates, and all its
// threads search the winner's share for the next.
#include "cuda/launchers.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/number.cuh"
#include "cuda/sample/reduce.cuh"

namespace fastinf::cuda {
namespace {

template <typename T>
__global__ void __launch_bounds__(kMaxRowThreads, 1) logprobs_kernel(const LogprobsArgs args) {
  const int64_t index = blockIdx.x;
  const int size = args.vocabulary, threads = thread_count();
  BlockReduce reduce(ptx::shared_memory());
  ptx::wait_for_previous_kernel();
  const T* logits = row_of<T>(args.logits, args.rows ? args.rows[index] : index);
  const auto candidate = [&](int id) { return Candidate{rank_of(to_float(logits[id])), id}; };

  Candidate own;
#pragma unroll 8
  for (int id = thread_id(); id < size; id += threads) own.keep_better(candidate(id));
  Candidate best = reduce(own);
  const float largest = score_of(best.rank);

  Tally total;
#pragma unroll 8
  for (int id = thread_id(); id < size; id += threads) {
    total.sum += ptx::exp2((to_float(logits[id]) - largest) * kLog2E);
  }
  const float log_total = logf(reduce(total).sum);
  const auto logprob = [&](int64_t id) {
    return id >= 0 && id < size ? to_float(logits[id]) - largest - log_total : NAN;
  };

  float* out = args.out + index * (1 + args.top);
  if (thread_id() == 0) out[0] = logprob(args.tokens[index]);
  for (int place = 0; place < args.top; ++place) {
    if (place > 0) {
      const int owner = best.index % threads;
      Candidate next;
      for (int id = owner + thread_id() * threads; id < size; id += threads * threads) {
        if (const Candidate other = candidate(id); best.beats(other)) next.keep_better(other);
      }
      next = reduce(next);
      if (thread_id() == owner) own = next;
      best = reduce(own);
    }
    if (thread_id() == 0) {
      out[1 + place] = logprob(best.index);
      args.top_ids[index * args.top + place] = log_total == log_total ? best.index : +kNotFinite;
    }
  }
}

}  // namespace

void launch_logprobs(const LogprobsArgs& args, const Context& context) {
  const LaunchShape shape{
      {args.count}, threads_for_row(args.vocabulary), BlockReduce::kSharedBytes};
  with_dtype(args.dtype,
             [&]<typename T> { launch("logprobs", logprobs_kernel<T>, shape, context, args); });
}

}  // namespace fastinf::cuda
