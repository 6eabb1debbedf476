// The linear op for many tokens, on weights that stay as they are stored.
//
// The tokens are transposed into panels in scratch. A task is a block of panels times a run of
// weight rows. For each slice of the depth, the block's panels stream from L2 past a strip of
// weight rows in L1, while the next strip is prefetched.
//
// An arithmetic gives `widen`, which makes a row of a strip from at most `kStripColumns`, and
// `multiply<halves>`. Slices are multiples of its `kStep`.
#pragma once

#include "cpu/kernels/linear.h"
#include "cpu/kernels/panel.h"

namespace fastinf::cpu::FASTINF_ISA {

inline constexpr int kStripWords = 384, kStripStride = kStripWords + 16;

// Weight rows to prefetch, as far along as the multiplication has come.
struct Ahead {
  FASTINF_INLINE void prefetch_at(int64_t offset) const {
    for (int r = 0; r < rows; ++r) prefetch(first, offset + r * row_bytes);
  }

  const char* first;
  int64_t row_bytes;
  int rows;
};

// One register tile's work: totals = strip @ panel, added to what they hold after the first slice.
struct PanelTile {
  PanelRow* totals;
  bool first_slice;
  const float* strip;  // [kPanelRows, stride]
  int64_t stride;      // `kStripStride`, unless the weights are fp32 and read in place
  const PanelRow* panel;
  int columns;
  Ahead ahead;
};

template <int kHalves, typename Sum>
FASTINF_INLINE void add_to_totals(const PanelTile& tile, const Sum& sum) {
  PanelRow* totals = tile.totals;
  const bool first_slice = tile.first_slice;
  FASTINF_UNROLL
  for (int r = 0; r < kPanelRows; ++r) {
    FASTINF_UNROLL
    for (int h = 0; h < kHalves; ++h) {
      totals[r][h] = first_slice ? sum(r, h) : totals[r][h] + sum(r, h);
    }
  }
}

template <typename Arithmetic>
class Gemm {
 public:
  static constexpr LinearKernel kernel() { return {kLanes, scratch_bytes, pack, cut, multiply}; }

 private:
  static constexpr int kBlockPanels = max(8, 128 / kPanelTokens);
  static constexpr int kMaxTaskRows = 96, kMinTaskFeatures = 24, kTasksPerThread = 8;
  static constexpr int kMaxInPlacePanels = 4;
  static_assert(Arithmetic::words(Arithmetic::kStripColumns) <= kStripWords);

  // Scratch is [slices, panels, words] rows, so what a task reads of one slice is contiguous.
  struct Slab {
    explicit Slab(const LinearArgs& args)
        : panels(ceil_div(args.tokens, kPanelTokens)),
          slices(max<int64_t>(1, ceil_div(args.depth, Arithmetic::kStripColumns))),
          slice(round_up(ceil_div(args.depth, slices), Arithmetic::kStep)),
          words(Arithmetic::words(slice)),
          depth(args.depth) {}

    int64_t start_of(int64_t s, int panel) const { return (s * panels + panel) * words; }
    int columns_of(int64_t s) const { return min<int64_t>(slice, depth - s * slice); }

    int panels;
    int64_t slices;
    int slice, words;
    int64_t depth;
  };

  struct Task {
    int first_panel, panels;
    int64_t first_feature;
    int features;
  };

  // A task's products. The two sides of a gated pair have half of the rows each.
  using Totals = PanelRow[kBlockPanels][kMaxTaskRows];

  static int64_t scratch_bytes(const LinearArgs& args) {
    const Slab slab(args);
    return slab.start_of(slab.slices, 0) * sizeof(PanelRow);
  }

  // Fills half a panel. Lanes beyond the last token are zero.
  static void pack(const LinearArgs& args, void* scratch, int index) {
    const Slab slab(args);
    const int first = index * kLanes, tokens = min<int>(kLanes, args.tokens - first);
    alignas(kCacheLine) float staged[kLanes][kStripStride];
    __builtin_memset(staged + tokens, 0, (kLanes - tokens) * sizeof(staged[0]));
    with_dtype(args.dtype, [&]<typename T>() {
      Statistics statistics[kLanes];
      for (int t = 0; t < tokens; ++t) {
        statistics[t] = measure_row(args.norm, args.depth, row_of<T>(args.x, first + t));
      }
      for (int64_t s = 0; s < slab.slices; ++s) {
        const int columns = slab.columns_of(s);
        for (int t = 0; t < tokens; ++t) {
          pack_columns<Arithmetic, Arithmetic::kStripColumns>(
              staged[t], row_of<T>(args.x, first + t), args.norm, statistics[t], s * slab.slice,
              columns);
        }
        to_panel(static_cast<PanelRow*>(scratch) + slab.start_of(s, index / 2), index % 2,
                 staged[0], kStripStride, Arithmetic::words(columns));
      }
    });
  }

  // Tasks shrink until each thread has several, and beyond what is efficient until each has one.
  static Cut cut(const LinearArgs& args, int threads) {
    const int panels = ceil_div(args.tokens, kPanelTokens);
    int blocks = ceil_div(panels, kBlockPanels), features = kMaxTaskRows / sides_of(args);
    const auto tasks = [&] { return blocks * ceil_div(args.features, features); };
    while (tasks() < kTasksPerThread * threads && features > kMinTaskFeatures) features /= 2;
    while (tasks() < kTasksPerThread * threads && blocks < panels) ++blocks;
    while (tasks() < threads && features > kPanelRows) features /= 2;
    return {blocks, features, ceil_div(args.features, features)};
  }

