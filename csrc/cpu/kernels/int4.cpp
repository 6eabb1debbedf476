// Products with 4-bit codes, as bytes.
//
// Each group of a token is rounded to 8 bits with a scale of its own, and then contributes
//   token scale * (weight scale * sum of codes' products + weight offset * sum of token's codes).
// A step is one vector of weight codes, four lanes to a group. For each step, packed tokens and
// weights have three vectors: the bytes that meet the low nibbles, those that meet the high ones,
// and factors. These are the scale in even lanes, and in odd ones what goes with the offset.
#include "cpu/kernels/dot_products.h"
#include "cpu/kernels/gemm.h"
#include "cpu/kernels/gemv.h"

namespace fastinf::cpu::FASTINF_ISA {
namespace {

constexpr int kGroupLanes = 4, kStepGroups = kLanes / kGroupLanes, kStepWords = 3 * kLanes;
constexpr int kLow = 0, kHigh = kLanes, kFactors = 2 * kLanes;

#if FASTINF_BYTE_DOTS
struct NibbleDot : ByteDot {
  FASTINF_INLINE static Ints total(Ints sum) { return sum; }
};
#else
// A group's sums fit in 16 bits, so they are widened only once: twice for MXFP4's larger levels.
struct NibbleDot {
  using Sum = Pairs;

  FASTINF_INLINE static Pairs add(Pairs sum, Ints nibbles, Ints bytes) {
    return in_register(sum + dot_bytes(nibbles, bytes));
  }
  FASTINF_INLINE static Pairs add_word(Pairs sum, const float* nibbles, Ints bytes) {
    return add(sum, splat_word(nibbles), bytes);
  }
  FASTINF_INLINE static Ints total(Pairs sum) { return add_halves(sum); }
};
#endif

struct Pick {
  static constexpr int even_twice(int i) { return i & ~1; }
  static constexpr int odd_twice(int i) { return i | 1; }
};

// Deals consecutive values out, so that vector c has every eighth from the c-th on.
FASTINF_INLINE void deal(Vec (&values)[8]) {
  FASTINF_UNROLL
  for (int round = 0; round < 3; ++round) {
    Vec dealt[8];
    FASTINF_UNROLL
    for (int i = 0; i < 4; ++i) {
      dealt[i] = even_lanes(values[2 * i], values[2 * i + 1]);
      dealt[4 + i] = odd_lanes(values[2 * i], values[2 * i + 1]);
    }
    FASTINF_UNROLL
    for (int i = 0; i < 8; ++i) values[i] = dealt[i];
  }
}

// One step of a weight row.
template <Encoding kEncoding>
struct Step {
  FASTINF_INLINE Step(const char* codes, const char* scales) {
    const Bits both = in_register(load_as<Bits>(codes));
    low = levels_of<kEncoding>(as<Ints>(both & 0x0f0f0f0f));
    high = levels_of<kEncoding>(as<Ints>(both >> 4 & 0x0f0f0f0f));
    if constexpr (kEncoding == Encoding::kInt4Fp16) {
      const Vec pairs = load_float16_pairs(scales);
      scale = shuffle<Pick::even_twice>(pairs, pairs, LaneSequence{});
      offset = shuffle<Pick::odd_twice>(pairs, pairs, LaneSequence{});
    } else {
      scale = load_spread<0>(scales), offset = load_spread<1>(scales);
    }
  }

  Ints low, high;
  Vec scale, offset;
};

// The groups that are left after a row's whole steps, padded with zeros.
struct LastStep {
  FASTINF_INLINE void read(WeightRow row, int first, int groups) {
    constexpr int kBytes = kGroupColumns / 2;
    for (int g = 0; g < groups - first; ++g) {
      __builtin_memcpy(codes + g * kBytes, row.data + (first + g) * kBytes, kBytes);
      __builtin_memcpy(scales + g * 4, row.scales + (first + g) * 4, 4);
    }
  }

  char codes[4 * kLanes] = {}, scales[kLanes] = {};
};

// The tokens' side, which is the same for every 4-bit encoding.
struct ByteTokens {
  static constexpr bool kEncodes = true;
  static constexpr int kStep = kStepGroups * kGroupColumns;
  static constexpr int kKC = kMaxKCWords / kStepWords * kStep, kDotColumns = 4096;
  static constexpr int kDotSums = kRegisters / 2, kFewerStreams = 2;

