// The norm of one row, for the norm op and for the kernels that begin with one.
#pragma once

#include "cpu/kernels/storage.h"
#include "ops/norm.h"

namespace fastinf::cpu::FASTINF_ISA {

struct Statistics {
  float mean, rstd;
};

// Sums `term(i, lanes)` over a row, in two chains so that the additions overlap.
template <typename Term>
FASTINF_INLINE float sum_row(int64_t width, const Term& term) {
  Vec older{}, newer{};
  for_lanes(width, [&](int64_t i, int lanes) {
    const Vec sum = older + term(i, lanes);
    older = newer;
    newer = sum;
  });
  return reduce_sum(older + newer);
}

// `read(i, lanes)` gives the row's values from element i, and zero in the other lanes.
template <typename Read>
Statistics measure(const Norm& norm, int64_t width, const Read& read) {
  if (norm.kind == NormKind::kNone) return {0, 1};
  const bool centres = norm.kind == NormKind::kLayer;
  const float estimate = centres ? sum_row(width, read) / width : 0;
  // A large mean swamps the first sum. What the centred values add up to is its error.
  Vec errors{};
  const float squares = sum_row(width, [&](int64_t i, int lanes) {
    const Vec centred = kLaneIndex < lanes ? read(i, lanes) - estimate : Vec{};
    errors += centred;
    return centred * centred;
  });
  return {centres ? estimate + reduce_sum(errors) / width : 0,
          1 / __builtin_sqrtf(squares / width + norm.eps)};
}

template <typename T>
Statistics measure_row(const Norm& norm, int64_t width, const T* row) {
  return measure(norm, width, [=](int64_t i, int lanes) { return load(row + i, lanes); });
}

// Normalises and rounds `x`, which holds the elements from i. Unused lanes mean nothing.
template <typename T>
FASTINF_INLINE Vec normalise(const Norm& norm, Statistics statistics, Vec x, int64_t i, int lanes) {
  if (norm.kind == NormKind::kNone) return x;
  x = (x - statistics.mean) * statistics.rstd;
  if (norm.weight) {
    const Vec weight = load(static_cast<const T*>(norm.weight) + i, lanes);
    if (norm.kind == NormKind::kRms) x = round<T>(x);
    x *= norm.kind == NormKind::kRmsOffset ? 1 + weight : weight;
  }
  if (norm.bias) x += load(static_cast<const T*>(norm.bias) + i, lanes);
  return round<T>(x);
}

// Writes `count` columns of norm(row) as fp32, padded with zeros to whole vectors.
template <typename T>
void normalise_columns(float* to, const T* row, const Norm norm, Statistics statistics,
                       int64_t first, int64_t count) {
  if (norm.kind == NormKind::kNone) return widen_row(to, row + first, count);
  for_lanes(count, [&](int64_t i, int lanes) {
    const Vec x = normalise<T>(norm, statistics, load(row + first + i, lanes), first + i, lanes);
    store(to + i, lanes == kLanes ? x : kLaneIndex < lanes ? x : Vec{});
  });
}

template <typename T>
FASTINF_INLINE void normalise_row(float* to, const T* row, const Norm& norm, int64_t width) {
  if (norm.kind == NormKind::kNone) return widen_row(to, row, width);
  normalise_columns(to, row, norm, measure_row(norm, width, row), 0, width);
}

void norm(const NormArgs& args);

}  // namespace fastinf::cpu::FASTINF_ISA
