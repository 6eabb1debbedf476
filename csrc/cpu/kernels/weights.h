// Where the rows of a weight lie, and their values as fp32.
#pragma once

#include "cpu/kernels/integers.h"
#include "ops/weight.h"

namespace fastinf::cpu::FASTINF_ISA {

// A row from some column on. Its address need not be valid.
struct WeightRow {
  const char* data;
  const char* scales;
};

// For an encoding that is not plain.
FASTINF_INLINE int column_bits_of(Encoding encoding) {
  return encoding == Encoding::kInt8 || encoding == Encoding::kInt8Grouped ? 8 : 4;
}

// How far apart rows and columns lie. Quantised columns count only in whole groups.
struct WeightLayout {
  WeightLayout(const Weight& weight, DType dtype, int64_t depth)
      : first{static_cast<const char*>(weight.data), static_cast<const char*>(weight.scales)},
        row_bytes(weight.stride) {
    if (weight.encoding == Encoding::kPlain) {
      column_bits = 8 * element_bytes(dtype);
      row_bytes *= element_bytes(dtype);
    } else if (weight.encoding == Encoding::kInt8) {
      column_bits = 8;
      row_scale_bytes = sizeof(float);
    } else if (weight.encoding == Encoding::kInt8Grouped) {
      column_bits = 8;
      group_scale_bytes = sizeof(Float16);
      row_scale_bytes = round_up(ceil_div(depth, kGroupColumns), 2) * group_scale_bytes;
    } else {
      column_bits = 4;
      group_scale_bytes = sizeof(GroupScale);
      row_scale_bytes = ceil_div(depth, kGroupColumns) * group_scale_bytes;
    }
  }

  WeightRow at(int64_t row, uint64_t column = 0) const {
    return {displaced(first.data, row * row_bytes + column * column_bits / 8),
            displaced(first.scales,
                      row * row_scale_bytes + column / kGroupColumns * group_scale_bytes)};
  }

  WeightRow below(WeightRow row) const {
    return {displaced(row.data, row_bytes), displaced(row.scales, row_scale_bytes)};
  }

  WeightRow first;
  int64_t row_bytes, column_bits = 0, row_scale_bytes = 0, group_scale_bytes = 0;
};

// Replaces each byte, which holds a code, with the number that its scale multiplies.
template <Encoding kEncoding>
FASTINF_INLINE Ints levels_of(Ints nibbles) {
  return kEncoding == Encoding::kMxfp4 ? look_up_bytes(kMxfp4Levels, nibbles) : nibbles;
}

// Writes the scales of a row of kInt8Grouped as fp32, padded with zeros to whole vectors.
FASTINF_INLINE void widen_scales(float* scales, WeightRow row, int columns) {
  widen_row(scales, reinterpret_cast<const Float16*>(row.scales), ceil_div(columns, kGroupColumns));
}

FASTINF_INLINE Vec splat_float16(const char* from) {
  return Format<Float16>::widen(Shorts{} + load_as<uint16_t>(from));
}

// The weights from column i, a multiple of `kLanes`. Padding makes the whole vector readable.
FASTINF_INLINE Vec load_codes(Encoding encoding, WeightRow row, int64_t i) {
  if (column_bits_of(encoding) == 8) {
    const Vec codes = load(reinterpret_cast<const int8_t*>(row.data) + i);
    if (encoding == Encoding::kInt8) return codes * load_as<float>(row.scales);
    return codes * splat_float16(row.scales + i / kGroupColumns * sizeof(Float16));
  }
  constexpr Ints kShifts = []<int... I>(std::integer_sequence<int, I...>) {
    return Ints{int4_shift(I)...};
  }(LaneSequence{});
  const char* words = row.data + i / 8 * 4;
  Ints codes = Ints{} + load_as<int32_t>(words);
  if constexpr (kLanes == 16) codes = kLaneIndex < 8 ? codes : Ints{} + load_as<int32_t>(words + 4);
  if constexpr (kLanes == 4) codes >>= i % 8 * 2;
  codes = codes >> kShifts & 15;
  if (encoding == Encoding::kMxfp4) codes = levels_of<Encoding::kMxfp4>(codes) & 255;
  const char* pair = row.scales + i / kGroupColumns * sizeof(GroupScale);
  if (encoding == Encoding::kInt4Fp16) {
    return fma(to_float(codes), splat_float16(pair), splat_float16(pair + sizeof(Float16)));
  }
  const Bits group = Bits{} + load_as<uint32_t>(pair);
  return fma(to_float(codes), as<Vec>(group << 16), as<Vec>(group & 0xffff0000));
}

void dequantize(const DequantizeArgs& args);

}  // namespace fastinf::cpu::FASTINF_ISA