  static constexpr int64_t words(int64_t columns) {
    return round_up(ceil_div(columns, kStep) * kStepWords, 16);
  }

  static void encode(float* words, const float* values, int columns) {
    const float* end = words + ByteTokens::words(columns);
    for (int i = 0; i < columns; i += kStep, words += kStepWords) {
      Vec x[8];
      Ints bits{};
      FASTINF_UNROLL
      for (int c = 0; c < 8; ++c) x[c] = load(values + i + c * kLanes);
      deal(x);
      FASTINF_UNROLL
      for (int c = 0; c < 8; ++c) bits = max(bits, magnitude_bits(x[c]));
      bits = max(bits, as<Ints>(Butterfly<1>::flip(as<Vec>(bits))));
      bits = max(bits, as<Ints>(Butterfly<2>::flip(as<Vec>(bits))));
      const Vec scale = max(splat(__FLT_MIN__), as<Vec>(bits) / 127), inverse = 1 / scale;

      Bits bytes[2] = {};
      Ints codes_sum{};
      const auto place = [&]<int... C>(std::integer_sequence<int, C...>) {
        constexpr int kShifts[] = {int4_shift(C)...};
        FASTINF_UNROLL
        for (int c = 0; c < 8; ++c) {
          const Ints codes = round_to_ints(x[c] * inverse);
          bytes[kShifts[c] / 4 % 2] |= as<Bits>(codes & 255) << kShifts[c] / 8 * 8;
          codes_sum += codes & 0xffff;
        }
      };
      place(std::make_integer_sequence<int, 8>{});
      Vec sum = to_float(as<Ints>(as<Bits>(codes_sum) << 16) >> 16);
      sum += Butterfly<1>::flip(sum);
      sum += Butterfly<2>::flip(sum);
      store_as(words + kLow, bytes[0]);
      store_as(words + kHigh, bytes[1]);
      // Each of a group's lanes takes its share of the sum.
      store(words + kFactors, kLaneIndex & 1 ? sum * scale / kGroupLanes : scale);
    }
    for (; words < end; words += kLanes) store(words, Vec{});
  }
};

template <Encoding kEncoding>
struct Int4 : ByteTokens {
  using Step = FASTINF_ISA::Step<kEncoding>;

  template <int kStreams, int kTokens>
  FASTINF_FLATTEN [[gnu::noinline]] static void dot(const Dots& dots) {
    constexpr int kLineSteps = kCacheLine / sizeof(Vec);
    const int groups = ceil_div(dots.columns, kGroupColumns);
    const int64_t steps = groups / kStepGroups;

    Vec totals[kTokens][kStreams] = {};
    const auto add = [&](int64_t k, int s, const Step& step) {
      FASTINF_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        const float* x = dots.tokens + t * dots.token_stride + k * kStepWords;
        // Several tokens are read again for each stream, which is cheaper than spilling them.
        if constexpr (kTokens > 1) asm volatile("" : "+r"(x));
        const Vec factors = load(x + kFactors);
        const Vec scale = shuffle<Pick::even_twice>(factors, factors, LaneSequence{});
        const Vec sum = shuffle<Pick::odd_twice>(factors, factors, LaneSequence{});
        const auto low = NibbleDot::add(NibbleDot::Sum{}, step.low, load_as<Ints>(x + kLow));
        const auto products = NibbleDot::add(low, step.high, load_as<Ints>(x + kHigh));
        const Vec total = fma(step.offset, sum, totals[t][s]);
        totals[t][s] = fma(to_float(NibbleDot::total(products)), step.scale * scale, total);
      }
    };
    int64_t ahead = dots.ahead;
    for (int64_t k = 0; k < steps; ++k) {
      if (k % kLineSteps == 0) {
        FASTINF_UNROLL
        for (int s = 0; s < kStreams; ++s) {
          prefetch(dots.rows[s].data, ahead);
          prefetch(dots.rows[s].scales, ahead >> 2);
        }
        ahead += dots.step;
      }
      FASTINF_UNROLL
      for (int s = 0; s < kStreams; ++s) {
        add(k, s, Step(dots.rows[s].data + k * sizeof(Vec), dots.rows[s].scales + k * kLanes));
      }
    }
    if (groups % kStepGroups != 0) {
      FASTINF_UNROLL
      for (int s = 0; s < kStreams; ++s) {
        LastStep last;
        last.read(dots.rows[s], steps * kStepGroups, groups);
        add(steps, s, Step(last.codes, last.scales));
      }
    }
    add_totals<kTokens, kStreams>(dots.sums, [&](int t, int s) { return totals[t][s]; });
  }

