// A row of weights in any encoding: read a chunk at a time, and decoded in registers.
//
// A code becomes a number without a conversion, which runs at a fraction of the usual rate. It is
// put into the mantissa of a power of two whose last place is worth one, and that is subtracted.
#pragma once

#include "cuda/primitives/number.cuh"
#include "ops/weight.h"

namespace fastinf::cuda {

// Sixteen bytes of a row. Those of 16-bit weights give `halves(piece)`: the eight weights from
// column 8 * piece as T, short of `WeightRow::scale`. Codes also give `raised(column)`.
template <typename T, Encoding kEncoding>
struct Codes;

template <typename T>
struct Codes<T, Encoding::kPlain> {
  static constexpr int kColumns = kPerChunk<T>;
  Chunk bits;

  FASTINF_DEVICE Chunk halves(int) const { return bits; }
};

template <typename T>
struct Codes<T, Encoding::kInt8> {
  static constexpr int kColumns = 16;
  static constexpr float kRaise = 0x1p23f + 128;
  Chunk bits;

  // kRaise + code.
  FASTINF_DEVICE float raised(int column) const {
    return ptx::as_float(
        ptx::permute_bytes(bits.word[column / 4] ^ kSigns, 0x4b000000, 0x7440 + column % 4));
  }

  FASTINF_DEVICE Chunk halves(int piece) const {
    Chunk result;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const uint32_t word = bits.word[2 * piece + pair / 2], bytes = pair % 2 ? 0x4342 : 0x4140;
      if constexpr (std::is_same_v<T, Float16>) {  // (1024 + 128 + code) - 1152
        const uint32_t raised = ptx::permute_bytes(word ^ kSigns, 0x64, bytes);
        result.word[pair] = fma_pairs<T>(raised, kOnes<T>, 0xe480e480);
      } else {  // only seven bits fit: (128 + those) - (128, or 256 where the sign is set)
        const uint32_t low = ptx::permute_bytes(word & ~kSigns, 0x43, bytes);
        const uint32_t sign = ptx::permute_bytes(word & kSigns, 0xc3, bytes);
        result.word[pair] = fma_pairs<T>(low, kOnes<T>, sign);
      }
    }
    return result;
  }

 private:
  static constexpr uint32_t kSigns = 0x80808080;
};

template <typename T>
struct Codes<T, Encoding::kInt8Grouped> : Codes<T, Encoding::kInt8> {
  uint32_t group;  // a Float16, in the lower half

  FASTINF_DEVICE float scale() const { return ptx::f16_to_float(static_cast<uint16_t>(group)); }

  FASTINF_DEVICE Chunk halves(int piece) const {
    const uint32_t scales = std::is_same_v<T, Float16> ? ptx::permute_bytes(group, 0, 0x1010)
                                                       : pack_pair<T>(scale(), scale());
    Chunk result = Codes<T, Encoding::kInt8>::halves(piece);
#pragma unroll
    for (uint32_t& pair : result.word) pair = fma_pairs<T>(pair, scales, 0);
    return result;
  }
};

template <typename T, Encoding kEncoding>
  requires(has_nibbles(kEncoding))
struct Codes<T, kEncoding> {
  static constexpr int kColumns = kGroupColumns;
  static constexpr float kRaise = 128;
  static constexpr int kMiddle = kEncoding == Encoding::kMxfp4 ? 12 : 8;  // of the levels
  Chunk bits;
  uint32_t group;  // a GroupScale

  FASTINF_DEVICE float scale() const { return number(group & 0xffff); }
  FASTINF_DEVICE float offset() const { return number(group >> 16); }

  // kRaise + level.
  FASTINF_DEVICE float raised(int column) const {
    const uint32_t word = bits.word[column / 8];
    const int shift = int4_shift(column);
    if constexpr (kEncoding == Encoding::kMxfp4) {
      return raise(levels(word >> shift / 16 * 16), shift % 16 / 4);
    } else {
      return raise(word >> shift % 8 & 0x0f0f0f0f, shift / 8);
    }
  }

