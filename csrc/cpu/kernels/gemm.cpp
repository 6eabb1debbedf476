// The linear op for many tokens, on weights that stay as torch has them.
//
// The tokens are normalised into fp32 panels in scratch. A task is a block of panels times a run of
// weight rows. For each slice of the depth, the block's panels stream from L2 past a strip of
// weight rows that is widened into L1, while the next strip is prefetched.
#include "cpu/kernels/linear.h"
#include "cpu/kernels/norm.h"
#include "cpu/kernels/panel.h"
#include "cpu/threads.h"

namespace fastinf::cpu::FASTINF_ISA {
namespace {

constexpr int kMaxSlice = 384;
constexpr int kBlockPanels = max(8, 128 / kPanelTokens);
constexpr int kMaxTaskRows = 96;
constexpr int kStripStride = kMaxSlice + 16;

// Tokens are packed and multiplied this many at a time, which bounds the scratch.
constexpr int64_t kSlabTokens = 1024;

// The steps between two prefetches: a cache line of fp32.
constexpr int kRun = 16;

// Scratch is [slices, panels, slice] rows, so what a task reads of one slice is contiguous.
struct Slab {
  Slab(const LinearArgs& args, int64_t first, void* scratch)
      : first_token(first),
        tokens(min(kSlabTokens, args.tokens - first)),
        panels(ceil_div(tokens, kPanelTokens)),
        slices(max<int64_t>(1, ceil_div(args.depth, kMaxSlice))),
        slice(round_up(ceil_div(args.depth, slices), kRun)),
        rows(static_cast<PanelRow*>(scratch)) {}

  PanelRow* panel(int64_t slice_index, int index) const {
    return rows + (slice_index * panels + index) * slice;
  }
  int slice_depth(int64_t slice_index, int64_t depth) const {
    return min<int64_t>(slice, depth - slice_index * slice);
  }

