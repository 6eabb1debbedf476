// The linear op for many tokens, on weights that stay as torch has them.
//
// The tokens are normalised into fp32 panels in scratch. A task is a block of panels times a run of
// weight rows. For each slice of the depth, the block's panels stream from L2 past a strip of
// weight rows in L1, while the next strip is prefetched.
#include "cpu/kernels/linear.h"
#include "cpu/kernels/norm.h"
#include "cpu/kernels/panel.h"
#include "cpu/threads.h"

namespace fastinf::cpu::FASTINF_ISA {
namespace {

constexpr int kMaxSlice = 384;
constexpr int kBlockPanels = max(8, 128 / kPanelTokens);
constexpr int kMaxTaskRows = 96, kMinTaskFeatures = 24, kTasksPerThread = 8;
constexpr int kMaxInPlacePanels = 4;
constexpr int kStripStride = kMaxSlice + 16;

// Tokens are packed and multiplied this many at a time, so that the scratch stays in cache.
constexpr int64_t kSlabTokens = 512;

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

// One slice of `kPanelRows` weight rows, as fp32.
struct Strip {
  const float* rows;
  int64_t stride;
};

// Weight rows to prefetch, `step` bytes of each for every `kRun` steps of the depth.
struct Ahead {
  const void* base;
  int64_t offset, row_bytes, step;
  int rows;
};

// totals = strip @ panel, added to what they hold unless this is the first slice.
template <int kHalves, bool kInPlace>
[[gnu::noinline]] void multiply(PanelRow* totals, bool first_slice, Strip strip,
                                const PanelRow* panel, int depth, const Ahead& next) {
  const int64_t stride = kInPlace ? strip.stride : kStripStride;
  Vec sums[kPanelRows][kHalves] = {};
  int k = 0;
  for (int64_t offset = next.offset; k + kRun <= depth; k += kRun, offset += next.step) {
    for (int r = 0; r < next.rows; ++r) prefetch(next.base, offset + r * next.row_bytes);
#pragma GCC unroll 4
    for (int i = 0; i < kRun; ++i) multiply_step(sums, strip.rows + k + i, stride, panel[k + i]);
  }
  for (; k < depth; ++k) multiply_step(sums, strip.rows + k, stride, panel[k]);
  FASTINF_UNROLL
  for (int r = 0; r < kPanelRows; ++r) {
    FASTINF_UNROLL
    for (int h = 0; h < kHalves; ++h) {
      totals[r][h] = first_slice ? sums[r][h] : totals[r][h] + sums[r][h];
    }
  }
}

// Widens `rows` rows into `buffer`, and repeats the last to fill it. A copy is quicker to address
// and falls evenly on the cache, but for fp32 that pays only if many panels use it.
template <typename T>
Strip read_strip(float* buffer, const T* weights, int64_t stride, int rows, int depth, int panels) {
  if constexpr (std::is_same_v<T, float>) {
    if (rows >= kPanelRows && panels <= kMaxInPlacePanels) return {weights, stride};
  }
  for (int r = 0; r < kPanelRows; ++r) {
    widen_row(buffer + r * kStripStride, weights + min(r, rows - 1) * stride, depth);
  }
  return {buffer, kStripStride};
}

// A task's products. The two sides of a gated pair have half of the rows each.
using Totals = PanelRow[kBlockPanels][kMaxTaskRows];

struct Task {
  int first_panel, panels;
  int64_t first_feature;
  int features;
};

int sides_of(const LinearArgs& args) { return args.epilogue.gated ? 2 : 1; }

template <typename T>
void multiply_task(Totals& totals, const LinearArgs& args, const Slab& slab, const Task& task) {
  constexpr int64_t kBytes = sizeof(T);
  const int sides = sides_of(args);
  const int64_t stride = args.weight.stride;
  const int prefetched_rows = ceil_div(kPanelRows, task.panels);

  // Where a strip starts in the weights. After a task's last strip comes the next task's first.
  const auto start_of = [&](int64_t s, int side, int row) {
    if (row >= task.features) row = 0, ++side;
    if (side == sides) side = 0, ++s;
    if (s == slab.slices) s = 0, row = task.features;
    return (side * args.features + task.first_feature + row) * stride + s * slab.slice;
  };

  alignas(kCacheLine) float buffer[kPanelRows * kStripStride];
  for (int64_t s = 0; s < slab.slices; ++s) {
    const int depth = slab.slice_depth(s, args.depth);
    for (int side = 0; side < sides; ++side) {
      for (int row = 0; row < task.features; row += kPanelRows) {
        const T* weights = static_cast<const T*>(args.weight.data) + start_of(s, side, row);
        const Strip strip =
            read_strip(buffer, weights, stride, task.features - row, depth, task.panels);
        const auto whole = strip.rows == buffer ? multiply<2, false> : multiply<2, true>;
        const int64_t next = start_of(s, side, row + kPanelRows);
        for (int p = 0; p < task.panels; ++p) {
          const int first = p * prefetched_rows, panel = task.first_panel + p;
          const Ahead ahead{args.weight.data, (next + first * stride) * kBytes, stride * kBytes,
                            kRun * kBytes, min(prefetched_rows, kPanelRows - first)};
          const bool narrow = slab.tokens - panel * kPanelTokens <= kLanes;
          (narrow ? multiply<1, true> : whole)(totals[p] + side * kMaxTaskRows / 2 + row, s == 0,
                                               strip, slab.panel(s, panel), depth, ahead);
        }
      }
    }
  }
}

template <typename T>
void finish_task(const Totals& totals, const LinearArgs& args, const Slab& slab, const Task& task) {
  alignas(kCacheLine) float products[kLanes][kMaxTaskRows];
  const int first = task.first_panel * kPanelTokens;
  const int end = min(slab.tokens, first + task.panels * kPanelTokens);
  for (int token = first; token < end; token += kLanes) {
    // Short pieces of many rows are a pattern that the hardware does not prefetch.
    for (int t = token + kLanes; t < min(token + 2 * kLanes, end); ++t) {
      const T* residual = row_of<T>(args.epilogue.residual, slab.first_token + t);
      if (residual) prefetch_row(residual + task.first_feature, task.features);
      prefetch_row(row_of<T>(args.out, slab.first_token + t) + task.first_feature, task.features);
    }
    const int panel = (token - first) / kPanelTokens, half = token / kLanes % 2;
    for (int side = 0; side < sides_of(args); ++side) {
      const int row = side * kMaxTaskRows / 2;
      from_panel(products[0] + row, kMaxTaskRows, totals[panel] + row, half, task.features);
    }
    finish(args, {slab.first_token + token, min(kLanes, end - token), task.first_feature,
                  task.features, products[0], products[0] + kMaxTaskRows / 2, kMaxTaskRows});
  }
}

template <typename T>
void run_slab(const LinearArgs& args, const Slab& slab) {
  parallel_for(ceil_div(slab.tokens, kLanes), slab.tokens * args.depth,
               [&](int64_t index) { pack<T>(args, slab, index); });

  // Tasks shrink until each thread has several. No sum depends on how they are cut.
  const int64_t work = slab.tokens * sides_of(args) * args.features * args.depth;
  const int64_t wanted = kTasksPerThread * threads_for(work);
  int blocks = ceil_div(slab.panels, kBlockPanels), features = kMaxTaskRows / sides_of(args);
  while (blocks * ceil_div(args.features, features) < wanted) {
    if (features > kMinTaskFeatures) {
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
    const Task task{first_panel, slab.panels * (block + 1) / blocks - first_panel, first_feature,
                    static_cast<int>(min<int64_t>(features, args.features - first_feature))};
    Totals totals;
    multiply_task<T>(totals, args, slab, task);
    finish_task<T>(totals, args, slab, task);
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
