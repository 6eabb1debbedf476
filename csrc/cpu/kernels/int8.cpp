// Products with int8 weights, as 16-bit integers that are summed in 32 bits.
//
// Without VNNI, x86 multiplies pairs of int16 as fast as it does signed bytes, and twice as fast as
// fp32. So a KC block of a token is rounded to 16 bits, with one power of two as its scale. That
// adds little to the weights' own error, whatever outliers the token has. A packed row, of tokens
// or of weights, holds the pairs of codes and then the scale, or a scale for each group.
//
// With dot products of bytes, the GEMM is that of int8_bytes.h. The GEMV keeps its 16 bits, which
// cost nothing while it waits for memory.
#include "cpu/kernels/gemm.h"
#include "cpu/kernels/gemv.h"
#include "cpu/kernels/int8_bytes.h"

namespace fastinf::cpu::FASTINF_ISA {
namespace {

// So many products of at most 2^7 * (2^15 - 1) fit in a lane.
constexpr int kLaneProducts = 512;

struct Int8 {
  static constexpr bool kEncodes = true;
  static constexpr int kStep = kGroupColumns;
  static constexpr int kKC = kLaneProducts, kDotColumns = kLaneProducts * kLanes;
  static constexpr int kDotSums = kRegisters == 16 ? 8 : 24, kFewerStreams = 2;

  static constexpr int64_t pairs_of(int64_t columns) { return round_up(columns, kStep) / 2; }
  static constexpr int64_t words(int64_t columns) { return pairs_of(columns) + 16; }

  // Calls `write(column, codes)` for each vector, and writes the scale.
  template <typename Write>
  FASTINF_INLINE static void round_token(float* words, const float* values, int columns,
                                         const Write& write) {
    const int pairs = pairs_of(columns);
    Ints largest{};
    for (int i = 0; i < 2 * pairs; i += kLanes) {
      largest = max(largest, magnitude_bits(load(values + i)));
    }
    // The largest magnitude comes to about 2^14 or more, and to less than 2^15 - 2^8.
    const int leading_bits = reduce_max(to_float(largest >> 16));
    const int exponent = max((leading_bits + 2) >> 7, 15);
    const float inverse = as<float>((2 * 127 + 14 - exponent) << 23);
    const float scale =
        leading_bits >> 7 == 255 ? __builtin_nanf("") : as<float>((exponent - 14) << 23);
    for (int i = 0; i < 2 * pairs; i += kLanes) write(i, round_to_ints(load(values + i) * inverse));
    for (int i = 0; i < 16; i += kLanes) store(words + pairs + i, splat(scale));
  }

  static void encode(float* words, const float* values, int columns) {
    round_token(words, values, columns, [&](int i, Ints codes) {
      store_as(words + i / 2, __builtin_convertvector(codes, Shorts));
    });
  }

  template <int kStreams, int kTokens>
  FASTINF_FLATTEN [[gnu::noinline]] static void dot(const Dots& dots) {
    constexpr int kLine = kCacheLine / 2;
    const int64_t pairs = pairs_of(dots.columns);
    const auto token = [&](int t) { return dots.tokens + t * dots.token_stride; };

    Ints totals[kTokens][kStreams] = {};
    const auto add_vector = [&](int64_t k) {
      dot_step(
          totals, [&](int t) { return load_as<Pairs>(token(t) + k); },
          [&](int s) { return load_pairs(dots.rows[s].data + 2 * k); },
          [](Ints total, Pairs a, Pairs b) { return add_dot(total, a, b); });
    };
    int64_t k = 0;
    for (int64_t ahead = dots.ahead; k + kLine <= pairs; k += kLine, ahead += dots.step) {
      FASTINF_UNROLL
      for (int s = 0; s < kStreams; ++s) prefetch(dots.rows[s].data, ahead);
      FASTINF_UNROLL
      for (int v = 0; v < kLine / kLanes; ++v) add_vector(k + v * kLanes);
    }
    for (; k < pairs; k += kLanes) add_vector(k);

    add_totals<kTokens, kStreams>(dots.sums, [&](int t, int s) {
      return to_float(totals[t][s]) * (token(t)[pairs] * load_as<float>(dots.rows[s].scales));
    });
  }