  int64_t first_token;
  int tokens, panels;
  int64_t slices;
  int slice;
  PanelRow* rows;
};

// Fills half a panel. Lanes beyond the last token are zero.
template <typename T>
void pack(const LinearArgs& args, const Slab& slab, int index) {
  const Norm norm = args.norm;
  const int64_t first = slab.first_token + index * kLanes;
  const int tokens = min(kLanes, slab.tokens - index * kLanes);
  alignas(kCacheLine) float staged[kLanes][kStripStride];
  Statistics statistics[kLanes];
  for (int t = 0; t < kLanes; ++t) {
    if (t < tokens) {
      statistics[t] = measure_row(norm, args.depth, row_of<T>(args.x, first + t));
    } else {
      __builtin_memset(staged[t], 0, sizeof(staged[t]));
    }
  }
  for (int64_t s = 0; s < slab.slices; ++s) {
    const int depth = slab.slice_depth(s, args.depth);
    const int64_t start = s * slab.slice;
    for (int t = 0; t < tokens; ++t) {
      const T* x = row_of<T>(args.x, first + t) + start;
      for_lanes(depth, [&](int64_t i, int lanes) {
        store(staged[t] + i,
              normalise<T>(norm, statistics[t], load(x + i, lanes), start + i, lanes));
      });
    }
    to_panel(slab.panel(s, index / 2), index % 2, staged[0], kStripStride, depth);
  }
}

// Weight rows to prefetch, `step` bytes of each for every `kRun` steps of the depth.
struct Ahead {
  const void* base;
  int64_t offset, row_bytes, step;
  int rows;
};

// totals += strip @ panel
[[gnu::noinline]] void multiply(PanelRow* totals, const float* strip, const PanelRow* panel,
                                int depth, Ahead ahead) {
  PanelRow sums[kPanelRows] = {};
  int k = 0;
  for (; k + kRun <= depth; k += kRun, ahead.offset += ahead.step) {
    for (int r = 0; r < ahead.rows; ++r) prefetch(ahead.base, ahead.offset + r * ahead.row_bytes);
#pragma GCC unroll 4
    for (int i = 0; i < kRun; ++i) multiply_step(sums, strip + k + i, kStripStride, panel[k + i]);
  }
  for (; k < depth; ++k) multiply_step(sums, strip + k, kStripStride, panel[k]);
  FASTINF_UNROLL
  for (int r = 0; r < kPanelRows; ++r) {
    totals[r][0] += sums[r][0];
    totals[r][1] += sums[r][1];
  }
}

struct Task {
  int first_panel, panels;
  int64_t first_feature;
  int features;
};

template <typename T>
void run_task(const LinearArgs& args, const Slab& slab, const Task& task) {
  constexpr int64_t kBytes = sizeof(T);
  const int halves = args.epilogue.gated ? 2 : 1, half_rows = kMaxTaskRows / halves;
  const int64_t row_bytes = args.weight.stride * kBytes;
  const int rows_per_panel = ceil_div(kPanelRows, task.panels);

  PanelRow totals[kBlockPanels][kMaxTaskRows];
  for (int p = 0; p < task.panels; ++p) __builtin_memset(totals[p], 0, sizeof(totals[p]));

  // Where a strip starts in the weights. After a task's last strip comes the next task's first.
  const auto start_of = [&](int64_t s, int half, int row) {
    if (row >= task.features) row = 0, ++half;
    if (half == halves) half = 0, ++s;
    if (s == slab.slices) s = 0, row = task.features;
    return (half * args.features + task.first_feature + row) * args.weight.stride + s * slab.slice;
  };

  alignas(kCacheLine) float strip[kPanelRows][kStripStride];
  for (int64_t s = 0; s < slab.slices; ++s) {
    const int depth = slab.slice_depth(s, args.depth);
    for (int half = 0; half < halves; ++half) {
      for (int row = 0; row < task.features; row += kPanelRows) {
        const T* weights = static_cast<const T*>(args.weight.data) + start_of(s, half, row);
        for (int r = 0; r < kPanelRows; ++r) {
          widen_row(strip[r], weights + min(r, task.features - row - 1) * args.weight.stride,
                    depth);
        }
        const int64_t next = start_of(s, half, row + kPanelRows) * kBytes;
        for (int p = 0; p < task.panels; ++p) {
          const int first = p * rows_per_panel;
          multiply(totals[p] + half * half_rows + row, strip[0],
                   slab.panel(s, task.first_panel + p), depth,
                   {args.weight.data, next + first * row_bytes, row_bytes, kRun * kBytes,
                    min(rows_per_panel, kPanelRows - first)});
        }
      }
    }
  }

  alignas(kCacheLine) float products[kLanes][kMaxTaskRows];
  for (int index = 0; index < 2 * task.panels; ++index) {
    const int token = (2 * task.first_panel + index) * kLanes;
    if (token >= slab.tokens) break;
    for (int row = 0; row < kMaxTaskRows; row += half_rows) {
      from_panel(products[0] + row, kMaxTaskRows, totals[index / 2] + row, index % 2,
                 task.features);
    }
    finish(args, {slab.first_token + token, min(kLanes, slab.tokens - token), task.first_feature,
                  task.features, products[0], products[0] + half_rows, kMaxTaskRows});
  }
}

template <typename T>
void run_slab(const LinearArgs& args, const Slab& slab) {
  parallel_for(2 * slab.panels, slab.tokens * args.depth,
               [&](int64_t index) { pack<T>(args, slab, index); });

  // Tasks shrink until each thread has several. No sum depends on how they are cut.
  const int halves = args.epilogue.gated ? 2 : 1;
  const int64_t work = slab.tokens * halves * args.features * args.depth;
  const int64_t wanted = 6 * threads_for(work);
  int blocks = ceil_div(slab.panels, kBlockPanels), features = kMaxTaskRows / halves;
  while (blocks * ceil_div(args.features, features) < wanted) {
    if (features > 24) {
      features /= 2;
    } else if (blocks < slab.panels) {
      ++blocks;
    } else {
      break;
    }
  }

  const int64_t runs = ceil_div(args.features, features);
  parallel_for(blocks * runs, work, [&](int64_t index) {
    const int block = index / runs, first_panel = slab.panels * block / blocks;
    const int64_t first_feature = index % runs * features;
    run_task<T>(args, slab,
                {first_panel, slab.panels * (block + 1) / blocks - first_panel, first_feature,
                 static_cast<int>(min<int64_t>(features, args.features - first_feature))});
  });
}

}  // namespace

ScratchSize gemm_scratch(const LinearArgs& args) {
  const Slab slab(args, 0, nullptr);
  return {.bytes = slab.slices * slab.panels * slab.slice * int64_t{sizeof(PanelRow)}};
}

void gemm(const LinearArgs& args, void* scratch) {
  with_dtype(args.dtype, [&]<typename T>() {
    for (int64_t first = 0; first < args.tokens; first += kSlabTokens) {
      run_slab<T>(args, Slab(args, first, scratch));
    }
  });
}

}  // namespace fastinf::cpu::FASTINF_ISA