  static void widen(float* words, WeightRow row, int columns) {
    const auto write = [&](const Step& step) {
      store_as(words + kLow, step.low);
      store_as(words + kHigh, step.high);
      store(words + kFactors, kLaneIndex & 1 ? step.offset * kGroupLanes : step.scale);
      words += kStepWords;
    };
    const int groups = ceil_div(columns, kGroupColumns), steps = groups / kStepGroups;
    for (int k = 0; k < steps; ++k)
      write(Step(row.data + k * sizeof(Vec), row.scales + k * kLanes));
    if (groups % kStepGroups == 0) return;
    LastStep last;
    last.read(row, steps * kStepGroups, groups);
    write(Step(last.codes, last.scales));
  }

  // The registers hold one group's integer sums, so the fp32 totals stay in memory.
  template <int kHalves>
  FASTINF_FLATTEN [[gnu::noinline]] static void multiply(const MicroTile& tile) {
    constexpr bool kOverflows = kEncoding == Encoding::kMxfp4 && sizeof(NibbleDot::Sum{}[0]) == 2;
    constexpr int kSummedWords = kOverflows ? kGroupLanes : 2 * kGroupLanes;
    PanelRow* totals = tile.totals;
    if (tile.first_kc_block) add_to_totals<kHalves>(tile, [](int, int) { return Vec{}; });
    const unsigned groups = ceil_div(tile.columns, kGroupColumns);
    for (unsigned g = 0; g < groups; ++g) {
      asm("" : "+r"(totals) : "r"(g));  // or GCC keeps a second copy of them on the stack
      if (g % 2 == 0) tile.ahead.prefetch_at(g * kGroupColumns / 2);
      const int first = g / kStepGroups * kStepWords + g % kStepGroups * kGroupLanes;
      const float* weights = tile.weights + first;
      const PanelRow* panel = tile.panel + first;
      FASTINF_UNROLL
      for (int start = 0; start < 2 * kGroupLanes; start += kSummedWords) {
        NibbleDot::Sum sums[kNR][kHalves] = {};
        FASTINF_UNROLL
        for (int i = start; i < start + kSummedWords; ++i) {
          const int k = i < kGroupLanes ? kLow + i : kHigh + i - kGroupLanes;
          multiply_word<NibbleDot>(sums, weights + k, kWeightStride, panel[k]);
        }
        FASTINF_UNROLL
        for (int r = 0; r < kNR; ++r) {
          const float* factors = weights + r * kWeightStride + kFactors;
          const Vec scale = splat(factors[0]), offset = splat(factors[1]);
          FASTINF_UNROLL
          for (int h = 0; h < kHalves; ++h) {
            const Vec total =
                start == 0 ? fma(offset, panel[kFactors + 1][h], totals[r][h]) : totals[r][h];
            const Vec products = to_float(NibbleDot::total(sums[r][h]));
            totals[r][h] = fma(products * scale, panel[kFactors][h], total);
          }
        }
      }
    }
  }
};

template <Encoding kEncoding>
constexpr LinearKernels kInt4Kernels{kLanes / 2, Gemv<Int4<kEncoding>>::kernel(),
                                     Gemm<Int4<kEncoding>>::kernel()};

}  // namespace

const LinearKernels& int4_kernels(Encoding encoding) {
  if (encoding == Encoding::kInt4Fp16) return kInt4Kernels<Encoding::kInt4Fp16>;
  if (encoding == Encoding::kMxfp4) return kInt4Kernels<Encoding::kMxfp4>;
  return kInt4Kernels<Encoding::kInt4>;
}

}  // namespace fastinf::cpu::FASTINF_ISA