  // Returns where the scales go.
  FASTINF_INLINE static float* widen_codes(float* words, WeightRow row, int columns) {
    const int pairs = pairs_of(columns);
    for (int i = 0; i < pairs; i += kStep / 2) {
      FASTINF_UNROLL
      for (int v = 0; v < kStep / 2; v += kLanes) {
        store_as(words + i + v, load_pairs(row.data + 2 * (i + v)));
      }
    }
    return words + pairs;
  }

  static void widen(float* words, WeightRow row, int columns) {
    *widen_codes(words, row, columns) = load_as<float>(row.scales);
  }

  template <int kHalves>
  FASTINF_INLINE static void multiply_group(Ints (&sums)[kNR][kHalves], const float* weights,
                                            const PanelRow* panel) {
#pragma GCC unroll 4
    for (int i = 0; i < kStep / 2; ++i) {
      const Pairs halves[] = {load_as<Pairs>(&panel[i][0]), load_as<Pairs>(&panel[i][1])};
      for_tile<kHalves>([&](int r, int h) {
        sums[r][h] = add_dot(sums[r][h], weights + r * kWeightStride + i, halves[h]);
      });
    }
  }

  template <int kHalves>
  FASTINF_FLATTEN [[gnu::noinline]] static void multiply(const MicroTile& tile) {
    const int pairs = pairs_of(tile.columns);
    const float* weights = tile.weights;
    const PanelRow* panel = tile.panel;
    Ints sums[kNR][kHalves] = {};
    for (int k = 0; k < pairs; k += kStep / 2, weights += kStep / 2, panel += kStep / 2) {
      tile.ahead.prefetch_at(2 * k);
      multiply_group(sums, weights, panel);
    }
    add_to_totals<kHalves>(tile, [&](int r, int h) {
      return to_float(sums[r][h]) * ((*panel)[h] * weights[r * kWeightStride]);
    });
  }
};

// With a scale for each group, each group's integer sums go to fp32 totals.
struct Int8Grouped : Int8 {
  static constexpr int kGroupPairs = kGroupColumns / 2;

  template <int kStreams, int kTokens>
  FASTINF_FLATTEN [[gnu::noinline]] static void dot(const Dots& dots) {
    const int64_t groups = ceil_div(dots.columns, kGroupColumns);
    const auto token = [&](int t) { return dots.tokens + t * dots.token_stride; };
    alignas(kCacheLine) float scales[kStreams][kDotColumns / kGroupColumns];
    for (int s = 0; s < kStreams; ++s) {
      const Float16* later = reinterpret_cast<const Float16*>(dots.rows[s].scales) + 2 * groups;
      prefetch_row(later, groups);
      widen_scales(scales[s], dots.rows[s], dots.columns);
    }

    Vec totals[kTokens][kStreams] = {};
    for (int64_t g = 0, ahead = dots.ahead; g < groups; ++g) {
      if (g % 2 == 0) {
        FASTINF_UNROLL
        for (int s = 0; s < kStreams; ++s) prefetch(dots.rows[s].data, ahead);
        ahead += dots.step;
      }
      FASTINF_UNROLL
      for (int s = 0; s < kStreams; ++s) {
        Pairs codes[kGroupPairs / kLanes];
        FASTINF_UNROLL
        for (int v = 0; v < kGroupPairs / kLanes; ++v) {
          codes[v] = load_pairs(dots.rows[s].data + g * kGroupColumns + 2 * v * kLanes);
        }
        const Vec scale = splat(scales[s][g]);
        FASTINF_UNROLL
        for (int t = 0; t < kTokens; ++t) {
          const float* x = token(t) + g * kGroupPairs;
          // Several tokens are read again for each stream, which is cheaper than spilling them.
          if constexpr (kTokens > 1) asm volatile("" : "+r"(x));
          Ints sum = dot_pairs(codes[0], load_as<Pairs>(x));
          FASTINF_UNROLL
          for (int v = 1; v < kGroupPairs / kLanes; ++v) {
            sum = add_dot(sum, codes[v], load_as<Pairs>(x + v * kLanes));
          }
          totals[t][s] = fma(to_float(sum), scale, totals[t][s]);
        }
      }
    }
    add_totals<kTokens, kStreams>(
        dots.sums, [&](int t, int s) { return totals[t][s] * token(t)[groups * kGroupPairs]; });
  }

  static void widen(float* words, WeightRow row, int columns) {
    widen_scales(widen_codes(words, row, columns), row, columns);
  }