  // In float16 the last place of 128 is worth an eighth. The larger scale that makes up for it
  // stays clear of the subnormals, where it would lose bits, as long as the weights do.
  FASTINF_DEVICE Chunk halves(int piece) const {
    const float zero = kZero > 0 ? fmaf(kZero, scale(), offset()) : offset();
    const uint32_t both =
        kFloat16 || kZero > 0 ? pack_pair<T>((kFloat16 ? 8 : 1) * scale(), zero) : group;
    const uint32_t scales = ptx::permute_bytes(both, 0, 0x1010);
    const uint32_t offsets = ptx::permute_bytes(both, 0, 0x3232);
    Chunk result;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      result.word[pair] = fma_pairs<T>(level_pair(bits.word[piece], pair), scales, offsets);
    }
    return result;
  }

 private:
  static constexpr bool kFloat16 = std::is_same_v<T, Float16>;
  // The level from which `level_pair` counts. Where a scale has to be rounded to T it is the
  // middle: the error is then a share of the weight, and not of the whole grid. So it is where a
  // look-up gives signed numbers.
  static constexpr int kZero =
      kEncoding == (kFloat16 ? Encoding::kMxfp4 : Encoding::kInt4Fp16) ? kMiddle : 0;

  static FASTINF_DEVICE float number(uint32_t half) {
    return kEncoding == Encoding::kInt4Fp16 ? ptx::f16_to_float(static_cast<uint16_t>(half))
                                            : ptx::as_float(half << 16);
  }

  static FASTINF_DEVICE float raise(uint32_t bytes, int index) {
    return ptx::as_float(ptx::permute_bytes(bytes, 0x43000000, 0x7044 + (index << 8)));
  }

  // level - kZero for two adjacent columns; in float16, an eighth of that.
  static FASTINF_DEVICE uint32_t level_pair(uint32_t word, int pair) {
    constexpr uint32_t k128 = kFloat16 ? 0x58005800 : 0x43004300, kNegative = 0x80008000;
    const auto lowered = [](uint32_t raised) {
      return fma_pairs<T>(raised, kOnes<T>, k128 | kNegative | kZero * 0x10001);
    };
    if constexpr (kEncoding == Encoding::kMxfp4) {
      // Two pairs share a look-up, of one byte from each half of the word.
      const uint32_t codes = ptx::permute_bytes(word, 0, 0x20 + 0x11 * (pair / 2));
      if (kFloat16) return ptx::permute_bytes(upper_bytes(codes), 0, 0x2404 + 0x1010 * (pair % 2));
      return lowered(ptx::permute_bytes(levels(codes), k128, 0x5250 + 0x101 * (pair % 2)));
    } else {
      return lowered(ptx::and_or(word >> int4_shift(2 * pair), 0xf000f, k128));
    }
  }

  // The levels of the four lowest codes, as bytes. A permutation looks up half of the table. For a
  // code of the other half it gives an entry's top bit instead, which is zero.
  static FASTINF_DEVICE uint32_t levels(uint32_t codes) {
    return ptx::permute_bytes_or_signs(kLevelWord<0>, kLevelWord<4>, codes) |
           ptx::permute_bytes_or_signs(kLevelWord<8>, kLevelWord<12>, codes ^ 0x8888);
  }

  // The same look-up of (level - kMiddle) / 8 in float16, whose lower byte is zero. The negative
  // entries are halved, which keeps their top bits clear.
  static FASTINF_DEVICE uint32_t upper_bytes(uint32_t codes) {
    // 0, 1/8, 1/4 and 3/8; then 1/2, 3/4, 1 and 3/2.
    constexpr uint32_t kSmall = 0x36343000, kLarge = 0x3e3c3a38, kSigns = 0x80808080;
    return ptx::permute_bytes_or_signs(kSmall, kLarge, codes) +
           2 * ptx::permute_bytes_or_signs((kSmall | kSigns) / 2, (kLarge | kSigns) / 2,
                                           codes ^ 0x8888);
  }

  template <int kFirst>
  static constexpr uint32_t kLevelWord =
      kMxfp4Levels[kFirst] | kMxfp4Levels[kFirst + 1] << 8 | kMxfp4Levels[kFirst + 2] << 16 |
      kMxfp4Levels[kFirst + 3] << 24;
};

template <typename T, Encoding kEncoding>
class WeightRow {
  static constexpr bool kNibbles = has_nibbles(kEncoding);
  static constexpr bool kGroupedBytes = kEncoding == Encoding::kInt8Grouped;
  static constexpr bool kGrouped = kNibbles || kGroupedBytes;
  using Element = std::conditional_t<kEncoding == Encoding::kPlain, T, int8_t>;
  using Scale = std::conditional_t<kGroupedBytes, uint16_t, uint32_t>;

