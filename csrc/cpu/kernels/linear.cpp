// Chooses the kernel of each product, and shares out the tasks of several products at once.
#include "cpu/kernels/linear.h"

#include "cpu/threads.h"

namespace fastinf::cpu::FASTINF_ISA {
namespace {

constexpr int kMaxJobs = 64;

const LinearKernels& kernels_for(const LinearArgs& args) {
  const Encoding encoding = args.weight.encoding;
  if (encoding == Encoding::kPlain) return plain_kernels(args.dtype);
  return column_bits_of(encoding) == 8 ? int8_kernels(encoding) : int4_kernels(encoding);
}

const LinearKernel& kernel_for(const LinearArgs& args) {
  const LinearKernels& kernels = kernels_for(args);
  return args.tokens <= kernels.max_gemv_tokens ? kernels.gemv : kernels.gemm;
}

LinearArgs restrict_to(LinearArgs args, const Segment& segment) {
  const WeightLayout layout(args.weight, args.dtype, args.depth);
  const WeightRow row = layout.at(segment.matrix * sides_of(args) * args.features);
  args.tokens = segment.tokens;
  args.out = from_row(args.out, args.dtype, segment.first_token);
  args.x = from_row(args.x, args.dtype, segment.first_token);
  args.epilogue.residual = from_row(args.epilogue.residual, args.dtype, segment.first_token);
  const Matrix biases{const_cast<void*>(args.epilogue.bias), args.epilogue.bias_stride};
  args.epilogue.bias = from_row(biases, args.dtype, segment.first_token).data;
  args.weight.data = const_cast<char*>(row.data);
  args.weight.scales = row.scales;
  return args;
}

// At most `kMaxPackedTokens` tokens of one segment.
struct Job {
  Segment segment;
  const LinearKernel* kernel;
  void* scratch;
  Partition partition;
};

void run_jobs(const LinearArgs& args, Job* jobs, int count) {
  int64_t tokens = 0;
  for (int j = 0; j < count; ++j) tokens += jobs[j].segment.tokens;

  // Calls `body(job, its arguments, task)` for the `tasks_of(job)` tasks of each job.
  const auto for_tasks = [&](int64_t work, const auto& tasks_of, const auto& body) {
    int64_t starts[kMaxJobs + 1];
    starts[0] = 0;
    for (int j = 0; j < count; ++j) starts[j + 1] = starts[j] + tasks_of(jobs[j]);
    const LinearArgs first = restrict_to(args, jobs[0].segment);
    parallel_for(starts[count], work, [&](int64_t task) {
      if (task < starts[1]) return body(jobs[0], first, task);
      int j = 1;
      while (task >= starts[j + 1]) ++j;
      body(jobs[j], restrict_to(args, jobs[j].segment), task - starts[j]);
    });
  };

  for_tasks(
      tokens * args.depth,
      [](const Job& job) { return ceil_div(job.segment.tokens, job.kernel->pack_tokens); },
      [](const Job& job, const LinearArgs& own, int64_t task) {
        job.kernel->pack(own, job.scratch, task);
      });

  const int64_t work = tokens * sides_of(args) * args.features * args.depth;
  const int threads = threads_for(work);
  for_tasks(
      work,
      [&](Job& job) {
        const int share = ceil_div(threads * job.segment.tokens, tokens);
        job.partition = job.kernel->partition(restrict_to(args, job.segment), share);
        return job.partition.m_blocks * job.partition.n_blocks;
      },
      [](const Job& job, const LinearArgs& own, int64_t task) {
        job.kernel->multiply(own, job.scratch, job.partition, task);
      });
}

}  // namespace

int64_t segments_scratch(LinearArgs args, int64_t together) {
  args.tokens = min(args.tokens, kMaxPackedTokens);
  const int64_t largest = kernel_for(args).scratch_bytes(args);
  args.tokens = min(together, kMaxPackedTokens);
  return max(largest, kernels_for(args).gemv.scratch_bytes(args));
}

void multiply_segments(const LinearArgs& args, const Segment* segments, int count, void* scratch,
                       int64_t scratch_bytes) {
  Job jobs[kMaxJobs];
  int waiting = 0;
  int64_t used = 0;
  for (const Segment* whole = segments; whole < segments + count; ++whole) {
    for (int64_t done = 0; done < whole->tokens; done += kMaxPackedTokens) {
      const Segment chunk{whole->first_token + done, min(kMaxPackedTokens, whole->tokens - done),
                          whole->matrix};
      const LinearArgs own = restrict_to(args, chunk);
      const LinearKernel& kernel = kernel_for(own);
      const int64_t bytes = kernel.scratch_bytes(own);
      if (waiting == kMaxJobs || used + bytes > scratch_bytes) {
        run_jobs(args, jobs, waiting);
        waiting = used = 0;
      }
      jobs[waiting++] = {chunk, &kernel, static_cast<char*>(scratch) + used, {}};
      used += bytes;
    }
  }
  run_jobs(args, jobs, waiting);
}

ScratchSize linear_scratch(const LinearArgs& args) {
  return {.bytes = segments_scratch(args, min<int64_t>(args.tokens, kMaxGemvTokens))};
}

void linear(const LinearArgs& args, const Launch& launch) {
  const Segment all{0, args.tokens, 0};
  parallel_region(args.tokens * sides_of(args) * args.features * args.depth, [&] {
    multiply_segments(args, &all, 1, launch.scratch, linear_scratch(args).bytes);
  });
}

}  // namespace fastinf::cpu::FASTINF_ISA
