// The GEMM on int8 weights where the processor has dot products of bytes.
//
// Each group of a token is rounded to 8 bits with a scale of its own, so an outlier coarsens only
// its group. Larger groups cost too much accuracy. A packed token has its codes, and then two words
// for each group. The first is the scale. On x86 the second is where the group's sums start, which
// cancels the offset that makes the weights unsigned; on Arm it is the scale again. A packed weight
// row has its codes, and then its scale or, if `kGrouped`, a scale for each group.
#pragma once

#include "cpu/kernels/dot_tile.h"

#if FASTINF_BYTE_DOTS
namespace fastinf::cpu::FASTINF_ISA {

template <bool kGrouped>
struct Int8Bytes {
  static constexpr bool kEncodes = true, kZipped = kZips;
  static constexpr int kStep = kGroupColumns, kKC = 1024;
  static constexpr int kGroupWords = kGroupColumns / 4, kGroupVectors = kGroupColumns / kLanes;

  static constexpr int64_t code_words(int64_t columns) {
    return round_up(ceil_div(columns, kGroupColumns) * kGroupWords, 16);
  }
  static constexpr int64_t words(int64_t columns) {
    return code_words(columns) + 2 * round_up(ceil_div(columns, kGroupColumns), max(kLanes, 8));
  }

  // Takes as many groups at a time as there are lanes, so that they share their reductions.
  FASTINF_FLATTEN static void encode(float* words, const float* values, int columns) {
    const int groups = ceil_div(columns, kGroupColumns);
    float* factors = words + code_words(columns);
    for (int first = 0; first < groups; first += kLanes, factors += 2 * kLanes) {
      const int count = min(kLanes, groups - first);
      const auto value = [&](int g, int v) {
        return load(values + (first + g) * kGroupColumns + v * kLanes);
      };
      const auto larger = [](Vec a, Vec b) { return as<Vec>(max(as<Ints>(a), as<Ints>(b))); };
      Vec partial[kLanes];
      for (int g = 0; g < kLanes; ++g) {
        Vec largest{};
        FASTINF_UNROLL
        for (int v = 0; v < kGroupVectors; ++v) {
          largest = larger(largest, abs(value(min(g, count - 1), v)));
        }
        partial[g] = largest;
      }
      const Vec scales = max(splat(__FLT_MIN__), reduce_rows(partial, larger) / 127);
      const Vec inverses = 1 / scales;
      for (int g = 0; g < count; ++g) {
        Bits sum{};
        FASTINF_UNROLL
        for (int v = 0; v < kGroupVectors; ++v) {
          const Ints codes = round_to_ints(value(g, v) * inverses[g]);
          store_as(words + (first + g) * kGroupWords + v * kLanes / 4, to_bytes(codes));
          sum += as<Bits>(codes);
        }
        partial[g] = as<Vec>(sum);
      }
      const auto add = [](Vec a, Vec b) { return as<Vec>(as<Bits>(a) + as<Bits>(b)); };
      const Vec starts = as<Vec>(-(as<Bits>(reduce_rows(partial, add)) * ByteDot::kOffset));
      store(factors, zip<0>(scales, ByteDot::kOffset ? starts : scales));
      store(factors + kLanes, zip<1>(scales, ByteDot::kOffset ? starts : scales));
    }
  }

  static void widen(float* words, WeightRow row, int columns) {
    const auto copy = [&](int k, Bits codes) {
      store_words(words, k, as<Ints>(codes ^ ByteDot::kOffset * 0x01010101u));
    };
    const int count = ceil_div(columns, kGroupColumns) * kGroupWords;
    int k = 0;
#pragma GCC unroll 4
    for (; k + kLanes <= count; k += kLanes) copy(k, load_as<Bits>(row.data + 4 * k));
    if (kLanes > kGroupWords && k < count) {
      Bits last{};
      __builtin_memcpy(&last, row.data + 4 * k, min<int>(kGroupColumns, sizeof(last)));
      copy(k, last);
    }
    if constexpr (kGrouped) {
      const Float16* scales = reinterpret_cast<const Float16*>(row.scales);
      for_lanes(ceil_div(columns, kGroupColumns), [&](int64_t g, int lanes) {
        store_words(words, code_words(columns) + g, as<Ints>(load(scales + g, lanes)));
      });
    } else {
      words[word_place(code_words(columns))] = load_as<float>(row.scales);
    }
  }

  // The registers hold one group's integer sums, so the fp32 totals stay in memory.
  template <int kHalves>
  FASTINF_FLATTEN [[gnu::noinline]] static void multiply(const MicroTile& tile) {
    const float* weights = tile.weights;
    const PanelRow *panel = tile.panel, *factors = panel + code_words(tile.columns);
    const float* scales = weights + word_place(code_words(tile.columns));
    Vec totals[kNR][kHalves];
    for_tile<kHalves>([&](int r, int h) { totals[r][h] = in_register(Vec{}); });
    const unsigned groups = ceil_div(tile.columns, kGroupColumns);
    for (unsigned g = 0; g < groups; ++g) {
      if (g % 2 == 0) tile.ahead.prefetch_at(g * kGroupColumns);
      Ints sums[kNR][kHalves];
      for_tile<kHalves>(
          [&](int r, int h) { sums[r][h] = ByteDot::kOffset ? as<Ints>(factors[1][h]) : Ints{}; });
      FASTINF_UNROLL
      for (int k = 0; k < kGroupWords; k += 2) {
        multiply_two_words<ByteDot>(sums, weights + word_place(k), panel + k);
      }
      asm("" : "+m"(totals));  // or GCC tries to keep them in registers too
      for_tile<kHalves>([&](int r, int h) {
        Vec products = to_float(sums[r][h]);
        if constexpr (kGrouped) products *= row_factor(scales + word_place(g), r);
        totals[r][h] = fma(products, token_factor(factors, r, h), totals[r][h]);
      });
      weights += word_place(kGroupWords), panel += kGroupWords, factors += 2;
    }
    add_to_totals<kHalves>(tile, [&](int r, int h) {
      return row_sums(totals, r, h) * (kGrouped ? 1 : scales[row_place(r, kZips)]);
    });
  }
};

}  // namespace fastinf::cpu::FASTINF_ISA
#endif