  // Widens `rows` rows into `buffer`, and repeats the last to fill it. A copy is quicker to address
  // and falls evenly on the cache, but for fp32 that pays only if many panels use it.
  static void read_strip(PanelTile& tile, float* buffer, const WeightLayout& layout, int64_t row,
                         int64_t column, int rows, int panels) {
    if (layout.column_bits == 32 && rows >= kPanelRows && panels <= kMaxInPlacePanels) {
      tile.strip = reinterpret_cast<const float*>(layout.at(row, column).data);
      tile.stride = layout.row_bytes / sizeof(float);
      return;
    }
    for (int r = 0; r < kPanelRows; ++r) {
      Arithmetic::widen(buffer + r * kStripStride, layout.at(row + min(r, rows - 1), column),
                        tile.columns);
    }
    tile.strip = buffer;
    tile.stride = kStripStride;
  }

  // Short pieces of many rows are a pattern that the hardware does not prefetch.
  static void prefetch_output(const LinearArgs& args, const Task& task, int first, int end) {
    const int64_t element = element_bytes(args.dtype);
    for (int token = first; token < min<int>(end, args.tokens); ++token) {
      const auto prefetch_piece = [&](Matrix matrix) {
        const int64_t start = token * matrix.stride + task.first_feature;
        prefetch_row(displaced(matrix.data, start * element), task.features * element);
      };
      prefetch_piece(args.out);
      const Matrix residual = args.epilogue.residual;
      if (residual.data && residual.data != args.out.data) prefetch_piece(residual);
    }
  }

  static void multiply_task(Totals& totals, const LinearArgs& args, const PanelRow* scratch,
                            const Task& task) {
    const Slab slab(args);
    const WeightLayout layout(args.weight, args.dtype, args.depth);
    const int sides = sides_of(args), prefetched_rows = ceil_div(kPanelRows, task.panels);

    // After a task's last strip comes the next task's first.
    const auto strip_at = [&](int64_t s, int side, int row) {
      if (row >= task.features) row = 0, ++side;
      if (side == sides) side = 0, ++s;
      if (s == slab.slices) s = 0, row = task.features;
      return layout.at(side * args.features + task.first_feature + row, s * slab.slice);
    };

    alignas(kCacheLine) float buffer[kPanelRows * kStripStride];
    PanelTile tile;
    // Each strip of the last slice prefetches the output of a few tokens of each panel.
    const int share = ceil_div(kPanelTokens, sides * ceil_div(task.features, kPanelRows));
    int prefetched = 0;
    for (int64_t s = 0; s < slab.slices; ++s) {
      tile.first_slice = s == 0;
      tile.columns = slab.columns_of(s);
      for (int side = 0; side < sides; ++side) {
        for (int row = 0; row < task.features; row += kPanelRows) {
          read_strip(tile, buffer, layout, side * args.features + task.first_feature + row,
                     s * slab.slice, task.features - row, task.panels);
          const WeightRow next = strip_at(s, side, row + kPanelRows);
          for (int r = 0; layout.group_scale_bytes && r < kPanelRows; ++r) {
            prefetch_row(displaced(next.scales, r * layout.row_scale_bytes),
                         slab.slice / kGroupColumns * layout.group_scale_bytes);
          }
          for (int p = 0; p < task.panels; ++p) {
            const int first = p * prefetched_rows, panel = task.first_panel + p;
            tile.totals = totals[p] + side * kMaxTaskRows / 2 + row;
            tile.panel = scratch + slab.start_of(s, panel);
            tile.ahead = {displaced(next.data, first * layout.row_bytes), layout.row_bytes,
                          min(prefetched_rows, kPanelRows - first)};
            if (s + 1 == slab.slices) {
              const int token = panel * kPanelTokens;
              prefetch_output(args, task, token + prefetched,
                              token + min(prefetched + share, kPanelTokens));
            }
            if (args.tokens - panel * kPanelTokens <= kLanes) {
              Arithmetic::template multiply<1>(tile);
            } else {
              Arithmetic::template multiply<2>(tile);
            }
          }
          if (s + 1 == slab.slices) prefetched += share;
        }
      }
    }
  }

  static void finish_task(const Totals& totals, const LinearArgs& args, const Task& task) {
    alignas(kCacheLine) float products[kLanes][kMaxTaskRows];
    const int first = task.first_panel * kPanelTokens;
    const int end = min<int>(args.tokens, first + task.panels * kPanelTokens);
    for (int token = first; token < end; token += kLanes) {
      const int panel = (token - first) / kPanelTokens, half = token / kLanes % 2;
      for (int side = 0; side < sides_of(args); ++side) {
        const int row = side * kMaxTaskRows / 2;
        from_panel(products[0] + row, kMaxTaskRows, totals[panel] + row, half, task.features);
      }
      finish(args, {token, min(kLanes, end - token), task.first_feature, task.features, products[0],
                    products[0] + kMaxTaskRows / 2, kMaxTaskRows});
    }
  }

  static void multiply(const LinearArgs& args, const void* scratch, const Cut& cut, int64_t index) {
    const int panels = ceil_div(args.tokens, kPanelTokens);
    const int block = index / cut.runs, first_panel = panels * block / cut.blocks;
    const int64_t first_feature = index % cut.runs * cut.features;
    const Task task{first_panel, panels * (block + 1) / cut.blocks - first_panel, first_feature,
                    static_cast<int>(min<int64_t>(cut.features, args.features - first_feature))};
    Totals totals;
    multiply_task(totals, args, static_cast<const PanelRow*>(scratch), task);
    finish_task(totals, args, task);
  }
};

}  // namespace fastinf::cpu::FASTINF_ISA