  // The registers hold one group's integer sums, so the fp32 totals stay in memory.
  template <int kHalves>
  FASTINF_FLATTEN [[gnu::noinline]] static void multiply(const MicroTile& tile) {
    const int groups = ceil_div(tile.columns, kGroupColumns);
    const float *weights = tile.weights, *scales = weights + groups * kGroupPairs;
    const PanelRow* panel = tile.panel;
    Vec totals[kNR][kHalves];
    for_tile<kHalves>([&](int r, int h) { totals[r][h] = in_register(Vec{}); });
    for (int g = 0; g < groups; ++g, weights += kGroupPairs, panel += kGroupPairs) {
      tile.ahead.prefetch_at(g * kGroupColumns);
      Ints sums[kNR][kHalves] = {};
      multiply_group(sums, weights, panel);
      asm("" : "+m"(totals));  // or GCC tries to keep them in registers too
      for_tile<kHalves>([&](int r, int h) {
        const Vec scale = splat(scales[r * kWeightStride + g]);
        totals[r][h] = fma(to_float(sums[r][h]), scale, totals[r][h]);
      });
    }
    add_to_totals<kHalves>(tile, [&](int r, int h) { return totals[r][h] * (*panel)[h]; });
  }
};

#if FASTINF_BYTE_DOTS && FASTINF_NEON
// Arm multiplies bytes four times as fast as int16. So its GEMV splits each code into two signed
// bytes, 256 * high + low: a vector of the low ones, and then one of the high ones.
struct Int8Split : Int8 {
  static constexpr int kDotSums = 12;

  static void encode(float* words, const float* values, int columns) {
    round_token(words, values, columns, [&](int i, Ints codes) {
      float* low = words + i / 16 * 8 + i % 16 / 4;
      store_as(low, to_bytes(codes));
      store_as(low + 4, to_bytes((codes + 128) >> 8));
    });
  }

  template <int kStreams, int kTokens>
  FASTINF_FLATTEN [[gnu::noinline]] static void dot(const Dots& dots) {
    const int64_t pairs = pairs_of(dots.columns);
    const auto token = [&](int t) { return dots.tokens + t * dots.token_stride; };
    Ints totals[2 * kTokens][kStreams] = {};
    for (int64_t k = 0, ahead = dots.ahead; k < pairs; k += kStep / 2) {
      if (k % kStep == 0) {
        FASTINF_UNROLL
        for (int s = 0; s < kStreams; ++s) prefetch(dots.rows[s].data, ahead);
        ahead += dots.step;
      }
      FASTINF_UNROLL
      for (int v = 0; v < kStep / 2; v += 8) {
        dot_step(
            totals, [&](int t) { return load_as<Ints>(token(t / 2) + k + v + t % 2 * 4); },
            [&](int s) { return load_as<Ints>(dots.rows[s].data + 2 * (k + v)); },
            [](Ints total, Ints a, Ints b) { return ByteDot::add(total, a, b); });
      }
    }
    add_totals<kTokens, kStreams>(dots.sums, [&](int t, int s) {
      const Vec total = fma(to_float(totals[2 * t + 1][s]), splat(256), to_float(totals[2 * t][s]));
      return total * (token(t)[pairs] * load_as<float>(dots.rows[s].scales));
    });
  }
};

using RowScaled = Int8Split;
#else
using RowScaled = Int8;
#endif

#if FASTINF_BYTE_DOTS
constexpr int kGemvTokens = kLanes == 4 ? kLanes : 3 * kLanes / 4;
constexpr LinearKernel kGemm = Gemm<Int8Bytes<false>>::kernel();
constexpr LinearKernel kGroupedGemm = Gemm<Int8Bytes<true>>::kernel();
#else
constexpr int kGemvTokens = kLanes;
constexpr LinearKernel kGemm = Gemm<Int8>::kernel(), kGroupedGemm = Gemm<Int8Grouped>::kernel();
#endif

constexpr LinearKernels kInt8Kernels{kGemvTokens, Gemv<RowScaled>::kernel(), kGemm};
constexpr LinearKernels kGroupedKernels{kGemvTokens, Gemv<Int8Grouped>::kernel(), kGroupedGemm};

}  // namespace

const LinearKernels& int8_kernels(Encoding encoding) {
  return encoding == Encoding::kInt8 ? kInt8Kernels : kGroupedKernels;
}

}  // namespace fastinf::cpu::FASTINF_ISA