 public:
  using Loaded = Codes<T, kEncoding>;

  WeightRow() = default;

  FASTINF_DEVICE WeightRow(const Weight& weight, int depth, int row)
      : stride_(weight.stride),
        scales_stride_(scales_in(depth)),
        data_(row_of<Element>(weight, static_cast<unsigned>(row))),
        scales_(static_cast<const Scale*>(weight.scales) +
                uint64_t{scales_stride_} * static_cast<unsigned>(row)) {}

  // Moves to the next row, which is cheaper than finding it.
  FASTINF_DEVICE void operator++() { data_ += stride_, scales_ += scales_stride_; }

  FASTINF_DEVICE WeightRow below(unsigned rows) const {
    WeightRow row = *this;
    row.data_ += stride_ * rows;
    row.scales_ += uint64_t{scales_stride_} * rows;
    return row;
  }

  // Counts columns from `column` on, which is a multiple of Loaded::kColumns. If that is inside a
  // group, later columns must be multiples of kGroupColumns.
  FASTINF_DEVICE void skip(unsigned column) {
    data_ += kNibbles ? column / 2 : column;
    if (kGrouped) scales_ += column / kGroupColumns;
  }

  FASTINF_DEVICE const void* address(unsigned column) const {
    return data_ + (kNibbles ? column / 2 : column);
  }

  // The aligned word that holds the first column's scale.
  FASTINF_DEVICE const uint32_t* scale_word() const {
    const uintptr_t lead = kGroupedBytes ? reinterpret_cast<uintptr_t>(scales_) / 2 % 2 : 0;
    return reinterpret_cast<const uint32_t*>(scales_ - lead);
  }

  // `column` is a multiple of Loaded::kColumns.
  FASTINF_DEVICE Loaded load(unsigned column) const {
    return with_scale(ptx::load_streaming(address(column)), column);
  }

  FASTINF_DEVICE void prefetch(unsigned column) const {
    ptx::prefetch_l2(address(column));
    if constexpr (kGrouped) ptx::prefetch_l2(scales_ + column / kGroupColumns);
  }

  // What is common to the row. Kernels apply it to their sums.
  FASTINF_DEVICE float scale() const {
    return kEncoding == Encoding::kInt8 ? ptx::as_float(*scales_) : 1.f;
  }

  // One whole weight, scale included.
  FASTINF_DEVICE float operator[](unsigned column) const {
    if constexpr (kEncoding == Encoding::kPlain) {
      return to_float(data_[column]);
    } else if constexpr (kNibbles) {
      const uint32_t word = reinterpret_cast<const uint32_t*>(data_)[column / 8];
      return value(with_scale({word >> int4_shift(column % 8)}, column), 0);
    } else {
      return value(with_scale({static_cast<uint32_t>(data_[column])}, column), 0);
    }
  }

  // The eight from a multiple of eight, for codes only.
  FASTINF_DEVICE Floats<8> eight(unsigned column) const {
    using Bits = std::conditional_t<kNibbles, uint32_t, uint64_t>;
    const uint64_t bits = *static_cast<const Bits*>(address(column));
    const Loaded codes =
        with_scale({static_cast<uint32_t>(bits), static_cast<uint32_t>(bits >> 32)}, column);
    Floats<8> values;
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = value(codes, i);
    return values;
  }

 private:
  static FASTINF_DEVICE unsigned scales_in(unsigned depth) {
    constexpr unsigned kStep = kGroupedBytes ? 2 : 1, kColumns = kStep * kGroupColumns;
    return kGrouped ? (depth + kColumns - 1) / kColumns * kStep : 1;
  }

  FASTINF_DEVICE Loaded with_scale(Chunk bits, unsigned column) const {
    Loaded codes;
    codes.bits = bits;
    if constexpr (kGrouped) codes.group = scales_[column / kGroupColumns];
    return codes;
  }

  FASTINF_DEVICE float value(const Loaded& codes, int column) const {
    const float level = codes.raised(column) - Loaded::kRaise;
    if constexpr (kNibbles) {
      return fmaf(level, codes.scale(), codes.offset());
    } else if constexpr (kGroupedBytes) {
      return level * codes.scale();
    } else {
      return level * scale();
    }
  }

  int64_t stride_;
  unsigned scales_stride_;
  const Element* data_;
  const Scale* scales_;
};

}  // namespace fastinf::cuda
